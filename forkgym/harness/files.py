"""Writes that a crash at any moment cannot leave half done."""

import json
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any


def replace(path: Path, pieces: Iterable[str]) -> None:
    draft = path.with_name(f".{path.name}.draft")
    _write(draft, "w", pieces)
    draft.replace(path)


def replace_json(path: Path, value: Any) -> None:
    replace(path, [json.dumps(value, indent=2, allow_nan=False), "\n"])


def append(path: Path, lines: Iterable[str]) -> None:
    """A crash may leave the last line cut short. Whoever resumes drops it."""
    _write(path, "a", (line + "\n" for line in lines))


def size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def flush_folder(folder: Path) -> None:
    for path in folder.rglob("*"):
        if path.is_file():
            with path.open("rb+") as file:
                os.fsync(file.fileno())


def _write(path: Path, mode: str, pieces: Iterable[str]) -> None:
    with path.open(mode, encoding="utf-8", newline="\n") as file:
        file.writelines(pieces)
        file.flush()
        os.fsync(file.fileno())
