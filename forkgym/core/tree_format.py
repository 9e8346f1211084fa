"""Trees as JSON Lines. docs/formats.md describes the layout."""

import dataclasses
import functools
import json
import math
import os
import typing
from array import array
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
import orjson
from pydantic import ConfigDict, TypeAdapter, ValidationError

from forkgym.core.errors import UsageError, describe
from forkgym.core.messages import Message, ProviderData
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn, stored, stored_fields

FORMAT = 1

_LINKS = ("parent", "follows", "extends", "reuses")
_MESSAGES = ("prompt", "history", "observation")
_PER_TOKEN = ("action_ids", "logprobs", "versions", "top_logprobs")
_NUMBERS = ("context_ids", *_PER_TOKEN)
# Siblings mostly agree on these, so writing them once keeps storage linear in new tokens.
_SHARED = ("prompt", "history", "tools", "context_ids")
_DEFAULTS = {name: value for name, value in vars(Turn()).items() if name != "children"}
_ENCODER = json.JSONEncoder(separators=(",", ":"), allow_nan=False)


def dumps(tree: Tree) -> str:
    """A tree as one line of JSON, without its newline."""
    return encode(tree).decode()


def encode(tree: Tree) -> bytes:
    """`dumps` as bytes, for a file."""
    numbers = {turn: number for number, turn in enumerate(tree.turns())}
    data = {"format": FORMAT, "task_id": tree.task.id, "task": tree.task, "meta": tree.meta}
    # A line can be megabytes long, so it is joined only once.
    pieces = [_open_object(data), b',"turns":[']
    for turn, number in numbers.items():
        if number:
            pieces.append(b",")
        pieces += _turn_pieces(_write_turn(tree, turn, numbers))
    pieces.append(b"]}")
    return b"".join(pieces)


def _open_object(fields: dict[str, Any]) -> bytes:
    """A JSON object without its closing brace, so that more fields can follow."""
    return _ENCODER.encode(fields).removesuffix("}").encode()


def _turn_pieces(row: dict[str, Any]) -> list[bytes]:
    """One turn as a JSON object. Its numbers are most of a tree, and orjson writes them fastest.

    The rest stays with the standard library, since orjson refuses half of a surrogate pair.
    """
    numbers = []
    for name in _NUMBERS:
        if name in row:
            numbers += [f',"{name}":'.encode(), _numbers_json(row.pop(name))]
    return [_open_object(row), *numbers, b"}"]


def _numbers_json(values: Any) -> bytes:
    if isinstance(values, array):
        values = np.frombuffer(values, dtype=values.typecode)
    written = orjson.dumps(values, option=orjson.OPT_SERIALIZE_NUMPY)
    # orjson writes NaN and infinity as null, which would read back as a missing log-probability.
    if b"n" in written and _has_non_finite(values):
        raise ValueError("a turn has a log-probability that is not finite")
    return written


def _has_non_finite(values: Any) -> bool:
    if isinstance(values, list | tuple | np.ndarray):
        return any(map(_has_non_finite, values))
    return isinstance(values, float | np.floating) and not math.isfinite(values)


def _write_turn(tree: Tree, turn: Turn, numbers: dict[Turn, int]) -> dict[str, Any]:
    row: dict[str, Any] = {"id": numbers[turn]}
    fields = stored_fields(turn)
    for name, default in _DEFAULTS.items():
        if fields[name] != default:
            row[name] = fields[name]
    eldest = (turn.parent.children if turn.parent else tree.roots)[0]
    for name, value in row.items():
        if name in _SHARED and eldest is not turn and _equal(value, stored(eldest, name)):
            row[name] = {"same_as": numbers[eldest]}
        elif name in _LINKS:
            row[name] = numbers[value]
        elif name in _MESSAGES:
            row[name] = [_write_message(message) for message in value]
        elif name in _PER_TOKEN and turn.reused:
            row[name] = value[turn.reused :]
        elif name == "message":
            row[name] = _write_message(value)
    return row


def _write_message(message: Message) -> dict[str, Any]:
    data = message.to_dict()
    if message.provider_data:
        data["provider_data"] = vars(message.provider_data)
    return data


def _equal(one: Any, other: Any) -> bool:
    """Whether two values of a field are equal, even if one is an array and the other a list."""
    if isinstance(one, array) != isinstance(other, array):
        return list(one) == list(other)
    return bool(one == other)


