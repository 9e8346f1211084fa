"""The table of a run's episodes: its rows, its filters' counts, and a row's neighbours."""

import contextlib
import json
import sqlite3
import threading
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from forkgym.core.redaction import masked
from forkgym.harness.viewer.index import database, text
from forkgym.harness.viewer.index.rows import KINDS, Row
from forkgym.harness.viewer.index.search import Searches
from forkgym.harness.viewer.index.selection import Selection

MOST_VALUES = 100
"""How many values of one kind of label are counted. The commonest are."""
TREE_FIELDS = """key set_name step problem task env tags
    samples solved errors truncated forks reward turns tokens""".split()
EPISODE_FIELDS = "last_turn role outcome ending reply reward turns tokens".split()


class EpisodeTable:
    """Answers from temporary tables. SQLite keeps them on disk, so memory stays the same.

    `chosen` lists the episodes of the last selection in order. It is made again only if the
    selection or the index has changed.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._db = db = database.connect(path)
        db.execute("PRAGMA temp_store = FILE")
        db.execute("CREATE TEMP TABLE chosen (position INTEGER PRIMARY KEY, episode, tree)")
        db.execute("CREATE TEMP TABLE counts (profile INTEGER PRIMARY KEY, episodes)")
        self._searches = Searches(db)
        self._lock = threading.Lock()
        self._made_for: object = None
        self._search: int | None = None
        self._totals: dict[str, Any] = {}

    def page(self, selection: Selection, start: int, size: int) -> dict[str, Any]:
        """`size` rows from the row number `start` on, with the totals and the labels' counts."""
        with self._transaction():
            searched = self._choose(selection)
            if selection.by == "tasks":
                query = """SELECT episode, count(*), min(position) FROM chosen
                    GROUP BY tree ORDER BY 3 LIMIT ? OFFSET ?"""
            else:
                query = "SELECT episode, 1 FROM chosen ORDER BY position LIMIT ? OFFSET ?"
            listed = self._db.execute(query, [size, start]).fetchall()
            rows = [self._row(row[0], selection) | {"matching": row[1]} for row in listed]
            return dict(masked(self._totals | {"rows": rows}), searched=searched)

    def around(self, selection: Selection, key: str, last_turn: str | None) -> dict[str, Any]:
        """An episode's `position` among the chosen, from 1, and the rows before and after it.

        One that is not chosen has no position. Its next is then the first chosen one of its tree.
        """
        with self._transaction():
            searched = self._choose(selection)
            in_tree = self._db.execute(
                """SELECT position, last_turn FROM chosen JOIN episodes e ON e.id = episode
                WHERE chosen.tree = (SELECT id FROM trees WHERE key = ?) ORDER BY position""",
                [key],
            ).fetchall()
            position = next((number for number, turn in in_tree if turn == last_turn), None)
            first = in_tree[0]["position"] if in_tree else 1
            before, after = (position - 1, position + 1) if position else (first - 1, first)
            problem = self._db.execute("SELECT problem FROM trees WHERE key = ?", [key]).fetchone()
            return {
                "position": position,
                "episodes": self._totals["episodes"],
                "previous": masked(self._row_at(before, selection)),
                "next": masked(self._row_at(after, selection)),
                "problem": problem and problem[0],
                "searched": searched,
            }

    @contextlib.contextmanager
    def _transaction(self) -> Iterator[None]:
        """See one state of the index. A failure undoes the work, so what tells of it goes too."""
        with self._lock, database.removed_if_damaged(self._path), self._db:
            self._db.execute("BEGIN")
            try:
                yield
            except BaseException:
                self._made_for = None
                self._searches.forget()
                raise

    def _choose(self, selection: Selection) -> float:
        """Fill `chosen`, and return the share of the text that has been searched so far."""
        db = self._db
        self._search, searched = None, 1.0
        if selection.text:
            self._search, searched = self._searches.advance(selection.text)
        wanted = (
            selection,
            self._search,
            searched,
            db.execute("PRAGMA data_version").fetchone()[0],
        )
        if wanted == self._made_for:
            return searched
        source, parameters = self._source(selection)
        db.execute("DELETE FROM counts")
        db.execute(f"INSERT INTO counts SELECT e.profile, count(*) {source} GROUP BY 1", parameters)
        labelled, labels = selection.of_labels("e.profile")
        db.execute("DELETE FROM chosen")
        db.execute(
            f"""INSERT INTO chosen (episode, tree)
            SELECT e.id, t.id {source} AND {labelled} ORDER BY {selection.order()}""",
            [*parameters, *labels],
        )
        totals = db.execute("SELECT count(*), count(DISTINCT tree) FROM chosen").fetchone()
        counts = {kind: self._counts(kind, selection) for kind in KINDS}
        self._totals = {"episodes": totals[0], "tasks": totals[1], "counts": counts}
        self._made_for = wanted
        return searched

    def _source(self, selection: Selection) -> tuple[str, list[Any]]:
        """The SQL from FROM to WHERE for the episodes that pass all filters but the labels'."""
        condition, parameters = selection.of_trees()
        if self._search is None:
            return f"FROM trees t JOIN episodes e ON e.tree = t.id WHERE {condition}", parameters
        source = f"""FROM found CROSS JOIN episodes e ON e.id = found.episode
            CROSS JOIN trees t ON t.id = e.tree WHERE found.search = ? AND {condition}"""
        return source, [self._search, *parameters]

    def _counts(self, kind: str, selection: Selection) -> list[list[Any]]:
        """Each value of a kind of label, and how many episodes choosing it alone would give."""
        condition, parameters = selection.of_labels("profile", apart_from=kind)
        written = self._db.execute(
            f"""SELECT json_group_array(json_array(value, episodes)) FROM (
                SELECT value, sum(episodes) AS episodes FROM labels JOIN counts USING (profile)
                WHERE kind = ? AND {condition} GROUP BY value ORDER BY 2 DESC, 1 LIMIT ?)""",
            [kind, *parameters, MOST_VALUES],
        ).fetchone()[0]
        return list(json.loads(written))

    def _row_at(self, position: int, selection: Selection) -> Row | None:
        found = self._db.execute("SELECT episode FROM chosen WHERE position = ?", [position])
        return next((self._row(episode, selection) for (episode,) in found.fetchall()), None)

    def _row(self, episode_id: int, selection: Selection) -> Row:
        db = self._db
        episode = db.execute("SELECT * FROM episodes WHERE id = ?", [episode_id]).fetchone()
        tree = db.execute("SELECT * FROM trees WHERE id = ?", [episode["tree"]]).fetchone()
        return {
            "tree": {name: tree[name] for name in TREE_FIELDS},
            "episode": {name: episode[name] for name in EPISODE_FIELDS},
            "match": self._match(episode_id, selection.text) if selection.text else None,
        }

    def _match(self, episode_id: int, wanted: str) -> Row | None:
        query = (
            "SELECT packed FROM found JOIN texts USING (passage) WHERE search = ? AND episode = ?"
        )
        (packed,) = self._db.execute(query, [self._search, episode_id]).fetchone()
        return text.first_match(text.unpack(packed), wanted)


