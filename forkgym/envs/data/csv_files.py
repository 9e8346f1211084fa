"""Rows from CSV and TSV, as spreadsheets save them. Every cell stays text.

The separator is the one under which the header has the most known names. `csv.Sniffer` and
CleverCSV judge by the cells, which here are prose, code and formulas full of punctuation, and
often choose wrongly.
"""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from forkgym.core.errors import UsageError
from forkgym.core.task import Task
from forkgym.envs.data.tables import Record, count_known, find_header, rows_below_header
from forkgym.envs.data.text import MAX_BYTES

_LOOKAHEAD = 200
"""How many of the first lines are read to guess the separator and the header."""

_SEPARATOR_HINT = re.compile(r'"?sep=(?P<separator>.)"?\s*', re.IGNORECASE)
"""A first line that names the separator, such as `sep=;`."""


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
    readings = {each: _header(head, each, names) for each in separators}
    separator = max(readings, key=lambda each: readings[each].rating)
    start = readings[separator].line
    # Programs that write tabs seldom quote, so a quote there may be part of the text.
    quoted = separator != "\t" or _quotes_parse(head)
    records = _records(itertools.chain(head, lines), separator, path, quoted)
    yield from rows_below_header(records, start, f"{path}, line", separator)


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


def _header(head: list[str], separator: str, names: Collection[str]) -> _Header:
    """Find the header among a table's first lines, below any title."""
    records = _sample(head, separator)
    if not records:
        return _Header(line=1)
    line, cells = records[find_header(records, names)]
    if separator not in head[line - 1]:  # then it does not matter how often it is in the cells
        return _Header(line, count_known(cells, names))
    widths = Counter(len(filled) for _, filled in records)
    usual_width, rows_of_that_width = widths.most_common(1)[0]
    return _Header(
        line,
        known_names=count_known(cells, names),
        has_separator=True,
        rows_of_one_width=rows_of_that_width if usual_width > 1 else 0,
    )
