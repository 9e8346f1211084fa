"""Find the one answer that a text commits to."""

import itertools
import re

from forkgym.envs.builtin.math.notation import HEDGE, NOT_WORDS, SCALES, as_latex

MAX_CHARS = 1000

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{|\s+(-?[\w.]*\w))")
_BRACE = re.compile(r"\\.|[{}]")
# With words after it, #### starts a Markdown heading.
_MARKER = re.compile(
    r"^[ \t>*]*(?:####(?![^\n]*[a-z]{3})|A:)|\banswer\b[ *]*(?:is\b[ *]*:?|:|=|$)",
    re.IGNORECASE | re.MULTILINE,
)
_DISPLAY = re.compile(r"(?:\\\[|\$\$)(?!\\\[)([^$]{1,1000}?)(?:\\\]|\$\$)")
_NUMBER = re.compile(
    r"\d|\b(?:zero|one|two|three|four|five|six|seven|eight|nine|ten|\w+teen|\w+ty)\b"
)
_BETWEEN_BOXES = re.compile(
    r"(?:[\s,;$]|\\[][(),; ]|\\q?quad|\\text\{|\}|\band\b|\b[a-z](?:_\d)? ?=)*"
)
_ENVIRONMENT = re.compile(r"\\(?:begin|end)\{\w+\*?\}")
_WORD = re.compile(
    rf"(?<![\\\w])(?!(?:{NOT_WORDS}|{'|'.join(SCALES)})\b)[^\W\d_]{{2,}}(?:['\u2019]\w+)?\b"
)
_PROSE = re.compile(rf"(?<![\\\w])(?!(?:{NOT_WORDS})\b)(?:[^\W\d_]{{3,}}|or|is|to|of)\b")


def stated(text: str) -> str | None:
    """The last box; else what follows the last marker, such as `Answer:`; else the last line.

    None where that holds several values or a hedge, so that a list of guesses earns nothing.
    """
    if rows := boxes(text):
        return _value(", ".join(dict.fromkeys(rows[-1])))
    text = re.sub(r"(?m)^```\w*$", "", _DISPLAY.sub(lambda m: " ".join(m[1].split()), text))
    after = [_lines(text[m.end() : m.end() + 2 * MAX_CHARS])[:2] for m in _MARKER.finditer(text)]
    # "I hope that answer is helpful" does not replace a value.
    valued = [lines for lines in after if lines and _NUMBER.search(lines[0])]
    lines = (valued or after or [_lines(text)[:-3:-1]])[-1]
    if not lines or len(lines[0]) > MAX_CHARS or (lines[1:] and all(map(_is_bare_value, lines))):
        return None
    line = lines[0].strip().rstrip(".!").strip(" *`").rstrip(".!")
    if not (has_words(line) and re.search(r"[\d\\]", line)):
        return _value(line)
    if HEDGE.search(line.lower()):
        return None
    line = re.sub(r"(?i)\b(?:negative|minus) (?=[\d$\\])", "-", line)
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
        gap = text[end : match.start()]
        end = match.end() if match[1] else _closed(text, match.end())
        if end > len(text):
            return [*rows, [""]]
        is_hedge = re.search(r"\bor\b", gap) and not re.search(r"\.\s|\n", gap)
        if not (rows and (is_hedge or _BETWEEN_BOXES.fullmatch(gap))):
            rows.append([])
        rows[-1].append(match[1] or text[match.end() : end - 1].strip())
    return rows


def has_words(text: str) -> bool:
    return bool(_PROSE.search(_ENVIRONMENT.sub(" ", text)))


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
    return None if is_list else value
