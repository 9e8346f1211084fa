"""Find the runs below a folder, without getting lost in what else it holds."""

import os
import re
import time
from collections import deque
from dataclasses import dataclass, field
from pathlib import Path

MOST_FOLDERS = 50_000
_NEVER_HOLD_RUNS = {"node_modules", "site-packages", "__pycache__"}
_OF_A_RUN = {"checkpoints", "adapters", "logs", "tensorboard", "wandb"}
"""Outside a run, these are searched, since `--out checkpoints/first` is a fair choice."""
_RECORD = re.compile(rb"^\[record\]\s+format ?=", re.MULTILINE)
_CONFIG_BYTES = 2**22
_SLOW_SECONDS = 0.1
_PAUSE_OVER_WORK = 20


@dataclass
class Found:
    """What lies below a folder, by relative paths."""

    runs: list[str] = field(default_factory=list)
    suites: list[str] = field(default_factory=list)
    """Folders with a summary and a table of the evaluations below them."""
    is_whole: bool = True
    """False if the search stopped after `MOST_FOLDERS`."""


_slow_searches: dict[Path, tuple[float, Found]] = {}
"""The result of each search that took long, and the time until which it stands."""


def find_runs(folder: Path) -> list[str]:
    """The runs' paths relative to `folder`, in order. A folder that is a run itself is `"."`."""
    return search(folder).runs


def search(folder: Path) -> Found:
    """Search a folder. The page asks every two seconds, so a slow search is seldom repeated."""
    folder, started = folder.absolute(), time.monotonic()
    until, found = _slow_searches.get(folder, (started, Found()))
    if started < until:
        return found
    found = _walk(folder)
    seconds = time.monotonic() - started
    if seconds > _SLOW_SECONDS:
        _slow_searches[folder] = (started + _PAUSE_OVER_WORK * seconds, found)
    return found


def _walk(top: Path) -> Found:
    """Go breadth first. Links come last, so a run is listed once, and under its real name."""
    found = Found()
    folders, links = deque([top]), deque[Path]()
    # A link to a folder above would bring in everything beside this one.
    seen = {_identity(parent) for parent in top.resolve().parents}
    while folders or links:
        if len(seen) > MOST_FOLDERS:
            found.is_whole = False
            break
        folder = (folders or links).popleft()
        if (identity := _identity(folder)) in seen:
            continue
        seen.add(identity)
        entries = _entries(folder)
        is_run = _is_run(folder, set(entries))
        if is_run:
            found.runs.append(folder.relative_to(top).as_posix())
        elif {"summary.json", "table.md"} <= entries.keys():
            found.suites.append(folder.relative_to(top).as_posix())
        elif "pyvenv.cfg" in entries and folder != top:
            continue
        for name, entry in entries.items():
            if _may_hold_runs(entry, is_in_run=is_run):
                (links if entry.is_symlink() else folders).append(folder / name)
    found.runs.sort()
    return found


def _identity(folder: Path) -> tuple[int, int] | None:
    try:
        status = folder.stat()
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _entries(folder: Path) -> dict[str, os.DirEntry[str]]:
    """A folder's entries by name, or none if it is gone or another user's."""
    try:
        with os.scandir(folder) as entries:
            return {entry.name: entry for entry in sorted(entries, key=lambda entry: entry.name)}
    except OSError:
        return {}


def _may_hold_runs(entry: os.DirEntry[str], *, is_in_run: bool) -> bool:
    if entry.name.startswith(".") or entry.name in _NEVER_HOLD_RUNS:
        return False
    if is_in_run and entry.name in _OF_A_RUN:
        return False
    try:
        return entry.is_dir()
    except OSError:  # a link that leads to itself
        return False


def _is_run(folder: Path, names: set[str]) -> bool:
    """Whether forkgym wrote this folder. A run whose config is damaged or gone counts too."""
    if "trees.jsonl" in names and names & {"config.toml", "scores.jsonl", "metrics.jsonl"}:
        return True
    config = folder / "config.toml"
    if "config.toml" not in names or not os.path.isfile(config):
        return False
    try:
        with config.open("rb") as file:
            return bool(_RECORD.search(file.read(_CONFIG_BYTES)))
    except OSError:
        return False
