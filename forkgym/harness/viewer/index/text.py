"""A tree's text in the form in which it is searched."""

import json
import re
import unicodedata
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from forkgym.core.messages import Message
from forkgym.core.redaction import masked, masked_error
from forkgym.core.tree import Tree, Turn

Line = tuple[str | None, str]
"""A turn's id, and one of its messages as a single line. What opens every episode has no turn."""
PADDING = "\n\n"
"""No line holds this, and no text that is searched for."""
_COLOUR_CODE = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_BEFORE_MATCH, _AFTER_MATCH = 40, 100


@dataclass
class Passage:
    """Text that belongs to the episodes `first` to `last` of a tree, counted depth first from 0."""

    first: int
    last: int
    lines: list[Line] = field(default_factory=list)


def one_line(text: str) -> str:
    """Text as it reads, on one line: without colour codes, keys, or what SQLite cannot store."""
    text = _COLOUR_CODE.sub("", masked(text)).replace("\0", " ")
    text = unicodedata.normalize("NFC", " ".join(text.split()))
    return text.encode(errors="replace").decode()  # a model can write half of a surrogate pair


def passages(tree: Tree, ids: dict[Turn, str], headings: Sequence[str]) -> list[Passage]:
    """Divide a tree's text among passages, so that what episodes share is indexed once.

    `headings`, such as the task's id, are found in every episode.
    """
    if not tree.roots:
        return []
    spans = _episodes_below(tree)
    prompt = tree.roots[0].prompt
    common = [message for message in prompt if all(message in root.prompt for root in tree.roots)]
    opening = dict.fromkeys([*headings, *(text for m in common for text in _message_texts(m))])
    found = [Passage(0, spans[tree.roots[-1]][1], [(None, one_line(text)) for text in opening])]

    # A passage runs down the tree until it branches.
    waiting = [(root, set(opening)) for root in reversed(tree.roots)]
    while waiting:
        turn, said = waiting.pop()
        passage = Passage(*spans[turn])
        while True:
            new = [text for text in dict.fromkeys(_turn_texts(turn)) if text not in said]
            said.update(new)
            passage.lines += [(ids[turn], one_line(text)) for text in new if text]
            if len(turn.children) != 1:
                break
            (turn,) = turn.children
        found.append(passage)
        waiting += [(child, set(said)) for child in reversed(turn.children)]
    return [passage for passage in found if passage.lines]


def _episodes_below(tree: Tree) -> dict[Turn, tuple[int, int]]:
    """For each turn, the numbers of the first and the last episode that pass through it."""
    turns = list(tree.turns())
    leaves = [turn for turn in turns if not turn.children]
    spans = {leaf: (number, number) for number, leaf in enumerate(leaves)}
    for turn in reversed(turns):
        if turn.children:
            spans[turn] = (spans[turn.children[0]][0], spans[turn.children[-1]][1])
    return spans


def _turn_texts(turn: Turn) -> Iterator[str]:
    for message in (*(turn.history or ()), *turn.prompt, turn.message, *turn.observation):
        if message:
            yield from _message_texts(message)
    if turn.error:
        yield masked_error(turn.error)
    yield from (value for value in turn.details.values() if isinstance(value, str))


def _message_texts(message: Message) -> Iterator[str]:
    yield message.reasoning
    yield message.content
    for call in message.tool_calls:
        yield call.name
        yield call.text
        yield call.error or ""
        for name, value in call.arguments.items():
            yield name
            yield from _value_texts(value)


def _value_texts(value: Any) -> Iterator[str]:
    """An argument as JSON, and each text within it as it reads, without JSON's escapes."""
    if isinstance(value, str):
        yield value
        return
    written = json.dumps(value, ensure_ascii=False)
    yield written
    if "\\" in written:
        for item in value.values() if isinstance(value, dict) else value:
            yield from _value_texts(item)


def pack(lines: Sequence[Line]) -> bytes:
    """A passage's lines as they are stored."""
    return zlib.compress(json.dumps(lines, ensure_ascii=False).encode(), level=1)


def unpack(packed: bytes) -> list[Line]:
    """The inverse of `pack`."""
    return [(turn, text) for turn, text in json.loads(zlib.decompress(packed))]


def as_searched(lines: Sequence[Line]) -> str:
    """The text whose trigrams are indexed. It is padded so that shorter texts are found too.

    Any two characters begin a trigram, even at a line's end, and each single one follows `PADDING`.
    """
    folded = "".join(line.casefold() + PADDING for _, line in lines)
    return folded + PADDING.join(set(folded))


def first_match(lines: Sequence[Line], wanted: str) -> dict[str, str | None] | None:
    """The turn in which the casefolded text `wanted` first stands, and the words around it."""
    for turn, line in lines:
        text = masked(line)  # a key may have become known since, and would not be found once cut
        folded = text.casefold()
        start = folded.find(wanted)
        if start < 0:
            continue
        if len(folded) != len(text):  # as when ß became ss, and so the positions have moved
            text = folded
        end = start + len(wanted)
        before = text[max(0, start - _BEFORE_MATCH) : start]
        return {
            "turn": turn,
            "before": f"…{before}" if start > _BEFORE_MATCH else before,
            "text": text[start:end],
            "after": text[end : end + _AFTER_MATCH],
        }
    return None
