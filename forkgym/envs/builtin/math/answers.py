"""Find the one answer that a text commits to."""

import itertools
import re

from forkgym.envs.builtin.math.notation import HEDGE, NOT_WORDS, SCALES, as_latex

MAX_CHARS = 1000
"""A longer answer is not read."""

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+(-?[\w.]*\w))")
_BRACE = re.compile(r"\\.|[{}]")
_DEPTH_CHANGE = {"{": 1, "}": -1}
# With words after it, #### starts a Markdown heading.
_MARKER = re.compile(
    r"^[ \t>*]*(?:####(?![^\n]*[a-z]{3})|A:)"
    r"|(?<!check the )(?<!verify the )(?<!check our )(?<!verify our )"
    r"\banswer\b[ *]*(?:is\b[ *]*:?|:|=|$)",
    re.IGNORECASE | re.MULTILINE,
)
_DISPLAY = re.compile(r"(?:\\\[|\$\$)(?!\\\[)([^$]{1,1000}?)(?:\\\]|\$\$)")
_NUMBER = re.compile(
    r"\d|\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|\w+teen|\w+ty)\b"
)
_BETWEEN_BOXES = re.compile(
    r"(?:[\s,;$]|\\[][(),; ]|\\q?quad|\\text\{|\}|\band\b|\b[a-z](?:_\d)? ?=)*"
)
_OR_ANOTHER = re.compile(r"(?:[ $,]|\\\))*or +\$?(-?\d+)\$?(?=[.,]?(?: or | *$))", re.MULTILINE)
_ENVIRONMENT = re.compile(r"\\(?:begin|end)\{\w+\*?\}")
_WORD = re.compile(
    rf"(?<![\\\w])(?!(?:{NOT_WORDS}|{'|'.join(SCALES)})\b)[^\W\d_]{{2,}}(?:['\u2019]\w+)?\b"
)
_PROSE = re.compile(rf"(?<![\\\w])(?!(?:{NOT_WORDS})\b)(?:[^\W\d_]{{3,}}|or|is|to|of)\b")


def stated(text: str) -> str | None:
    """Extract a reply's final answer as LaTeX.

    The answer is the last box; else what follows the last marker, such as `Answer:`; else the last
    line. The result is None where that holds several values or a hedge, so that a list of guesses
    earns nothing.
    """
    if rows := boxes(text):
        return _value(", ".join(dict.fromkeys(rows[-1])))
    text = _DISPLAY.sub(lambda display: " ".join(display[1].split()), text)
    text = re.sub(r"(?m)^```\w*$", "", text)
    lines = _answer_lines(text)
    if not lines or len(lines[0]) > MAX_CHARS:
        return None
    if len(lines) > 1 and all(map(_is_bare_value, lines)):  # a list of guesses, one to a line
        return None
    line = lines[0].strip().rstrip(".!").strip(" *`").rstrip(".!")
    if has_words(line) and re.search(r"[\d\\]", line):
        return _value_in_sentence(line)
    return _value(line)


def _answer_lines(text: str) -> list[str]:
    """The line that holds an unboxed answer, and then its neighbour if it has one."""
    after = [_lines(text[m.end() : m.end() + 2 * MAX_CHARS])[:2] for m in _MARKER.finditer(text)]
    # Prefer a marker with a number, so "I hope that answer is helpful" does not replace a value.
    with_number = [lines for lines in after if lines and _NUMBER.search(lines[0])]
    if with_number:
        return with_number[-1]
    if after:
        return after[-1]
    last_two = _lines(text)[-2:]
    return last_two[::-1]


def _value_in_sentence(line: str) -> str | None:
    """The one value among a sentence's words, or None if it hedges or holds several."""
    if HEDGE.search(line.lower()):
        return None
    line = re.sub(r"(?i)\b(?:negative|minus) (?=[\d$\\])", "-", line)
    before, _, line = line.rpartition("=")
    if re.search(r"\d, +\d+, +[a-z] *$", before):  # guesses, as in "16, 17, x = 18"
        return None
    # Unwrap \text{...}, and let it, "a" and "I" separate values as longer words do.
    line = re.sub(r"\\text\w*\s*\{([^{}]*)\}|\ba(?= [a-z])|\bI\b", r" \1 word ", line)
    pieces = (piece.strip(" .,:;!?*`\"'") for piece in _WORD.split(line))
    values = {_value(piece) for piece in pieces if re.search(r"[\d\\]", piece)}
    return values.pop() if len(values) == 1 else None


def boxes(text: str) -> list[list[str]]:
    """The content of each box, in rows. Boxes joined by a comma, "and" or "or" share a row."""
    rows: list[list[str]] = []
    end = 0
    for match in _BOX.finditer(text):
        if match.start() < end:
            continue
        gap = text[end : match.start()]
        unbraced = match[1]  # as in `\boxed 5`
        end = match.end() if unbraced else _closed(text, match.end())
        if end > len(text):  # the box is never closed
            return [*rows, [""]]
        content = unbraced or text[match.end() : end - 1].strip()
        if not content.strip(". "):  # a mention of the format, as in "I put it in \boxed{}"
            continue
        is_hedge = re.search(r"\bor\b", gap) and not re.search(r"\.\s|\n", gap)
        continues_row = rows and (is_hedge or _BETWEEN_BOXES.fullmatch(gap))
        if not continues_row:
            rows.append([])
        rows[-1].append(content)
    # As in "\boxed{18} or 19". A unit after it, as in "or 1800 cents", makes it a conversion.
    if rows and (other := _OR_ANOTHER.match(text, end)):
        rows[-1].append(other[1])
    return rows


def has_words(text: str) -> bool:
    """Whether a text holds prose, besides maths and LaTeX commands."""
    return bool(_PROSE.search(_ENVIRONMENT.sub(" ", text)))


def _closed(text: str, start: int) -> int:
    """The position after the brace that closes an open one, or beyond the text if none does."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += _DEPTH_CHANGE.get(brace[0], 0)
        if depth == 0:
            return brace.end()
    return len(text) + 1


def _lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip(" *$")]


def _is_bare_value(line: str) -> bool:
    return bool(re.fullmatch(r"[\s*$-]*(?:\d+[.)]\s+)?\$?[\d.,/]+[\s$,;]*", line[:100]))


def _value(text: str) -> str | None:
    """A value as LaTeX, or None if it is too long, has unbalanced braces, or is several numbers."""
    steps = (_DEPTH_CHANGE.get(sign, 0) for sign in _BRACE.findall(text))
    depths = [0, *itertools.accumulate(steps)]
    is_balanced = min(depths) == 0 and depths[-1] == 0
    if len(text) > MAX_CHARS or not is_balanced:
        return None
    value = as_latex(text.strip().rstrip("."))
    is_list = re.fullmatch(r"-?[\d.]+(?: -?[\d.]+)+", value)
    return None if is_list or _equates_unequal_numbers(value) else value


def _equates_unequal_numbers(value: str) -> bool:
    """Whether a value is an equation such as `17 = 18`, of which math-verify reads one side."""
    sides = [side.strip() for side in value.split("=")]
    numbers = {float(side) for side in sides if re.fullmatch(r"-?\d+(?:\.\d+)?", side)}
    return len(numbers) > 1
