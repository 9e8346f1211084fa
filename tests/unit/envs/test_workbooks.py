"""A workbook gives the tasks of the same table as CSV, or says which cell stands in the way."""

import datetime
import gzip
import zipfile
from pathlib import Path

import openpyxl
import pytest

from forkgym import UsageError
from forkgym.envs import read_tasks

TABLE = [["id", "question", "answer"], ["007", "Is é\nright?", 42], [8, "NA", None]]
TASKS = [
    {"id": "007", "question": "Is é\nright?", "answer": "42"},
    {"id": "8", "question": "NA", "answer": ""},
]


def workbook(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def read(book, *edits):
    """Each edit is a pair of XML texts, to store a cell as another program does."""
    book.save("saved.xlsx")
    with zipfile.ZipFile("saved.xlsx") as saved, zipfile.ZipFile("t.xlsx", "w") as edited:
        parts = {name: saved.read(name).decode().replace(" />", "/>") for name in saved.namelist()}
        for old, new in edits:
            assert any(old in part for part in parts.values())
            parts = {name: part.replace(old, new) for name, part in parts.items()}
        for name, part in parts.items():
            edited.writestr(name, part)
    return read_tasks("t.xlsx")


def answer(value, number_format="General", *edits):
    book = workbook([["question", "answer"], ["?", value]])
    book.active["B2"].number_format = number_format
    return read(book, *edits)[0]["answer"]


def test_a_workbook_gives_the_tables_tasks():
    tasks = read(workbook(TABLE), ('ref="A1:C3"', 'ref="A1"'))
    assert tasks == TASKS and tasks[1].origin == "t.xlsx, row 3"
    Path("zipped").write_bytes(gzip.compress(Path("t.xlsx").read_bytes()))
    assert read_tasks("zipped") == TASKS


def test_a_title_empty_rows_and_empty_sheets_change_nothing():
    header, first, second = ([None, *row] for row in TABLE)
    book = workbook([["My tasks"], [], header, first, [], [" "], second])
    book.active.merge_cells("A1:D1")
    book.active["XFD2000"].number_format = "0.00"
    book.create_sheet("Empty", 0)
    assert read(book) == TASKS


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (100, "General", "100"),
        (123456789012345, "General", "123456789012345"),
        (0.1 + 0.7, "General", "0.8"),
        (1e-7, "General", "0.0000001"),
        (7, "000", "007"),
        (3.1, "0.00", "3.10"),
        (-3.14159, "0.00", "-3.14159"),
        (1234.5, '"$"#,##0.00_);[Red]("$"#,##0.00)', "1234.5"),
        (0.07, "0%", "7%"),
        (1, "0%", "100%"),
        (0.125, "0%", "12.5%"),
        (5, '0"%"', "5"),
        (True, "General", "TRUE"),
        (datetime.date(2024, 3, 1), "mm-dd-yy", "2024-03-01"),
        (datetime.datetime(2024, 3, 1, 9, 30), "m/d/yy h:mm", "2024-03-01 09:30:00"),
        ("a_x000D_\nb", "General", "a\nb"),
    ],
)
def test_a_cell_is_read_as_it_was_typed(value, number_format, text):
    assert answer(value, number_format) == text


@pytest.mark.parametrize(
    ("value", "number_format", "cause"),
    [
        ("#DIV/0!", "General", "the error #DIV/0!"),
        ("=1+1", "General", "never calculated"),
        (datetime.date(2024, 1, 2), "d-mmm", "a part of a date"),
        (datetime.time(3, 4), "h:mm", "a time"),
        (1234567890123450000, "0", "15 digits"),
        (1 / 3, "# ?/?", "a fraction"),
        (123456, "000\\-0000", "a code"),
    ],
)
def test_a_cell_that_cannot_be_told_is_named(value, number_format, cause):
    with pytest.raises(UsageError, match=f"t.xlsx, cell B2: .*{cause}"):
        answer(value, number_format)


def test_a_formula_gives_its_saved_value_but_no_placeholder():
    zero = ("<v/>", "<v>0</v>")
    calculated = (' fullCalcOnLoad="1"', "")
    assert answer("=1+1", "General", ("<v/>", "<v>2</v>")) == "2"
    assert answer("=1-1", "General", zero, calculated) == "0"
    assert answer('=""', "General", ('r="B2"', 'r="B2" t="str"'), calculated) == ""
    with pytest.raises(UsageError, match="never calculated"):
        answer("=1+1", "General", zero)


def test_several_sheets_merged_cells_and_stray_cells_are_refused():
    book = workbook(TABLE)
    book.create_sheet("More").append(["question"])
    with pytest.raises(UsageError, match=r"sheets \['Sheet', 'More'\]"):
        read(book)
    book = workbook(TABLE)
    book.active.merge_cells("C2:C3")
    with pytest.raises(UsageError, match="C2:C3 are merged"):
        read(book)
    with pytest.raises(UsageError, match="row 4: 'note' is in a column that has no name"):
        read(workbook([*TABLE, [9, "?", 1, "note"]]))
    with pytest.raises(UsageError, match="holds no tasks"):
        read(workbook([]))


def test_the_size_limit_holds_after_unpacking(monkeypatch):
    monkeypatch.setattr("forkgym.envs.data.xlsx_files.MAX_WORKBOOK_BYTES", 2**20)
    workbook([["question"], *([f"{n}" + "?" * 30_000] for n in range(40))]).save("t.xlsx")
    with pytest.raises(UsageError, match="once unpacked, is over the limit of 1 MiB"):
        read_tasks("t.xlsx")


def test_another_zip_archive_is_refused():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("t.csv", "question\n?")
    with pytest.raises(UsageError, match="is a zip archive"):
        read_tasks("t.zip")
