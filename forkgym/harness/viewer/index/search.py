"""Find the episodes that hold a text. A long search goes on over several questions."""

import itertools
import sqlite3
import time
from dataclasses import dataclass

from forkgym.core.errors import UsageError
from forkgym.harness.viewer.index.text import PADDING

_SECONDS_A_QUESTION = 0.6
_QUICK_SECONDS = 0.05
_FIRST_BATCH = 1024
_SEARCHES_KEPT = 4
_MOST_TRIGRAMS = 2000
_AFTER_ALL_TEXT = chr(0x10FFFF)


@dataclass
class _Search:
    number: int
    last_passage: int = 0
    """How far it has got."""


class Searches:
    """Keeps the matches of the last few texts in the connection's temporary table `found`."""

    def __init__(self, db: sqlite3.Connection) -> None:
        self._db = db
        self._searches: dict[str, _Search] = {}
        self._numbers = itertools.count()
        db.execute(
            """CREATE TEMP TABLE found (search, episode INTEGER, passage,
                PRIMARY KEY (search, episode)) WITHOUT ROWID"""
        )

    def advance(self, text: str) -> tuple[int, float]:
        """Search on for a casefolded text.

        Returns:
            The search's number in `found`, and the share of all passages that it has covered.
        """
        search, db = self._search_for(text), self._db
        searchable = db.execute("SELECT last_passage FROM searchable").fetchone()[0]
        if search.last_passage < searchable:
            self._run(search, self._expression(text), searchable)
        last = db.execute("SELECT max(id) FROM passages").fetchone()[0] or 0
        share = 1.0 if search.last_passage >= last else search.last_passage / last
        return search.number, share

    def forget(self) -> None:
        """Begin every search anew, under another number."""
        self._searches.clear()

    def _search_for(self, text: str) -> _Search:
        search = self._searches.pop(text, None) or _Search(next(self._numbers))
        self._searches[text] = search
        if len(self._searches) > _SEARCHES_KEPT:
            oldest = self._searches.pop(next(iter(self._searches)))
            self._db.execute("DELETE FROM found WHERE search = ?", [oldest.number])
        return search

    def _run(self, search: _Search, expression: str, end: int) -> None:
        """Take the matching passages in batches, which grow for as long as they are quick.

        A batch is a number of matches, and not a range of passages, since FTS5 looks beyond the end
        of a range for its next match.
        """
        deadline, size = time.monotonic() + _SECONDS_A_QUESTION, _FIRST_BATCH
        while search.last_passage < end and (began := time.monotonic()) < deadline:
            passages, count, last = self._db.execute(
                """SELECT json_group_array(rowid), count(*), max(rowid) FROM (
                    SELECT rowid FROM trigrams WHERE trigrams MATCH ? AND rowid > ?
                    ORDER BY rowid LIMIT ?)""",
                [expression, search.last_passage, size],
            ).fetchone()
            # An episode keeps its first matching passage, which is the nearest to its start.
            self._db.execute(
                """INSERT OR IGNORE INTO found SELECT ?, e.id, p.id FROM json_each(?) AS matching
                CROSS JOIN passages p ON p.id = matching.value
                CROSS JOIN episodes e ON e.id BETWEEN p.first_episode AND p.last_episode""",
                [search.number, passages],
            )
            search.last_passage = last if count == size else end
            if time.monotonic() - began < _QUICK_SECONDS:
                size *= 2

    def _expression(self, text: str) -> str:
        """The FTS5 query for a text. See `text.as_searched` for those shorter than a trigram."""
        texts = [text]
        if len(text) == 1:
            texts = [PADDING + text]
        elif len(text) == 2:
            texts += self._trigrams_from(text)
        quoted = ('"' + each.replace('"', '""') + '"' for each in texts)
        return " OR ".join(quoted)

    def _trigrams_from(self, start: str) -> list[str]:
        """The indexed trigrams that begin so, found by a seek for each."""
        following = "SELECT term FROM known_trigrams WHERE term >= ? LIMIT 1"
        trigrams: list[str] = []
        lowest = start
        while (row := self._db.execute(following, [lowest]).fetchone()) and row[0].startswith(
            start
        ):
            trigrams.append(row[0])
            lowest = row[0] + _AFTER_ALL_TEXT
            if len(trigrams) > _MOST_TRIGRAMS:
                raise UsageError(f"{start!r} is too common to search for. Type some more.")
        return trigrams
