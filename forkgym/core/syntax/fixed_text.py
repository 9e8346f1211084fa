"""The fixed text that a chat template writes round a reply's parts, and patterns that match it."""

import re
from collections.abc import Iterable

NAME_SLOT = "\0name\0"
"""Stands in fixed text where a template writes the tool's name once more."""
ID_SLOT = "\0id\0"
"""Stands in fixed text where a template writes the call's id."""
TAG = re.compile(r"<[^<>\n]+>|\[/?[A-Z_]+\]")
"""What control tokens look like, as in `<|end|>`, `</think>` and `[TOOL_CALLS]`."""
USUAL_NAME = r"[\w.-]+"

_SPACES = re.compile(r"\s*")
_PIECE = re.compile(rf"{TAG.pattern}|\w+|.", re.DOTALL)
_VARIABLE = re.compile(rf"({NAME_SLOT}|{ID_SLOT}|\s+|\b\d+\b)")


def after_spaces(text: str, start: int) -> int:
    """The position after any white space at `start`."""
    spaces = _SPACES.match(text, start)
    assert spaces
    return spaces.end()


def common_prefix(first: str, second: str) -> str:
    """The longest start that two texts share, without splitting a tag or a word."""
    return "".join(_shared(_PIECE.findall(first), _PIECE.findall(second)))


def common_suffix(first: str, second: str) -> str:
    """The longest end that two texts share, without splitting a tag or a word."""
    backwards = _shared(reversed(_PIECE.findall(first)), reversed(_PIECE.findall(second)))
    return "".join(reversed(backwards))


def loosely(fixed: str, *, name: str = USUAL_NAME) -> str:
    """A pattern for fixed text with any spacing, any id and any counter, which models get wrong.

    `name` is the pattern for the tool's name.
    """
    patterns = []
    for part in _VARIABLE.split(fixed):
        if part == NAME_SLOT:
            patterns.append(f"(?:{name})")
        elif part == ID_SLOT:
            patterns.append(r"[\w-]*+")
        elif part.isspace():
            patterns.append(r"\s*+")
        elif part.isdecimal():
            patterns.append(r"\d++")
        else:
            patterns.append(r"\s*+".join(map(re.escape, _PIECE.findall(part))))
    return "".join(patterns)


def _shared(first: Iterable[str], second: Iterable[str]) -> list[str]:
    shared = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        shared.append(one)
    return shared