def whole_table(db: sqlite3.Connection) -> dict[str, Any]:
    """All rows, for a report. Each is a list, in the order of the fields that come with them."""
    tree_fields = ["id", "place", "task_order", *TREE_FIELDS]
    episode_fields = ["id", "tree", "profile", *EPISODE_FIELDS]

    def listed(table: str, fields: list[str]) -> dict[str, Any]:
        rows = db.execute(f"SELECT {', '.join(fields)} FROM {table} ORDER BY id")
        return {"fields": fields, "rows": [list(row) for row in rows]}

    profiles = db.execute("SELECT id, labels FROM profiles")
    return {
        "trees": listed("trees", tree_fields),
        "episodes": listed("episodes", episode_fields),
        "profiles": {profile: json.loads(labels) for profile, labels in profiles},
    }


def tree_text(db: sqlite3.Connection, key: str) -> list[dict[str, Any]]:
    """A tree's passages for a report, each with the ids of its first and last episodes."""
    passages = db.execute(
        """SELECT first_episode, last_episode, packed FROM passages p JOIN texts ON passage = p.id
        WHERE tree = (SELECT id FROM trees WHERE key = ?) ORDER BY p.id""",
        [key],
    )
    return [
        {"first": first, "last": last, "lines": text.unpack(packed)}
        for first, last, packed in passages
    ]
