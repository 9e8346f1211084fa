"""Rows from Parquet files and from Hugging Face data sets."""

import datetime
import decimal
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from forkgym.core.errors import UsageError, describe, require, suggest
from forkgym.core.task import Task


def parquet_rows(file: IO[bytes], path: Path, limit: int | None) -> Iterator[Task]:
    """Yield the rows of a Parquet file, refusing more than `limit` bytes of data."""
    require("datasets", "Reading Parquet", "pyarrow")
    import pyarrow
    import pyarrow.parquet

    def rows() -> Iterator[dict[str, Any]]:
        size = 0
        for batch in pyarrow.parquet.ParquetFile(file).iter_batches(1024):
            if limit:
                size += batch.nbytes
                if size > limit:
                    raise UsageError(f"{path} is over the limit of {limit >> 20} MiB.")
            yield from _dicts(batch)

    try:
        yield from _tasks(rows(), str(path))
    except pyarrow.ArrowException as error:
        raise UsageError(f"{path} is not a whole Parquet file: {error}") from None


def hub_rows(source: str) -> Iterator[Task]:
    """Yield the rows of the Hugging Face data set `hf:ID[:config][:split]`.

    If no split is named, all are read, and each row gets a `split` field unless it has one.
    """
    require("datasets", "Reading a Hugging Face data set", "datasets")
    name, *rest = source.removeprefix("hf:").split(":")
    if not name or len(rest) > 2:
        raise UsageError(f"{source} is not of the form hf:ID[:config][:split].")
    try:
        splits, split = _load(name, rest)
    except Exception as error:  # `datasets` has no error type of its own
        raise UsageError(f"Cannot load {source}: {describe(error)}") from None
    splits = splits if isinstance(splits, dict) else {"": splits}
    if split and split not in splits:
        raise UsageError(f"{source}: there is no split {split!r}. {suggest(split, splits)}")
    chosen = [split] if split else list(splits)
    for each in chosen:
        rows = _decoded_rows(splits[each], source)
        adds_split = bool(each) and not split
        origin = f"{source}:{each}" if adds_split else source
        for task in _tasks(rows, origin):
            if adds_split:
                task.setdefault("split", str(each))
            yield task


def _load(name: str, words: list[str]) -> tuple[Any, str]:
    """Load a data set. Also return the split that the words after its name ask for, if any."""
    import datasets

    if any(Path(name, mark).exists() for mark in ("state.json", "dataset_dict.json")):
        return datasets.load_from_disk(name), words[-1] if words else ""
    if len(words) == 2:
        config, split = words
        return datasets.load_dataset(name, config or None), split
    if not words:
        return datasets.load_dataset(name), ""
    # A single word is a config if one loads by that name. Offline, the configs cannot be listed.
    (word,) = words
    try:
        return datasets.load_dataset(name, word or None), ""
    except ValueError:
        return datasets.load_dataset(name), word


def _decoded_rows(dataset: Any, source: str) -> Iterator[dict[str, Any]]:
    """Yield a split's rows as `datasets` gives them. It stores some columns as JSON text."""
    for batch in dataset.data.to_batches(1024):
        rows = _dicts(batch)
        try:
            decoded = [dataset.features.decode_example(row) for row in rows]
        except Exception as error:  # such as an image, for which a package is missing
            raise UsageError(f"Cannot read {source}: {describe(error)}") from None
        yield from decoded


def _dicts(batch: Any) -> list[dict[str, Any]]:
    rows: list[dict[str, Any]] = batch.to_pylist()
    for field, column in zip(batch.schema, batch.columns, strict=True):
        # A float32 is read through its text, since 1234.56 would widen to 1234.56005859375.
        if field.type == "float":
            for row, text in zip(rows, column.cast("string").to_pylist(), strict=True):
                row[field.name] = float(text) if text else text
    return rows


def _tasks(rows: Iterable[dict[str, Any]], source: str) -> Iterator[Task]:
    for number, row in enumerate(rows, 1):
        task = Task.at(f"{source}, row {number}", {})
        for name, value in row.items():
            try:
                task[name] = _plain(value)
            except TypeError as error:
                raise UsageError(f"{task.origin}: the column {name!r} holds {error}.") from None
        task.pop("__index_level_0__", None)  # pandas' row index
        yield task


def _plain(value: Any) -> Any:
    """Convert a cell's value to JSON data. Raises `TypeError` if it has no such form."""
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, float) and math.isnan(value):  # how pandas writes a missing value
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, decimal.Decimal):
        return str(value)
    if isinstance(value, float) and math.isinf(value):
        raise TypeError("a number that is not finite")
    if not isinstance(value, str | int | float | None):
        raise TypeError(f"a {type(value).__name__} value, which is neither text nor a number")
    return value
