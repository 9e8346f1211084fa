"""Find the one answer that a text commits to."""

import itertools
import math
import re

from forkgym.envs.maths.notation import FUNCTIONS, HEDGE, SCALES, as_latex

MAX_CHARS = 1000

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+(-?[\w.]*\w))")
_BRACE = re.compile(r"\\.|[{}]")
# With words after it, #### starts a Markdown heading.
_MARKER = re.compile(
    r"^[ \t>*]*(?:####(?![^\n]*[a-z]{3})|A:)|\banswer\b[ *]*(?:is\b[ *]*:?|:|=|$)",
    re.IGNORECASE | re.MULTILINE,
)
_DISPLAY = re.compile(r"(?:\\\[|\$\$)\s*([^$]{1,1000}?)\s*(?:\\\]|\$\$)")
_OPERATION = re.compile(r"[\d)}]\s*(?:[-+*!(]|\\(?:cdot|times|div))|\\(?:d?binom|sum|prod|int|lim)")
_ENVIRONMENT = re.compile(r"\\(?:begin|end)\{\w+\*?\}")
_WORD = re.compile(
    rf"(?<![\\\w])(?!(?:{FUNCTIONS}|{'|'.join(SCALES)})\b)[^\W\d_]{{2,}}(?:['\u2019]\w+)?\b"
)
_PROSE = re.compile(rf"(?<![\\\w])(?!(?:{FUNCTIONS})\b)(?:[^\W\d_]{{3,}}|or|is|to|of)\b")


def stated(text: str) -> str | None:
    """The last box; else what follows the last marker, such as `Answer:`; else the last line.

    None where that holds several values or a hedge, so that a list of guesses earns nothing.
    """
    if rows := boxes(text):
        return _value(", ".join(dict.fromkeys(rows[-1])))
    text = re.sub(r"(?m)^```\w*$", "", _DISPLAY.sub(lambda m: " ".join(m[1].split()), text))
    after = [_lines(text[m.end() : m.end() + 2 * MAX_CHARS])[:2] for m in _MARKER.finditer(text)]
    # "I hope that answer is helpful" does not replace a value.
    valued = [lines for lines in after if lines and re.search(r"\d", lines[0])]
    lines = (valued or after or [_lines(text)[:-3:-1]])[-1]
    if not lines or len(lines[0]) > MAX_CHARS or (lines[1:] and all(map(_is_bare_value, lines))):
        return None
    line = lines[0].strip().rstrip(".!").strip(" *`").rstrip(".!")
    if not (has_words(line) and re.search(r"[\d\\]", line)):
        return _value(line)
    if HEDGE.search(line.lower()):
        return None
    line = re.sub(
        r"\\text\w*\s*\{([^{}]*)\}|\ba(?= [a-z])|\bI\b", r" \1 word ", line.rpartition("=")[2]
    )
    pieces = (piece.strip(" .,:;!?*`\"'") for piece in _WORD.split(line))
    values = {_value(piece) for piece in pieces if re.search(r"[\d\\]", piece)}
    return values.pop() if len(values) == 1 else None


def boxes(text: str) -> list[list[str]]:
    """Each box's content. Boxes that only a comma, an "and" or an "or" parts form one row."""
    rows: list[list[str]] = []
    end = 0
    for match in _BOX.finditer(text):
        if match.start() < end:
            continue
        gap, end = (
            text[end : match.start()],
            match.end() if match[1] else _closed(text, match.end()),
        )
        if end > len(text):
            return [*rows, [""]]
        words = set(re.findall(r"(?<![\\\w])[a-z]{2,}", gap.lower()))
        if not rows or not (words <= {"and"} or ("or" in words and not re.search(r"\.\s|\n", gap))):
            rows.append([])
        rows[-1].append(match[1] or text[match.end() : end - 1].strip())
    return rows


def has_words(text: str) -> bool:
    return bool(_PROSE.search(_ENVIRONMENT.sub(" ", text)))


def is_literal(answer: str) -> bool:
    """Words, times and numbers in another base, which math-verify would take for arithmetic."""
    pattern = (
        r"(?i)no|[^\W\d_]{3,}(?:[ '-][^\W\d_]+)*|\d+:\d\d(?: ?[ap]\.?m\.?)?|[\dA-F]+_\{?\d+\}?"
    )
    return bool(re.fullmatch(pattern, answer))


def is_unworked(given: str, answer: str, question: str) -> bool:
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
    ours, theirs = (re.sub(r"[\s{}.]|\\[!,]", "", text).casefold() for text in (answer, given))
    return theirs in (ours, ours.partition("_")[0])


def _is_reduced(value: str) -> bool:
    """A fraction in its lowest terms is a value, also where the question has it."""
    parts = re.fullmatch(r"-?(?:(\d+)/(\d+)|\\[dt]?frac\{?(\d+)\}?\{?(\d+)\}?)", value)
    return parts is not None and math.gcd(*(int(n) for n in parts.groups() if n)) == 1


def _closed(text: str, start: int) -> int:
    """Just after the brace that closes; beyond the text if none does."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if not (depth := depth + {"{": 1, "}": -1}.get(brace[0], 0)):
            return brace.end()
    return len(text) + 1


def _lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip(" *$")]


def _is_bare_value(line: str) -> bool:
    return bool(re.fullmatch(r"[\s*$-]*(?:\d+[.)]\s+)?\$?[\d.,/]+[\s$,;]*", line[:100]))


def _value(text: str) -> str | None:
    steps = ({"{": 1, "}": -1}.get(sign, 0) for sign in _BRACE.findall(text))
    depths = [0, *itertools.accumulate(steps)]
    if len(text) > MAX_CHARS or min(depths) < 0 or depths[-1]:
        return None
    value = as_latex(text.strip().rstrip("."))
    is_list = re.fullmatch(r"-?[\d.]+(?: -?[\d.]+)+", value)
    return None if is_list or (has_words(value) and re.search(r"\d", value)) else value
