"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text.

The separator is the one under which the header has the most known names. `csv.Sniffer` and
CleverCSV judge by the cells, which here are prose, code and formulas full of punctuation, and
often choose wrongly.
"""

import csv
import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from forkgym.core.errors import UsageError
from forkgym.core.task import Task, plain_name
from forkgym.envs.data.fields import Row
from forkgym.envs.data.text import MAX_BYTES

log = logging.getLogger(__name__)

# Names that tell a header from a title above it.
_USUAL = """id task_id split question answer answers query problem prompt solution test tests
entry_point input output title text contents context label""".split()
_LOOKAHEAD = 200
"""How many of the first lines are read to guess the separator and the header."""

_SEPARATOR_HINT = re.compile(r'"?sep=(?P<separator>.)"?\s*', re.IGNORECASE)
"""A first line that names the separator, such as `sep=;`."""

_HEADER_WITHIN = 20
"""How many of the first rows are searched for known names."""

Record = tuple[int, list[str]]
"""The line on which a row starts, and its cells."""


class _Header(NamedTuple):
    """A table's header, as one separator reads it."""

    line: int
    known_names: int = 0
    has_separator: bool = False
    rows_of_one_width: int = 0

    @property
    def rating(self) -> tuple[int, bool, int]:
        """The key by which separators are compared. The highest wins."""
        return self.known_names, self.has_separator, self.rows_of_one_width


def table_rows(lines: Iterator[str], path: Path, names: Collection[str]) -> Iterator[Task]:
    """Yield the rows of a table, guessing its separator and which line is its header.

    `names` are columns that the table is known to have, which help to find the header.
    """
    csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))
    head = list(itertools.islice(lines, _LOOKAHEAD))
    is_tsv = any(suffix.lower() in (".tsv", ".tab") for suffix in path.suffixes)
    separators = "\t,;|" if is_tsv else ",;\t|"  # the first wins a tie
    hint = _SEPARATOR_HINT.fullmatch(head[0]) if head else None
    if hint:
        separators = hint["separator"]
        head[0] = "\n"  # an empty line in its place keeps the line numbers
    known = {plain_name(name) for name in (*_USUAL, *names)}
    readings = {each: _header(head, each, known) for each in separators}
    separator = max(readings, key=lambda each: readings[each].rating)
    start = readings[separator].line
    # Programs that write tabs seldom quote, so a quote there may be part of the text.
    quoted = separator != "\t" or _quotes_parse(head)
    header: list[str] = []
    for line, cells in _records(itertools.chain(head, lines), separator, path, quoted):
        place = f"{path}, line {line}"
        if line < start:
            log.warning("%s is skipped as a title above the header.", place)
        elif not header:
            header = _names(cells, place)
        elif [cell.strip() for cell in cells] != header:  # files that were joined repeat it
            row = Row.at(place, _row(header, cells, separator, place))
            row.separator = separator
            yield row


def _records(lines: Iterable[str], separator: str, path: Path, quoted: bool) -> Iterator[Record]:
    """The rows that are not empty, with the line on which each starts."""
    reader = csv.reader(
        lines,
        delimiter=separator,
        strict=True,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=separator != "\t",
    )
    line = 1
    try:
        for cells in reader:
            if any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise UsageError(
            f"{path}, line {line}: a quote is not closed, or text follows its end ({error}). "
            'Inside a quoted cell, write a quote as "".'
        ) from None


def _sample(head: list[str], separator: str) -> list[Record]:
    """Read the first lines with one separator, leaving out empty cells and rows."""
    reader = csv.reader(head, delimiter=separator, skipinitialspace=separator != "\t")
    records, line = [], 1
    for cells in reader:
        if filled := [cell for cell in cells if cell.strip()]:
            records.append((line, filled))
        line = reader.line_num + 1
    return records


def _quotes_parse(head: list[str]) -> bool:
    """Whether the first lines are valid TSV when quotes are read as quoting."""
    try:
        list(csv.reader(head, delimiter="\t", strict=True))
    except csv.Error as error:
        # A quote that is open at the end of the lookahead may be closed further on.
        return len(head) == _LOOKAHEAD and "end of data" in str(error)
    return True


def _header(head: list[str], separator: str, known: set[str]) -> _Header:
    """Find the header among a table's first lines, below any title."""
    records = _sample(head, separator)
    if not records:
        return _Header(line=1)
    hits = [sum(plain_name(cell) in known for cell in cells) for _, cells in records]
    widths = [len(cells) for _, cells in records]
    usual_width, rows_of_that_width = Counter(widths).most_common(1)[0]
    most_hits = max(hits[:_HEADER_WITHIN])
    if hits[0] and widths[0] > 1:
        index = 0
    elif most_hits > 1:
        index = hits.index(most_hits)
    elif hits[0]:
        index = 0
    elif usual_width == 1:  # a single column, whose name may stand below a title
        index = 1 if any(hits[1:2]) else 0
    else:
        index = next(number for number, width in enumerate(widths) if width > 1)
    line, _ = records[index]
    if separator not in head[line - 1]:  # then it does not matter how often it is in the cells
        return _Header(line, hits[index])
    return _Header(
        line,
        known_names=hits[index],
        has_separator=True,
        rows_of_one_width=rows_of_that_width if usual_width > 1 else 0,
    )


def _names(cells: list[str], place: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    name, count = Counter(filter(None, header)).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{place}: the column {name!r} occurs {count} times.")
    return header


def _row(header: list[str], cells: list[str], separator: str, place: str) -> dict[str, str]:
    pairs = list(itertools.zip_longest(header, cells))
    # A first column without a name is the row index that pandas writes.
    unnamed_cells = [cell for name, cell in pairs[1:] if cell and not name]
    has_stray_cell = any(cell.strip() for cell in unnamed_cells)
    lacks_a_cell = any(cell is None for name, cell in pairs if name)
    if has_stray_cell or lacks_a_cell:
        raise UsageError(
            f"{place}: the row has {len(cells)} cells, but the header names "
            f"{[name for name in header if name]}. Quote any cell that holds a {separator!r}."
        )
    return {name: cell for name, cell in pairs if name}
