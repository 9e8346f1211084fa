"""A training run's metrics as columns, which follow their files as those grow.

A column is named as in `forkgym compare --metric`, such as `validation/success_rate`.
"""

import array
import functools
import json
import math
import re
import secrets
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import IO, Any

from forkgym.core.redaction import masked
from forkgym.harness.compare import curves as compared
from forkgym.harness.config.values import flatten
from forkgym.harness.runs.folder import is_whole_row
from forkgym.harness.viewer.runs.figures import Figures, count_errors_in, counts_of, has_verdicts
from forkgym.harness.viewer.runs.results import results_of
from forkgym.harness.viewer.runs.scores import edited_after_step
from forkgym.harness.viewer.workbench import Workbench

_RUNS_KEPT = 256
_MISSING = math.nan
_NOT_FINITE = math.inf
_LEFT_OUT = ("with_errors", "errors_by", "crashes_by")
"""The first has replaced the scores, and the others are keyed by messages, of any number."""
_SPARE = re.compile(r".*_with_errors(\.\w+)?|(.*\.)?estimates\..*\.(value|tasks)")
_NO_METRIC = re.compile(r"step|lowest_reward|spent\..*|(.*\.)?(lost_share|estimates\..*)")
_OF_SUCCESS = re.compile(r"(by_env\..*\.)?(?<!details\.)(?<!rewards\.)(success_rate|pass[@^]\d+)")


class Table:
    """The numbers of one JSON Lines file, by their dotted names. Hold `lock` to use it."""

    def __init__(self, path: Path) -> None:
        self.lock = threading.Lock()
        self._path = path
        self._clear()

    def _clear(self) -> None:
        self.version = secrets.token_hex(4)
        """It changes when rows are dropped, as by a resumed run. Added rows leave it as it is."""
        self.rows = 0
        self.damaged_lines = 0
        self.lowest_reward = 0.0
        self.totals: defaultdict[str, float] = defaultdict(int)
        self.judged: set[str] = set()
        """The prefixes of the columns whose environment has given a verdict."""
        self.columns: dict[str, array.array[float]] = {}
        self._bytes_read, self._last_line = 0, b""

    def catch_up(self) -> None:
        """Read the lines that were added, or all if the file has changed in another way."""
        try:
            with self._path.open("rb") as file:
                self._read(file)
        except FileNotFoundError:
            if self._bytes_read:
                self._clear()

    def _read(self, file: IO[bytes]) -> None:
        file.seek(self._bytes_read - len(self._last_line))
        if file.read(len(self._last_line)) != self._last_line:
            self._clear()
            file.seek(0)
        for line in file:
            if not is_whole_row(line):
                break
            self._bytes_read += len(line)
            if not line.strip():
                self._last_line += line  # alone, it would not tell this file from another
                continue
            self._last_line = line
            try:
                self._add(json.loads(line))
            except (ValueError, LookupError, TypeError, AttributeError):
                self.damaged_lines += 1

    def _add(self, row: Figures) -> None:
        groups = {f"by_env.{name}.": member for name, member in row.get("by_env", {}).items()}
        groups[""] = row
        self.judged.update(prefix for prefix, group in groups.items() if has_verdicts(group))
        count_errors_in(row)
        for group in groups.values():
            group["lost_share"] = compared.lost_share(group)
            for name in _LEFT_OUT:
                group.pop(name, None)
        if "rollout_seconds" in row:
            spent = {axis: of(row) for axis, of in compared.AXES.items()}
            for name, amount in (spent | counts_of(row)).items():
                self.totals[name] += amount
            row["spent"] = {axis: self.totals[axis] for axis in spent}
        self.lowest_reward = min(self.lowest_reward, row["lowest_reward"])
        for name, value in flatten(row):
            if isinstance(value, int | float) and not _is_spare(name):
                self._column(name).append(value if math.isfinite(value) else _NOT_FINITE)
        self.rows += 1

    def _column(self, name: str) -> "array.array[float]":
        """A column with a place for each row so far."""
        if name not in self.columns:
            self.columns[name] = array.array("d")
        column = self.columns[name]
        if len(column) < self.rows:
            column.extend([_MISSING] * (self.rows - len(column)))
        return column

    def values(self, name: str, since: int) -> list[float | str | None]:
        """A column from the row `since` on. JSON has no NaN, so that is the text `not finite`."""
        if name not in self.columns:
            return [None] * (self.rows - since)
        return [_for_json(value) for value in self._column(name)[since:]]


def curves(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """Which metrics a run has, and for each of its two files how far that has got."""
    run = results_of(workbench, query["run"]).run
    files, names, judged = {}, [], set[str]()
    for file, table in _tables_read(run.folder):
        judged |= table.judged
        names += [(file, name) for name in table.columns if not _NO_METRIC.fullmatch(name)]
        files[file] = {
            "version": table.version,
            "rows": table.rows,
            "damaged_lines": table.damaged_lines,
            "lowest_reward": table.lowest_reward,
            "totals": dict(table.totals),
            "last_step": table.values("step", table.rows - 1)[0] if table.rows else None,
        }
    metrics = sorted(f"{file}/{name}" for file, name in names if _is_meaningful(name, judged))
    return {"files": files, "metrics": masked(metrics), "edited_after": edited_after_step(run)}


def columns(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """Columns of the `file` `train` or `validation`: the JSON list `names`, or else all.

    With the file's current `version`, they begin at the row `since`, and otherwise at the first.
    """
    table = _table(results_of(workbench, query["run"]).run.folder.absolute(), query["file"])
    with table.lock:
        table.catch_up()
        since = int(query["since"]) if query.get("version") == table.version else 0
        names = json.loads(query["names"]) if "names" in query else table.columns
        values = {masked(name): table.values(name, since) for name in names}
        return {"version": table.version, "since": since, "rows": table.rows, "columns": values}


def _tables_read(folder: Path) -> Iterator[tuple[str, Table]]:
    """Yield a run's tables by name, each brought up to date and locked meanwhile."""
    for file in compared.FILES:
        table = _table(folder.absolute(), file)
        with table.lock:
            table.catch_up()
            yield file, table


@functools.lru_cache(2 * _RUNS_KEPT)
def _table(folder: Path, file: str) -> Table:
    return Table(folder / compared.FILES[file])


@functools.lru_cache(4096)
def _is_spare(name: str) -> bool:
    return bool(_SPARE.fullmatch(name))


def _is_meaningful(name: str, judged: set[str]) -> bool:
    """False for a rate of success where there is no such notion."""
    of_success = _OF_SUCCESS.fullmatch(name)
    return not of_success or (of_success[1] or "") in judged


def _for_json(value: float) -> float | str | None:
    if math.isnan(value):
        return None
    if value == _NOT_FINITE:
        return "not finite"
    return int(value) if value.is_integer() else float(f"{value:.9g}")
