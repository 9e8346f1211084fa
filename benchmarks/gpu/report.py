"""The file of results, which is whole and up to date at every moment.

It maps each check's name to its `status`, its `seconds` and its `rows`. A row is one case: its
settings, its figures, its `status` and, if it failed, its `error`. A check or a row that was
skipped has the `reason`.
"""

import json
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

PASSED, FAILED, UNFINISHED, NOT_RUN = "passed", "failed", "unfinished", "not run"
SKIPPED = "skipped"

Row = dict[str, Any]


class CheckError(Exception):
    """A case ran, and its result is wrong."""


class SkipError(Exception):
    """This machine lacks something that a case or a check needs."""


def skip(reason: str) -> NoReturn:
    """Skip the current case or, outside any case, the rest of the check. That is no failure."""
    raise SkipError(reason)


def require(condition: bool, complaint: str) -> None:
    if not condition:
        raise CheckError(complaint)


def aim(target: str, is_met: bool) -> Row:
    """The fields of a row that has an aim. Missing an aim is not a failure."""
    return {"aim": target, "aim_is": "met" if is_met else "missed"}


class Report:
    """One check's part of the file. Only one process writes at a time."""

    def __init__(self, path: Path, check: str) -> None:
        self._path = path
        self._check = check

    @staticmethod
    def create(path: Path, checks: Sequence[str]) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        _write(path, {check: {"status": NOT_RUN, "rows": []} for check in checks})

    @contextmanager
    def case(self, **settings: Any) -> Iterator[Row]:
        """Give a row to fill in. An exception fails the row, and the check goes on.

        The row is first stored as unfinished, so that the file names a case that never returns.
        """
        with self._editing() as own:
            own["rows"].append(settings | {"status": UNFINISHED})
        row, began = dict(settings), time.monotonic()
        try:
            yield row
            row["status"] = PASSED
        except SkipError as error:
            row |= {"status": SKIPPED, "reason": str(error)}
        except CheckError as error:
            row |= {"status": FAILED, "error": str(error)}
        except Exception:
            row |= {"status": FAILED, "error": traceback.format_exc()}
        row["seconds"] = time.monotonic() - began
        with self._editing() as own:
            own["rows"][-1] = row
        print("", *(f"{key}={_brief(value)}" for key, value in row.items()), sep="  ", flush=True)

    def fail(self, error: str) -> None:
        """Record an error that belongs to no one case."""
        with self._editing() as own:
            own.setdefault("error", error)
        print(f"  {error}", flush=True)

    def skip(self, reason: str) -> None:
        """Record why the check, or the rest of it, cannot run on this machine."""
        with self._editing() as own:
            own["reason"] = reason
        print(f"  skipped: {reason}", flush=True)

    def finish(self, error: str | None, seconds: float) -> None:
        """Settle the status, once the check's process has ended."""
        if error:
            self.fail(error)
        with self._editing() as own:
            own |= {"status": _status_of(own), "seconds": seconds}

    @property
    def status(self) -> str:
        return self._read()[self._check]["status"]

    def summary(self) -> str:
        own = self._read()[self._check]
        passed = sum(row["status"] == PASSED for row in own["rows"])
        cases = f"{passed} of {len(own['rows'])} cases passed in {own['seconds']:.0f} s"
        lines = [f"{self._check:<10}{own['status']:<8}{cases}"]
        reasons = [part["reason"] for part in (*own["rows"], own) if "reason" in part]
        lines += [f"  skipped: {reason}" for reason in dict.fromkeys(reasons)]
        lines += [f"  aim {row['aim_is']}: {row['aim']}" for row in own["rows"] if "aim" in row]
        return "\n".join(lines)

    def _read(self) -> dict[str, Any]:
        return json.loads(self._path.read_text())

    @contextmanager
    def _editing(self) -> Iterator[dict[str, Any]]:
        results = self._read()
        yield results[self._check]
        _write(self._path, results)


def _status_of(check: dict[str, Any]) -> str:
    """A check passes if some case passed and none went wrong. One with no case needs a reason."""
    statuses = {row["status"] for row in check["rows"]}
    if "error" in check or statuses - {PASSED, SKIPPED}:
        return FAILED
    if PASSED in statuses:
        return PASSED
    return SKIPPED if statuses or "reason" in check else FAILED


def _write(path: Path, results: dict[str, Any]) -> None:
    """Replace the file in one move, so that a kill never leaves half of it."""
    draft = path.with_name(path.name + ".draft")
    draft.write_text(json.dumps(results, indent=2))
    draft.replace(path)


def _brief(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