def loads(line: str | bytes) -> Tree:
    """The inverse of `dumps`. Raises `ValueError` for anything else."""
    try:
        data = json.loads(line, parse_constant=_not_finite)
        if data["format"] != FORMAT:
            raise ValueError(
                f"it has tree format {data['format']!r:.20}, and this forkgym reads format {FORMAT}"
            )
        if not all(isinstance(data[name], dict) for name in ("task", "meta")):
            raise ValueError("its task and its meta must be objects")
        tree = Tree(Task(data["task"]), meta=data["meta"])
        turns: dict[int, Turn] = {}
        for row in data["turns"]:
            if (number := row.pop("id")) in turns:
                raise ValueError(f"two turns have the id {number!r:.20}")
            turns[number] = tree.add(_read_turn(row, turns))
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"it is not a tree ({describe(error):.200})") from error
    before: set[Turn | None] = {None}
    for turn in tree.turns():  # in any other order, it could not be written again
        if not before.issuperset(getattr(turn, name) for name in _LINKS):
            raise ValueError("a turn refers to one that ranks after it")
        before.add(turn)
    return tree


def _not_finite(word: str) -> NoReturn:
    raise ValueError(f"it holds {word}, which is no finite number")


def _read_turn(row: dict[str, Any], earlier: dict[int, Turn]) -> Turn:
    for name, value in row.items():
        if name in _SHARED and isinstance(value, dict):
            row[name] = getattr(earlier[value["same_as"]], name)
        elif name in _LINKS:
            row[name] = earlier[value]
        elif name in _MESSAGES:
            row[name] = tuple(map(_read_message, value))
        elif name == "message":
            row[name] = _read_message(value)
        else:
            try:
                row[name] = _types()[name].validate_python(value)
            except ValidationError as error:
                raise ValueError(f"in a turn's {name}: {error.errors()[0]['msg']}") from None
    turn = Turn(**row)
    if not 0 <= turn.reused <= len(turn.reuses.action_ids if turn.reuses else ()):
        raise ValueError("a turn reuses tokens that are not there")
    if turn.reuses is not None:
        if turn.reuses.parent is not turn.parent:
            raise ValueError("a turn reuses the tokens of one that is not its sibling")
        for name in _PER_TOKEN:
            setattr(turn, name, getattr(turn.reuses, name)[: turn.reused] + getattr(turn, name))
    if not len(turn.action_ids) == len(turn.logprobs) == len(turn.versions):
        raise ValueError("a turn's action ids, log-probabilities and versions differ in length")
    return turn


def _read_message(data: dict[str, Any]) -> Message:
    message = Message.from_dict(data)
    if "provider_data" not in data:
        return message
    kept = ProviderData(**data["provider_data"])
    if not all(isinstance(value, str) for value in vars(kept).values()):
        raise ValueError("the fields of a message's provider_data must be text")
    return dataclasses.replace(message, provider_data=kept)


@functools.cache
def _types() -> dict[str, TypeAdapter[Any]]:
    """A validator for each field of a turn that is plain data."""
    others, config = {*_LINKS, *_MESSAGES, "message", "children"}, ConfigDict(allow_inf_nan=False)
    hints = typing.get_type_hints(Turn)
    return {name: TypeAdapter(hints[name], config=config) for name in hints.keys() - others}


def placed(
    path: str | os.PathLike[str], start: int = 0, *, unended: bool
) -> Iterator[tuple[int, int, Tree]]:
    """Yield `(start, end, tree)` for each line of a file, from the byte offset `start` on.

    A last line that was cut off is left out. With `unended`, a last line that lacks only its
    newline is still read.
    """
    with open(path, "rb") as file:
        file.seek(end := start)
        for number, line in enumerate(file, 1):
            start, end, is_ended = end, end + len(line), line.endswith(b"\n")
            if not line.strip() or not (is_ended or unended):
                continue
            try:
                tree = loads(line)
            except ValueError as error:
                if isinstance(error, json.JSONDecodeError) and not is_ended:
                    continue
                raise UsageError(f"{path}, line {number}: {error}.") from None
            yield start, end, tree


def read_trees(path: str | os.PathLike[str]) -> Iterator[Tree]:
    """Read stored trees, one at a time.

    Args:
        path: A run folder, or a `trees.jsonl` file.

    Yields:
        Each tree, in the file's order. A last line that was cut off, as in a live or killed run, is
        left out.

    Raises:
        UsageError: If there is no such file, or a line is not a tree.

    Example:
        for tree in forkgym.read_trees("runs/first"):
            print(tree.task.id, [episode.reward for episode in tree.scored()])
    """
    if os.path.isdir(path):
        path = os.path.join(path, "trees.jsonl")
    if not os.path.isfile(path):
        raise UsageError(f"There is no tree file at {path}.")
    yield from (tree for *_, tree in placed(path, unended=True))
