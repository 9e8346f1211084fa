"""Bring an index up to date with its run's files, a little at a time.

Each call is one transaction that begins where the index says, so a kill loses only that call, and
two viewers may share an index.
"""

import hashlib
import io
import json
import os
import sqlite3
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO

from forkgym.core import tree_format
from forkgym.core.tree import Tree
from forkgym.harness.viewer.index import rows, text

_TAIL_BYTES = 4096
_NO_FILE = "none"


def signature(path: Path) -> str:
    """Text that changes whenever a file does."""
    try:
        return _signature(path.stat())
    except FileNotFoundError:
        return _NO_FILE


def line_hash(line: bytes) -> str:
    """A hash of a tree's line, by which it is known again after it has moved."""
    return hashlib.sha256(line.strip()).hexdigest()[:24]


def _signature(status: os.stat_result) -> str:
    return f"{status.st_ino} {status.st_size} {status.st_mtime_ns}"


class FileReader:
    """Adds the trees of one of a run's files to the index, within one transaction."""

    def __init__(self, db: sqlite3.Connection, set_name: str, tag_fields: Sequence[str]) -> None:
        self._db, self._set, self._tag_fields = db, set_name, tag_fields
        db.execute("INSERT OR IGNORE INTO files (set_name) VALUES (?)", [set_name])
        self._state = dict(
            db.execute("SELECT * FROM files WHERE set_name = ?", [set_name]).fetchone()
        )

    def read(self, path: Path, seconds: float) -> None:
        """Go on through the file for about this long."""
        try:
            with path.open("rb") as file:
                self._read(file, _signature(os.fstat(file.fileno())), seconds)
        except FileNotFoundError:
            self._read(io.BytesIO(), _NO_FILE, seconds)
        _insert(self._db, "files", self._state, verb="REPLACE")

    def _read(self, file: IO[bytes], signature: str, seconds: float) -> None:
        state, deadline = self._state, time.monotonic() + seconds
        if not self._has_only_grown(file, signature):
            state.update(reading=state["reading"] + 1, bytes_read=0, lines_read=0)
            self._db.execute("DELETE FROM damaged WHERE set_name = ?", [self._set])
        file.seek(state["bytes_read"])
        state["signature"] = ""
        for line in file:
            if line.strip() and not self._add(line):
                self._finish(signature)
                break
            state["bytes_read"] += len(line)
            state["lines_read"] += line.endswith(b"\n")
            if time.monotonic() > deadline:
                break
        else:
            self._finish(signature)
        state["tail"] = _tail(file, state["bytes_read"])

    def _has_only_grown(self, file: IO[bytes], signature: str) -> bool:
        """Whether all that was read still stands, as far as a quick look can tell."""
        before = self._state["signature"]
        if before and before != signature:
            inode, *size = signature.split()[:2]
            old_inode, *old_size = before.split()[:2]
            if inode != old_inode or size == old_size:  # replaced, or edited in place
                return False
        return bool(self._state["tail"] == _tail(file, self._state["bytes_read"]))

    def _finish(self, signature: str) -> None:
        self._state["signature"] = signature
        self._db.execute(
            "DELETE FROM trees WHERE set_name = :set_name AND reading < :reading", self._state
        )

    def _add(self, line: bytes) -> bool:
        """Index the next line. Returns False if it is still being written."""
        where = {
            "set_name": self._set,
            "reading": self._state["reading"],
            "start": self._state["bytes_read"],
            "line_hash": line_hash(line),
        }
        moved = self._db.execute(
            """UPDATE trees SET reading = :reading, start = :start WHERE id = (
                SELECT min(id) FROM trees
                WHERE line_hash = :line_hash AND set_name = :set_name AND reading < :reading)""",
            where,
        )
        if moved.rowcount:
            return True
        try:
            tree = tree_format.loads(line)
        except ValueError as error:
            if not line.endswith(b"\n"):
                return False
            cause = text.one_line(str(error))
            damage = {"set_name": self._set, "line": self._state["lines_read"] + 1, "cause": cause}
            _insert(self._db, "damaged", damage)
        else:
            self._add_tree(tree, where)
        return True

    def _add_tree(self, tree: Tree, where: rows.Row) -> None:
        db, indexed = self._db, rows.indexed(self._set, tree, self._tag_fields)
        row: rows.Row = indexed.row | where
        row["place"] = tree.meta.get("index", where["start"])
        # An evaluation's later line replaces its task's earlier one. Training replaces none.
        if "index" not in tree.meta:
            row["key"] = self._unused(row["key"])
        db.execute("DELETE FROM trees WHERE key = :key", row)
        tree_id = _insert(db, "trees", row)
        episode_ids = [
            _insert(db, "episodes", episode | {"tree": tree_id, "profile": self._profile(labels)})
            for episode, labels in indexed.episodes
        ]
        for passage in indexed.passages:
            first, last = episode_ids[passage.first], episode_ids[passage.last]
            span = {"tree": tree_id, "first_episode": first, "last_episode": last}
            passage_id = _insert(db, "passages", span)
            _insert(db, "texts", {"passage": passage_id, "packed": text.pack(passage.lines)})

    def _unused(self, key: str) -> str:
        """The key, numbered if this reading has met it, as with one demonstration used twice."""
        taken = "SELECT * FROM trees WHERE key = ? AND reading = ?"
        candidate, number = key, 1
        while self._db.execute(taken, [candidate, self._state["reading"]]).fetchone():
            number += 1
            candidate = f"{key}-{number}"
        return candidate

    def _profile(self, labels: list[rows.Label]) -> int:
        db, written = self._db, json.dumps(labels)
        if known := db.execute("SELECT id FROM profiles WHERE labels = ?", [written]).fetchone():
            return int(known["id"])
        profile = _insert(db, "profiles", {"labels": written})
        db.executemany("INSERT INTO labels VALUES (?, ?, ?)", [(*each, profile) for each in labels])
        return profile


def index_text(db: sqlite3.Connection, seconds: float) -> None:
    """Make further passages searchable, for about this long."""
    deadline = time.monotonic() + seconds
    waiting = "SELECT * FROM texts WHERE passage > (SELECT * FROM searchable) ORDER BY passage"
    last = None
    for last, packed in db.execute(waiting):
        searched = text.as_searched(text.unpack(packed))
        db.execute("INSERT INTO trigrams (rowid, text) VALUES (?, ?)", [last, searched])
        if time.monotonic() > deadline:
            break
    if last is not None:
        db.execute("UPDATE searchable SET last_passage = ?", [last])


def _tail(file: IO[bytes], end: int) -> str:
    start = max(0, end - _TAIL_BYTES)
    file.seek(start)
    return hashlib.sha256(file.read(end - start)).hexdigest()


def _insert(db: sqlite3.Connection, table: str, row: rows.Row, verb: str = "INSERT") -> int:
    """Add a row, whose keys are the columns' names, and return its id."""
    marks = ", ".join("?" * len(row))
    cursor = db.execute(f"{verb} INTO {table} ({', '.join(row)}) VALUES ({marks})", [*row.values()])
    return cursor.lastrowid or 0
