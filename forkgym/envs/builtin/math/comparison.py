"""The comparisons that math-verify would get wrong, and so is not asked for."""

import math
import re

from forkgym.envs.builtin.math.answers import has_words
from forkgym.envs.builtin.math.notation import as_latex

_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*!(]|\\(?:cdot|times|div))|\\(?:d?binom|sum|prod|int|lim)")


def is_literal(answer: str) -> bool:
    """Words, times and numbers in another base, which math-verify would take for arithmetic."""
    pattern = r"[Nn]o|\(?[A-E]\)?|\d+:\d\d(?i: ?[ap]\.?m\.?)?|[\dA-F]+_\{?\d+\}?"
    return has_words(answer) or bool(re.fullmatch(pattern, answer))


def comparable(given: str, answer: str, question: str) -> str | None:
    """What to ask math-verify about; None if it must not decide."""
    if re.fullmatch(r"-?[\d.]+", answer):  # so a last letter is no variable
        given = re.sub(r"(?<=\d) [mgLsh](?:/s|\^[23])?$", "", given)
    return None if has_words(given) or _is_unworked(given, answer, question) else given


def _is_unworked(given: str, answer: str, question: str) -> bool:
    """Whether it leaves the work to the checker, which would find `3 * 6` equal to 18."""
    given = given.rpartition("=")[2].strip()
    if re.fullmatch(r"-?[\d.]+", given):
        return False
    posed, copied, wanted = (re.sub(r"[\s{}]", "", as_latex(t)) for t in (question, given, answer))
    if copied != wanted and copied in posed and not _is_reduced(given):
        return True
    figure = re.sub(r"\s*(?:\\cdot|\\times|\*)\s*10\^\{?-?\d+\}?$", "", given)
    is_number = re.fullmatch(r"-?(?:[\d./]+|\\[dt]?frac\{\d+\}\{\d+\})", answer)
    return bool(is_number and _OPERATION.search(figure))


def same_text(answer: str, given: str) -> bool:
    ours, theirs = (re.sub(r"[\s{}.()]|\\[!,]", "", text).casefold() for text in (answer, given))
    return theirs in (ours, ours.partition("_")[0])


def _is_reduced(value: str) -> bool:
    """A fraction in its lowest terms is a value, also where the question has it."""
    parts = re.fullmatch(r"-?(?:(\d+)/(\d+)|\\[dt]?frac\{?(\d+)\}?\{?(\d+)\}?)", value)
    return parts is not None and math.gcd(*(int(n) for n in parts.groups() if n)) == 1
