"""What the page shows of a run, as JSON data."""

import gc
import json
import os
import secrets
import time
from pathlib import Path
from statistics import fmean
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall
from forkgym.core.redaction import masked, masked_error, remember_secrets, without_secrets
from forkgym.core.tree import Turn, values_below
from forkgym.harness.config.values import flatten
from forkgym.harness.runs import atomic, tree_store
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer.tokens import TokenDecoder

_FILES = {"trees": tree_store.TREES, "validation": "validation_trees.jsonl"}
_SECONDS_TO_READ = 0.5
_FIRST_BYTES = 2**18
_MARK = 64


class RunData:
    """Reads a run's folder for the viewer, even while the run is going."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.run = StoredRun.open(folder)
        remember_secrets(self.run.config)  # an earlier version stored them
        names = _FILES if self.run.kind == "train" else ["trees"]
        self.indexes = {name: Index(self.run, _FILES[name]) for name in names}
        self._speller = TokenDecoder(self.run)

    def overview(self) -> dict[str, Any]:
        """The run's settings, summary and metrics, read afresh."""
        run = self.run = StoredRun.open(self.run.folder)
        return {
            "name": run.folder.resolve().name,
            "kind": run.kind,
            "config": {key: str(value) for key, value in flatten(without_secrets(run.config))},
            "summary": masked(run.summary()),
            "train": [_numbers(row) for row in run.lines("metrics.jsonl")],
            "validation": masked(run.lines("validation.jsonl")),
            "sets": [*self.indexes],
        }

    def tree(self, name: str, offset: int) -> dict[str, Any]:
        """The tree at a byte offset of the file `trees` or `validation`, with all of its turns."""
        try:
            tree = tree_store.tree_at(self.indexes[name].path, offset)
        except (ValueError, OSError):
            raise UsageError("That tree has moved. Open it again from the table.") from None
        numbers = {turn: number for number, turn in enumerate(tree.turns())}
        values = values_below(tree.scored())
        turns = [
            masked(_turn(turn))
            | self._speller.spell(turn)
            | {"parent": numbers[turn.parent] if turn.parent else None, "value": values.get(turn)}
            for turn in numbers
        ]
        return {
            "id": tree.task.id,
            "task": _written(masked(tree.task)),
            "step": tree.meta.get("step"),
            "attempts": tree.meta.get("attempts", 1),
            "turns": turns,
        }


class Index:
    """The table's rows for one file of trees. It follows the file as it grows or is replaced."""

    def __init__(self, run: StoredRun, name: str) -> None:
        self.path = run.folder / name
        self._run = run
        self._rows: list[list[Any]] = []
        self._version = secrets.randbelow(2**40)  # an open page may have had another server
        self._read = (0, _mark(self.path, 0))

    def rows(self, version: int = -1, since: int = 0) -> dict[str, Any]:
        """The table's rows: from `since` on if the caller's `version` is current, or else all.

        `whole` in the result is false if the file has more to read.
        """
        gc.disable()  # collections would rescan the new rows, and take most of the time
        try:
            is_whole = self._catch_up()
        finally:
            gc.enable()
        start = since if version == self._version else 0
        return {
            "version": self._version,
            "start": start,
            "rows": self._rows[start:],
            "whole": is_whole,
        }

    def _catch_up(self) -> bool:
        end, mark = self._read
        if mark != _mark(self.path, end):
            self._rows, self._version, end = [], self._version + 1, 0
        size = atomic.size(self._run.folder / tree_store.SCORES)
        if not end and size:
            # A large table's first rows go out alone, so that the page does not wait for all.
            is_part = not self._rows and size > _FIRST_BYTES
            scores = self._run.lines(tree_store.SCORES, _FIRST_BYTES if is_part else -1)
            self._rows = [_row(score, number) for number, score in enumerate(scores)]
            if is_part:
                return False
            end = self.path.stat().st_size if self.path.exists() else 0
        deadline, is_whole = time.monotonic() + _SECONDS_TO_READ, True
        for start, stop, tree in tree_store.stored(self.path, end):
            key = tree.meta.get("index", start)
            self._rows.append(_row(tree_store.score_row(tree, start), key, tree.meta.get("step")))
            end = stop
            if time.monotonic() >= deadline:
                is_whole = False
                break
        self._read = (end, _mark(self.path, end))
        return is_whole


def _mark(path: Path, end: int) -> object:
    """A file's inode and its last bytes before `end`, which stay the same while it only grows."""
    try:
        with path.open("rb") as file:
            file.seek(max(0, end - _MARK))
            return os.fstat(file.fileno()).st_ino, file.read(min(end, _MARK))
    except FileNotFoundError:
        return None


def _row(score: dict[str, Any], key: int, step: int | None = None) -> list[Any]:
    """A row of the task table. It is a list in the order of `ROW` in run.js, to keep it small."""
    rewards, count = score["rewards"], len(score["rewards"])
    successes = score["successes"]
    is_judged = successes.count(None) < count or score["truncated"]
    tags = [f"{tag}: {', '.join(values)}" for tag, values in score["tags"].items()]
    return [
        key,
        score["offset"],
        score["id"],
        step,
        "; ".join([score["env"], *tags] if score["env"] else tags),
        sum(rewards) / count if count else None,
        successes.count(True) / count if is_judged else None,
        count,
        score["errors"],
        score["truncated"],
        score["turns"] / count if count else None,
        score["tokens"],
    ]


def _numbers(row: dict[str, Any]) -> dict[str, float]:
    return {key: value for key, value in flatten(row) if isinstance(value, int | float)}


def _written(value: object, indent: int | None = 2) -> str:
    """Format a value as JSON text. The page could not, since JavaScript rounds long numbers."""
    return json.dumps(value, ensure_ascii=False, indent=indent)


def _message(message: Message) -> dict[str, Any]:
    def written(call: ToolCall) -> str:
        if call.error:
            return call.text or call.name
        arguments = ", ".join(f"{k}={_written(v, None)}" for k, v in call.arguments.items())
        return f"{call.name}({arguments})"

    plain = {
        key: getattr(message, key) for key in ("role", "content", "reasoning", "name", "is_error")
    }
    return plain | {"calls": [*map(written, message.tool_calls)]}


def _turn(turn: Turn) -> dict[str, Any]:
    plain = "kind origin dropped reward rewards rank done success truncated reason".split()
    trained = [(length, value) for length, value in turn.advantages if value is not None]
    return {name: getattr(turn, name) for name in plain} | {
        "error": turn.error and masked_error(turn.error),
        "prompt": [*map(_message, turn.prompt)],
        "seen": [*map(_message, turn.seen())] if turn.history or turn.follows else [],
        "message": _message(turn.message) if turn.message else None,
        "details": _written(turn.details) if turn.details else "",
        "observation": [*map(_message, turn.observation)],
        "advantage": fmean([v for _, v in trained], [n for n, _ in trained]) if trained else None,
    }
