"""Rows from an Excel workbook. Every cell becomes text, as in a CSV file."""

import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import IO, Any

from forkgym.core.errors import UsageError, describe
from forkgym.core.task import Task
from forkgym.envs.data.tables import Record, find_header, rows_below_header
from forkgym.envs.data.text import too_large
from forkgym.envs.data.xlsx_cells import cell_text

MAX_WORKBOOK_BYTES = 2**27
"""The size limit of an unpacked workbook, which takes many times as much memory once loaded."""

_WORKBOOK = "xl/workbook.xml"

FilledCells = dict[tuple[int, int], bool]
"""The row and the column of each cell that is not empty, and whether it holds a formula."""


def workbook_rows(file: IO[bytes], path: Path, names: Collection[str]) -> Iterator[Task]:
    """Yield the rows of a workbook's only sheet with content.

    `names` are columns that the table is known to have, which help to find the header.
    """
    data = file.read(MAX_WORKBOOK_BYTES + 1)  # whole, since a zip archive is read from its end
    try:
        with warnings.catch_warnings():
            # openpyxl warns of the features that it would lose on saving.
            warnings.filterwarnings("ignore", module="openpyxl")
            sheet, records = _read_sheet(data, path)
    except UsageError:
        raise
    except Exception as error:  # openpyxl has no error type for a damaged file
        raise UsageError(
            f"{path} cannot be read as a workbook ({describe(error)}). Save it again, or as CSV."
        ) from None
    if not records:
        return
    header_row, _ = records[find_header(records, names)]
    for merged in sheet.merged_cells.ranges:
        has_value = sheet.cell(merged.min_row, merged.min_col).value is not None
        if has_value and merged.max_row >= header_row:
            raise UsageError(
                f"{path}: the cells {merged.coord} are merged, so only the first has the value. "
                "Unmerge them, and fill in each."
            )
    yield from rows_below_header(records, header_row, f"{path}, row", separator=None)


def _read_sheet(data: bytes, path: Path) -> tuple[Any, list[Record]]:
    """The sheet that has content, and its rows that are not empty."""
    import openpyxl

    was_calculated = _was_calculated(_archive(data, path))
    # openpyxl gives either the formulas or their stored values, so the workbook is read twice.
    with_formulas = openpyxl.load_workbook(io.BytesIO(data), read_only=True)
    sheets = {sheet.title: _filled_cells(sheet) for sheet in with_formulas.worksheets}
    titles = [title for title in sheets if sheets[title]]
    if not titles:
        return None, []
    if len(titles) > 1:
        raise UsageError(
            f"{path} has content in each of the sheets {titles}, hidden ones included. Save the "
            "sheet with the tasks as a file of its own."
        )
    (title,) = titles
    sheet: Any = openpyxl.load_workbook(io.BytesIO(data), data_only=True)[title]
    rows: dict[int, list[str]] = {}
    for (row, column), is_formula in sheets[title].items():
        cell = sheet.cell(row, column)
        try:
            text = _text(cell, is_formula, was_calculated)
        except ValueError as error:
            raise UsageError(f"{path}, cell {cell.coordinate}: {error}.") from None
        cells = rows.setdefault(row, [])
        cells += [""] * (column - 1 - len(cells))
        cells.append(text)
    return sheet, [(row, cells) for row, cells in rows.items() if "".join(cells).strip()]


def _archive(data: bytes, path: Path) -> zipfile.ZipFile:
    """Open a workbook's zip archive. Refuses any other archive, and one that is too large."""
    if len(data) > MAX_WORKBOOK_BYTES:
        raise too_large(f"{path}, which is a workbook or a zip archive,", MAX_WORKBOOK_BYTES)
    archive = zipfile.ZipFile(io.BytesIO(data))
    if _WORKBOOK not in archive.namelist():
        raise UsageError(
            f"{path} is a zip archive, or a spreadsheet other than .xlsx. Unpack it, or save it "
            "as .xlsx or CSV."
        )
    if sum(part.file_size for part in archive.infolist()) > MAX_WORKBOOK_BYTES:
        raise too_large(f"The workbook {path}, once unpacked,", MAX_WORKBOOK_BYTES)
    return archive


def _was_calculated(archive: zipfile.ZipFile) -> bool:
    """False if the program that wrote the workbook left its formulas to whoever opens it."""
    # Not through openpyxl, which reports this flag as set where it is absent.
    return not re.search(rb'fullCalcOnLoad="(1|true)"', archive.read(_WORKBOOK))


def _filled_cells(sheet: Any) -> FilledCells:
    sheet.reset_dimensions()  # some programs declare too small a range, which would drop cells
    return {
        (cell.row, cell.column): cell.data_type == "f"
        for row in sheet.iter_rows()
        for cell in row
        if cell.value is not None
    }


def _text(cell: Any, is_formula: bool, was_calculated: bool) -> str:
    """A cell's text. Raises `ValueError` for an error, or for a formula without its result."""
    if cell.data_type == "e":
        raise ValueError(f"it holds the error {cell.value}")
    has_no_value = cell.value is None and cell.data_type != "str"  # "str" is a result of ""
    has_placeholder = cell.value == 0 and not was_calculated  # as XlsxWriter stores
    if is_formula and (has_no_value or has_placeholder):
        raise ValueError(
            "it holds a formula that was never calculated. Recalculate and save the file in a "
            "spreadsheet program or, if text that starts with = is meant, store it as text"
        )
    return cell_text(cell.value, cell.number_format)
