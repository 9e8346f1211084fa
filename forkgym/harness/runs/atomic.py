"""Writes that a crash at any moment cannot leave half done."""

import contextlib
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any, TextIO

from forkgym.core.errors import ForkgymError, UsageError

_OWN = ("trees", "scores", "summary", "metrics", "validation", "tasks")


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Turn any library's failure to write into a `ForkgymError` that names the path."""
    try:
        yield
    except Exception as error:  # safetensors and tokenizers give the OS error only as text
        number = re.search(r"\(os error (\d+)\)", str(error))
        cause = os.strerror(int(number[1])) if number else getattr(error, "strerror", None)
        if not cause or isinstance(error, ForkgymError):
            raise
        raise ForkgymError(
            f"Cannot write {path}: {cause}. What was saved before is whole, so mend that and run "
            "the same command again."
        ) from None


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[TextIO]:
    """Yield a draft file to write, which replaces `path` only once it is whole."""
    draft = path.with_name(f".{path.name}.draft")
    with writing(path):
        try:
            with draft.open("w", encoding="utf-8", newline="\n") as file:
                yield file
                _sync(file)
            draft.replace(path)
        finally:
            with contextlib.suppress(OSError):
                draft.unlink()


@contextlib.contextmanager
def drafting(folder: Path, draft: Path) -> Iterator[Path]:
    """Yield the new folder `draft` to fill, which is renamed to `folder` only once it is whole."""
    with writing(folder):
        shutil.rmtree(draft, ignore_errors=True)
        try:
            draft.mkdir(parents=True)
            yield draft
            flush_folder(draft)
            draft.replace(folder)
        finally:
            shutil.rmtree(draft, ignore_errors=True)


def replace(path: Path, pieces: Iterable[str]) -> None:
    """Write text to a file, replacing it in one step."""
    with replacing(path) as file:
        file.writelines(pieces)


def replace_json(path: Path, value: Any) -> None:
    """Write a value as JSON to a file, replacing it in one step."""
    replace(path, [json.dumps(value, indent=2, allow_nan=False), "\n"])


def append(path: Path, lines: Iterable[bytes]) -> None:
    """Add lines to a file. A crash may leave the last one cut short; whoever resumes drops it."""
    # A step's trees can take a gigabyte, so each line is written while the next one is encoded.
    with writing(path), path.open("ab") as file, ThreadPoolExecutor(1) as writer:
        written = None
        for line in lines:
            if written:
                written.result()
            written = writer.submit(file.writelines, [line, b"\n"])
        if written:
            written.result()
        _sync(file)


def destination(given: str | os.PathLike[str]) -> Path:
    """Check the path of an output file that the user names. It must not be a run's own record."""
    path = Path(given).expanduser()
    if path.is_dir() or not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: it must be a file, in a folder that exists.")
    is_record = path.suffix in (".json", ".jsonl") and path.stem.removeprefix("validation_") in _OWN
    if is_record and (path.parent / "config.toml").exists():
        raise UsageError(f"{path} belongs to a run. Give another name.")
    return path


def own_destination(given: str | os.PathLike[str], mark: bytes) -> Path:
    """Like `destination`, but refuse an existing file that does not match the pattern `mark`.

    So a command replaces its own earlier output, and nothing of the user's.
    """
    path = destination(given)
    if size(path) and not re.search(mark, path.read_bytes()):
        raise UsageError(f"{path} exists, and this command did not write it. Give another name.")
    return path


def size(path: Path) -> int:
    """A file's size in bytes, or 0 if it does not exist."""
    return path.stat().st_size if path.exists() else 0


def flush_folder(folder: Path) -> None:
    """Force every file below a folder onto the disk."""
    for path in folder.rglob("*"):
        if path.is_file():
            flush(path)


def flush(path: Path) -> None:
    """Force a file onto the disk, if it exists."""
    with contextlib.suppress(FileNotFoundError), path.open("rb+") as file:
        os.fsync(file.fileno())


def _sync(file: IO[Any]) -> None:
    file.flush()
    os.fsync(file.fileno())
