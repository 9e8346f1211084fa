"""The index of one run: how far it has got, and what it tells of trees and tasks."""

import json
import sqlite3
import time
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

from forkgym.core.errors import UsageError
from forkgym.harness.metrics.stats import USUAL_TAGS
from forkgym.harness.runs import atomic, tree_store
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer.index import database, writer
from forkgym.harness.viewer.index.table import EpisodeTable

FILES = {"trees": tree_store.TREES, "validation": "validation_trees.jsonl"}
"""A run's files of trees, by the name of their set."""
_SECONDS_A_TRANSACTION = 0.5
_ALMOST = 0.99
_SHOWN_DAMAGE = 3


class TaskResult(NamedTuple):
    """How one tree's task went. Forks are left out, and errors are among the `samples`."""

    problem: str
    """A hash of the task's content, which is the same in every run that poses it."""
    task: str
    key: str
    samples: int
    solved: int
    errors: int
    reward: float | None
    """The mean over the samples that are no errors."""


class Location(NamedTuple):
    """Where a tree's line was when it was indexed."""

    set_name: str
    start: int
    line_hash: str


class RunIndex:
    """A run's index. Any thread may use it. It holds what `advance` has read so far."""

    def __init__(self, run: StoredRun) -> None:
        self.folder = run.folder
        self._tag_fields = [*dict.fromkeys([*USUAL_TAGS, *run.config.get("by", ())])]
        self.path = database.prepare(run.folder, self._tag_fields)
        self._inode = database.inode(self.path)
        self.table = EpisodeTable(self.path)
        self.problem: str | None = None
        """Why the last attempt to go on failed, such as a full disk."""

    def was_deleted(self) -> bool:
        """Whether its file is gone. Another viewer may have made a new one at the same path."""
        return database.inode(self.path) != self._inode

    def reading(self) -> AbstractContextManager[sqlite3.Connection]:
        """A connection that sees one state of the index."""
        return database.transaction(self.path)

    def advance(self) -> bool:
        """Index some more trees. Returns False if there were none."""
        with self.reading() as db:
            behind = self._sets_behind(db)
        for set_name in behind:
            database.check_room(self.path)
            with database.transaction(self.path, writes=True) as db:
                reader = writer.FileReader(db, set_name, self._tag_fields)
                reader.read(self.folder / FILES[set_name], _SECONDS_A_TRANSACTION)
        return bool(behind)

    def advance_text(self) -> bool:
        """Make some more of the indexed trees' text searchable. Returns False if there was none."""
        with self.reading() as db:
            if _text_share(db) == 1:
                return False
        database.check_room(self.path)
        with database.transaction(self.path, writes=True) as db:
            writer.index_text(db, _SECONDS_A_TRANSACTION)
        return True

    def wait(self, seconds: float, part: str = "rows") -> None:
        """Give the thread that fills the index this long to complete its `rows` or its `text`."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            progress = self.progress()
            if progress["rows"] == progress[part] == 1:
                return
            time.sleep(0.02)

    def progress(self) -> dict[str, Any]:
        """The shares of the run's `rows` and `text` that are indexed, and any `problems`."""
        with self.reading() as db:
            shares = {"rows": self._row_share(db), "text": _text_share(db)}
            problems = _damage(db)
        return shares | {"problems": [self.problem, *problems] if self.problem else problems}

    def run_bytes(self) -> int:
        """The size of the run's files of trees."""
        return sum(atomic.size(self.folder / name) for name in FILES.values())

    def is_judged(self) -> bool:
        """Whether the run has a notion of success, which it lacks if no episode has a verdict."""
        with self.reading() as db:
            return bool(db.execute("SELECT * FROM trees WHERE has_verdict = 1").fetchone())

    def judged_envs(self) -> list[str | None]:
        """The members of a mix that have given a verdict. A run that is no mix has one: None."""
        with self.reading() as db:
            query = "SELECT DISTINCT env FROM trees WHERE has_verdict = 1"
            return [env for (env,) in db.execute(query)]

    def has_steps(self) -> bool:
        """Whether the trees belong to steps, as those of a training run do."""
        with self.reading() as db:
            return bool(db.execute("SELECT * FROM trees WHERE step >= 0").fetchone())

    def figures(self) -> dict[str, Any]:
        """An evaluation's figures so far, under a summary's keys, with errors as failures."""
        with self.reading() as db:
            tasks = db.execute("SELECT count(*) FROM trees").fetchone()[0]
            counts = db.execute(
                """SELECT count(*) AS episodes, total(role = 'fork') AS forks,
                    total(outcome = 'error') AS errors, total(is_crash) AS crashes,
                    total(is_truncated) AS truncated
                FROM episodes WHERE role != 'uncounted'"""
            ).fetchone()
            means = db.execute(
                """WITH samples AS (SELECT * FROM episodes WHERE role = 'sample'),
                lowest AS (SELECT min(0, coalesce(min(reward), 0)) FROM samples)
                SELECT avg(outcome = 'solved') AS success_rate,
                    avg(iif(outcome = 'error' OR is_crash, (SELECT * FROM lowest), reward))
                        AS mean_reward,
                    avg(iif(outcome = 'error', NULL, turns)) AS mean_turns
                FROM samples"""
            ).fetchone()
        figures = {"tasks": tasks} | {name: int(count) for name, count in dict(counts).items()}
        figures |= dict(means)
        if not self.is_judged() or self._has_unjudged_member():
            figures["success_rate"] = None
        return figures

    def task_results(self, set_name: str, step: int | None = None) -> list[TaskResult]:
        """The results of an evaluation's tasks, or of one step's, in the tasks' order."""
        # As one row. For each row, Python's SQLite waits its turn behind the indexing thread.
        query = """SELECT json_group_array(json_array(
                problem, task, key, samples, solved, errors, reward))
            FROM (SELECT * FROM trees WHERE set_name = ? AND step IS ? ORDER BY place)"""
        with self.reading() as db:
            written = db.execute(query, [set_name, step]).fetchone()[0]
        return [TaskResult(*row) for row in json.loads(written)]

    def locate(self, key: str) -> Location | None:
        """Where the tree with this key is stored, or None if the index has no such tree."""
        with self.reading() as db:
            query = "SELECT set_name, start, line_hash FROM trees WHERE key = ?"
            row = db.execute(query, [key]).fetchone()
        return Location(*row) if row else None

    def line_at(self, location: Location) -> bytes:
        """A tree's line. Raises `UsageError` if the file has changed since it was indexed."""
        try:
            with (self.folder / FILES[location.set_name]).open("rb") as file:
                file.seek(location.start)
                line = file.readline()
        except FileNotFoundError:
            line = b""
        if writer.line_hash(line) != location.line_hash:
            raise UsageError("The run's trees have just been rewritten, and are being read again.")
        return line

    def _has_unjudged_member(self) -> bool:
        with self.reading() as db:
            query = "SELECT env FROM trees GROUP BY env HAVING max(has_verdict) = 0"
            return bool(db.execute(query).fetchone())

    def _sets_behind(self, db: sqlite3.Connection) -> list[str]:
        known = dict(db.execute("SELECT set_name, signature FROM files").fetchall())
        return [
            set_name
            for set_name, name in FILES.items()
            if known.get(set_name) != writer.signature(self.folder / name)
        ]

    def _row_share(self, db: sqlite3.Connection) -> float:
        if not self._sets_behind(db):
            return 1.0
        read = db.execute("SELECT total(bytes_read) FROM files").fetchone()[0]
        return float(min(_ALMOST, read / max(1, self.run_bytes())))


def _text_share(db: sqlite3.Connection) -> float:
    done = db.execute("SELECT last_passage FROM searchable").fetchone()[0]
    last = db.execute("SELECT max(id) FROM passages").fetchone()[0] or 0
    return 1.0 if done >= last else float(min(_ALMOST, done / last))


def _damage(db: sqlite3.Connection) -> list[str]:
    """A sentence for each of the first lines that are no trees."""
    count = db.execute("SELECT count(*) FROM damaged").fetchone()[0]
    sentences = [
        f"{FILES[row['set_name']]}, line {row['line']}, is left out: {row['cause']}."
        for row in db.execute("SELECT * FROM damaged LIMIT ?", [_SHOWN_DAMAGE])
    ]
    if count > _SHOWN_DAMAGE:
        sentences.append(f"So are {count - _SHOWN_DAMAGE} more lines.")
    return sentences
