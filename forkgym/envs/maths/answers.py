"""Find the one answer that a text commits to."""

import itertools
import re

MAX_CHARS = 1000

_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_MARKER = re.compile(
    r"^[ \t>*]*(?:####|A:)|\b(?:final\s+)?answer\b[ *]*(?:is\b[ *]*:?|:|=)", re.I | re.MULTILINE
)
_LATEX = re.compile(r"\$\$(.+?)\$\$|\$([^$]+?)\$(?!\d)|\\\((.+?)\\\)|\\\[(.+?)\\\]")
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?\$?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?<!\w)(?=\.\d))"
    r"(?:\.\d+)?(?:e[-+]?\d+)?(?:\s*/\s*\d+)?"
)
_NOT_PROSE = re.compile(r"\\(?:text\w*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_FUNCTIONS = r"sqrt|sin|cos|tan|log|ln|exp|pi"
_WORD = re.compile(rf"\b(?!(?:{_FUNCTIONS})\b)(?:[^\W\d_]{{3,}}|or|is|to|of)\b")
_SIDE_BY_SIDE = re.compile(r"\d\s+-?\d")


def stated(text: str) -> str | None:
    """The last box; else what follows the last marker, such as `Answer:`; else the last line.

    None where that holds several values, so that a list of guesses earns nothing.
    """
    if boxed := boxes(text):
        return _value(boxed, prose=False)
    markers = list(_MARKER.finditer(text))
    lines = [
        line
        for line in text[markers[-1].end() if markers else 0 :].splitlines()
        if line.strip(" *$")
    ]
    if not lines:
        return None
    line, *neighbours = lines[:2] if markers else lines[:-3:-1]
    if neighbours and all(map(_is_bare_value, [line, *neighbours])):
        return None
    return _value(line, prose=True)


def boxes(text: str) -> str:
    """The last box's content, with that of the boxes in a row with it."""
    contents: list[str] = []
    end = 0
    for match in _BOX.finditer(text):
        if match.start() < end:
            continue
        if match.start() - end > 16:
            contents = []
        depth, end = 1, len(text)
        for brace in re.compile(r"\\.|[{}]").finditer(text, match.end()):
            depth += {"{": 1, "}": -1}.get(brace[0], 0)
            if not depth:
                end = brace.end()
                contents.append(text[match.end() : brace.start()].strip())
                break
    return ", ".join(dict.fromkeys(contents))


def _is_balanced(text: str) -> bool:
    steps = ({"{": 1, "}": -1}.get(sign, 0) for sign in re.findall(r"\\.|[{}]", text))
    depths = [0, *itertools.accumulate(steps)]
    return min(depths) == depths[-1] == 0


def _is_bare_value(line: str) -> bool:
    return bool(re.fullmatch(r"[\s*$-]*(?:\d+[.)]\s+)?\$?[\d.,/]+[\s$,;]*", line[:MAX_CHARS]))


def _value(text: str, prose: bool) -> str | None:
    if len(text) > MAX_CHARS or not _is_balanced(text):
        return None
    text = text.replace("\u2212", "-").strip().rstrip(".").strip(" *`").rstrip(".")
    if prose and _has_words(text):
        spans = ["".join(parts) for parts in _LATEX.findall(text)]
        if not (values := {span for span in spans if not _has_words(span)}):
            values = {
                number.replace("$", "") for number in _NUMBER.findall(text.rpartition("=")[2])
            }
        elif _NUMBER.search(_LATEX.sub("", text)):
            return None
        if len(values) > 1:
            return None
        text = values.pop() if values else text
    return as_latex(text) if not _SIDE_BY_SIDE.search(_NOT_PROSE.sub("x", as_latex(text))) else None


def as_latex(text: str) -> str:
    """Without its delimiters and signs of money, and with Python's notation translated."""
    text = re.sub(r"\\?\$|(?<!\\)\\[()\[\]]|[\u20ac\u00a3]", "", text).strip()
    text = re.sub(r"\*\*\s*(-?\d+(?:\.\d+)?)", r"^{\1}", text).replace("**", "^")
    text = re.sub(r"^(-?\d+) (\d+)/(\d+)$", r"\1\\frac{\2}{\3}", text)
    text = re.sub(r"(?<![\\a-z])sqrt\(([^()]*)\)", r"\\sqrt{\1}", text)
    text = re.sub(rf"(?<![\\a-zA-Z])({_FUNCTIONS})\b", r"\\\1", text)
    text = re.sub(r"^(-?[\d.]+)[eE]\+?(-?)0*(\d+)$", r"\1 \\cdot 10^{\2\3}", text)
    if re.fullmatch(r"-?\d{1,3}(?:(?:,|,\\!|\{,\}|\\,|[ \u00a0\u202f])\d{3})+(?:\.\d+)?", text):
        return re.sub(r"[^\d.-]", "", text)
    return re.sub(r"^(-?)0+(?=\d+$)", r"\1", text)


def _has_words(text: str) -> bool:
    return bool(_WORD.search(_NOT_PROSE.sub(" ", text)))
