"""Find a table's header and name its cells, whether it is from a text file or a workbook."""

import itertools
import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence

from forkgym.core.errors import UsageError
from forkgym.core.task import Task, plain_name
from forkgym.envs.data.fields import Row

log = logging.getLogger(__name__)

# Names that tell a header from a title above it.
_USUAL = """id task_id split question answer answers query problem prompt solution test tests
entry_point input output title text contents context label""".split()

_TOTAL = re.compile(r"(?i)((grand )?totals?|sum|average):?")
_AMOUNT = re.compile(r"\W*\d[\d\W]*")
_HEADER_WITHIN = 20
"""How many of the first rows are searched for known names."""

Record = tuple[int, list[str]]
"""The number of a row, or of the line on which it starts, and its cells."""


def count_known(cells: Iterable[str], names: Collection[str]) -> int:
    """How many cells hold one of `names`, or a column name that is usual in task files."""
    known = {plain_name(name) for name in (*_USUAL, *names)}
    return sum(plain_name(cell) in known for cell in cells)


def find_header(records: Sequence[Record], names: Collection[str]) -> int:
    """The index of the header among a table's rows, none of which is empty, below any title.

    `names` are columns that the table is known to have.
    """
    hits = [count_known(cells, names) for _, cells in records[:_HEADER_WITHIN]]
    widths = [sum(bool(cell.strip()) for cell in cells) for _, cells in records]
    usual_width, _ = Counter(widths).most_common(1)[0]
    if hits[0] and widths[0] > 1:
        return 0
    if max(hits) > 1:
        best = hits.index(max(hits))
        # Below two full rows it is a task whose cells happen to be such names.
        if sum(width >= widths[best] for width in widths[:best]) < 2:
            return best
    if hits[0]:
        return 0
    if usual_width == 1:  # a single column, whose name may stand below a title
        return 1 if any(hits[1:2]) else 0
    return next(index for index, width in enumerate(widths) if width > 1)


def rows_below_header(
    records: Iterable[Record], header_at: int, where: str, separator: str | None
) -> Iterator[Task]:
    """Yield a task for each record after the one numbered `header_at`.

    A record's number after `where` is its place in messages. `separator` is None for a workbook.
    """
    header: list[str] = []
    place, cells = where, list[str]()
    for number, cells in records:
        place = f"{where} {number}"
        if number < header_at:
            log.warning("%s is skipped as a title above the header.", place)
        elif not header:
            header = _names(cells, place)
        elif [cell.strip() for cell in cells] != header:  # files that were joined repeat it
            row = Row.at(place, _named_cells(header, cells, place, separator))
            row.separator = separator or ","  # a workbook's text is read as that of a CSV file
            yield row
    if _is_a_total(cells):
        raise UsageError(
            f"{place}: the last row looks like a total. Delete it or, if it is a task, move it up."
        )


def _is_a_total(cells: list[str]) -> bool:
    label, *rest = [cell.strip() for cell in cells if cell.strip()] or [""]
    return bool(rest and _TOTAL.fullmatch(label) and all(map(_AMOUNT.fullmatch, rest)))


def _names(cells: list[str], place: str) -> list[str]:
    header = [cell.strip() for cell in cells]
    name, count = Counter(filter(None, header)).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{place}: the column {name!r} occurs {count} times.")
    return header


def _named_cells(
    header: list[str], cells: list[str], place: str, separator: str | None
) -> dict[str, str]:
    pairs = list(itertools.zip_longest(header, cells, fillvalue=""))
    # Numbers in a first column without a name are the row index that pandas writes.
    if not header[0] and not re.fullmatch(r"\d*", cells[0].strip()):
        raise UsageError(f"{place}: {cells[0]!r:.60} is in a first column that has no name.")
    stray_cells = [cell for name, cell in pairs[1:] if cell.strip() and not name]
    if separator is None:  # a workbook stores no empty cells, so a short row lacks nothing
        if stray_cells:
            raise UsageError(f"{place}: {stray_cells[0]!r:.60} is in a column that has no name.")
    elif stray_cells or any(header[len(cells) :]):
        raise UsageError(
            f"{place}: the row has {len(cells)} cells, but the header names "
            f"{[name for name in header if name]}. Quote any cell that holds a {separator!r}."
        )
    return {name: cell for name, cell in pairs if name}
