"""Read the rows of a task file or a corpus, in whichever format it is."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from forkgym.core.errors import UsageError, suggest
from forkgym.core.task import Task, plain_name
from forkgym.envs.data.arrow import hub_rows, parquet_rows
from forkgym.envs.data.csv_files import table_rows
from forkgym.envs.data.fields import Row
from forkgym.envs.data.json_files import json_rows
from forkgym.envs.data.text import read_lines, start_of, unzipped
from forkgym.envs.data.xlsx_files import workbook_rows

File = str | os.PathLike[str]
Columns = Mapping[str, str]
"""For each field that an environment reads, the column that holds it."""

_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"


def is_hub(source: object) -> bool:
    """Whether a source names a Hugging Face data set, as `hf:ID` does."""
    return isinstance(source, str) and source.startswith("hf:")


def is_arrow(source: File) -> bool:
    """Whether a source is a Hugging Face data set or a Parquet file."""
    if is_hub(source):
        return True
    with unzipped(Path(source).expanduser()) as file:
        return start_of(file)[:4] == b"PAR1"


def read_rows(
    source: File,
    columns: Columns | None = None,
    limit: int | None = None,
    encoding: str | None = None,
) -> Iterator[Task]:
    """Yield the rows of a file or an `hf:` data set, each with its place as its `origin`."""
    path = Path(source).expanduser()
    columns = columns or {}
    rows = hub_rows(str(source)) if is_hub(source) else _file_rows(path, columns, limit, encoding)
    for row in rows:
        if not _is_blank(row):
            yield mapped(row, columns)


def _is_blank(row: Task) -> bool:
    """Whether a row has fields and all are empty. A row without fields, `{}`, is not blank."""
    if not row:
        return False
    return all(value is None or value == "" for value in row.values())


def mapped(row: Task, columns: Columns) -> Task:
    """The row with its columns renamed. A dotted column reaches into nested objects."""
    values = {}
    for field, column in columns.items():
        value: object = row
        names = [column] if column in row else column.split(".")
        for name in names:
            holder = Task(value if isinstance(value, dict) else {})
            if name not in holder:
                raise UsageError(
                    f"{row.origin or 'A row'}: there is no column {column!r} for {field!r}. "
                    f"{suggest(name, holder)}"
                )
            value = holder[name]
        values[field] = value
    if columns:
        replaced = {plain_name(name) for name in (*columns, *columns.values())}
        for name in list(row):
            if plain_name(name) in replaced:
                del row[name]
        row = row if isinstance(row, Row) else Row.at(row.origin, row)
        row.update(values)
        row.mapped = frozenset(columns)
    for name in ("id", "split"):
        if (typed := row.spelling(name)) is not None:
            value = row[typed]
            if typed != name or value == "":
                del row[typed]
            if value != "":  # an empty cell is no id and no split
                row[name] = value
    return row


def _file_rows(
    path: Path, columns: Columns, limit: int | None, encoding: str | None
) -> Iterator[Task]:
    suffixes = {suffix.lower() for suffix in path.suffixes[-2:]}
    with unzipped(path) as file:
        magic = start_of(file)[:4]
        if magic == _OLD_OFFICE:
            raise UsageError(
                f"{path} is an .xls workbook, or one with a password. Save it as .xlsx without a "
                "password, or as CSV."
            )
        if magic == _ZIP:
            yield from workbook_rows(file, path, columns.values())
            return
        if magic == b"PAR1":
            yield from parquet_rows(file, path, limit)
            return
        lines, head = read_lines(file, path, limit, encoding), []
        for line in lines:
            head.append(line)
            if line.strip():
                break
        one_per_line = bool(suffixes & {".jsonl", ".ndjson"})
        looks_json = "".join(head).lstrip().startswith(("{", "["))
        lines = itertools.chain(head, lines)
        named_json = one_per_line or ".json" in suffixes
        named_table = bool(suffixes & {".csv", ".tsv"})
        if named_json or (looks_json and not named_table):
            yield from json_rows(lines, path, one_per_line=one_per_line)
        else:
            yield from table_rows(lines, path, columns.values())
