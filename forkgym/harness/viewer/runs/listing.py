"""The list of runs: each one's state, progress and main scores."""

import contextlib
import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, describe
from forkgym.core.redaction import masked, masked_error, without_secrets
from forkgym.harness.runs.folder import GROWING, WARM_START, StoredRun
from forkgym.harness.viewer.index.run_index import RunIndex
from forkgym.harness.viewer.index.writer import signature
from forkgym.harness.viewer.runs import discovery
from forkgym.harness.viewer.runs.figures import Figures, counts_of, scores_of
from forkgym.harness.viewer.runs.results import Results, remembered, results_of
from forkgym.harness.viewer.runs.state import state_of, state_of_process
from forkgym.harness.viewer.workbench import Workbench


def runs(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """Every run's line, and `notices` of what the list lacks."""
    lines = [_line_or_problem(workbench, name) for name in workbench.names()]
    return {"runs": lines, "notices": [*_notices(workbench.folder)]}


def run_line(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """One run's line of the list."""
    return _line_or_problem(workbench, query["run"])


def line_and_results(workbench: Workbench, name: str) -> tuple[dict[str, Any], Results]:
    """A run's line of the list, and its results. Raises `UsageError` if it cannot be read."""
    try:
        return _line_and_results(workbench, name)
    except UsageError:
        raise
    except Exception as error:  # files can be damaged in any way, and the other runs must show
        raise UsageError(f"The run's files cannot be read ({describe(error)}).") from None


def _line_and_results(workbench: Workbench, name: str) -> tuple[dict[str, Any], Results]:
    process = state_of_process(workbench.folder / name) if workbench.has(name) else None
    results = results_of(workbench, name)
    run, state = results.run, state_of(results, process)
    figures, is_judged = results.latest or {}, results.is_judged
    is_reading = False
    if run.kind == "eval" and results.summary is None:
        index = workbench.index(name)
        is_reading = index.progress()["rows"] < 1
        figures = remembered(run.folder, "so far", index_version(index), lambda: _so_far(index))
        is_judged = figures["is_judged"]
    line = {
        "name": name,
        "state": state.name,
        "note": state.note,
        **remembered(run.folder, "description", run.config, lambda: _description(run)),
        "progress": _progress(results, figures) | {"is_reading": is_reading},
        "changed": _last_change(run.folder),
        "config_version": signature(run.folder / "config.toml"),
        "set": results.latest_set,
        "step": figures.get("step"),
        "is_judged": is_judged,
        "scores": scores_of(figures, is_judged=is_judged),
        "counts": counts_of(figures) if figures else None,
        "mean_turns": figures.get("mean_turns"),
    }
    return line, results


def index_version(index: RunIndex) -> list[tuple[Any, ...]]:
    """A value that changes whenever the rows of an index do."""
    with index.reading() as db:
        return [tuple(row) for row in db.execute("SELECT * FROM files")]


def _line_or_problem(workbench: Workbench, name: str) -> dict[str, Any]:
    try:
        return line_and_results(workbench, name)[0]
    except UsageError as error:
        return {"name": name, "state": "unreadable", "note": masked_error(str(error)), "scores": {}}


def _so_far(index: RunIndex) -> Figures:
    """An unfinished evaluation's figures. It has a success rate from its first verdict on."""
    return index.figures() | {"is_judged": index.is_judged()}


def _description(run: StoredRun) -> dict[str, Any]:
    config = without_secrets(run.config)
    members = [member.get("name") or member["env"] for member in config.get("mix", ())]
    kind = run.kind
    if "rescored" in config["record"]:
        kind = "rescore"
    elif run.folder.absolute().name == WARM_START:
        kind = "warm start"
    settings = {
        "env": config.get("benchmark") or " + ".join(members) or config["env"],
        "model": config["model"],
        "algo": config.get("algo", ""),
    }
    shown = {name: masked(str(value)) for name, value in settings.items()}
    return {"kind": kind, "has_steps": run.kind == "train", **shown}


def _progress(results: Results, figures: Figures) -> dict[str, Any]:
    """The steps or tasks that are `done` and `planned`. The first release did not record tasks."""
    config = results.run.config
    if results.run.kind == "train":
        # Validations that were set aside have no steps beside them.
        done = max(results.steps_done, figures.get("step", 0))
        return {"done": done, "planned": config.get("steps")}
    planned = config["record"].get("planned_tasks")
    if results.summary:
        planned = results.summary["planned_episodes"] // config["samples"]
    return {"done": figures["tasks"], "planned": planned}


def _last_change(folder: Path) -> float:
    times = [0.0]
    for name in ("config.toml", "summary.json", *GROWING):
        with contextlib.suppress(FileNotFoundError):
            times.append((folder / name).stat().st_mtime)
    return max(times)


def _notices(folder: Path) -> Iterator[str]:
    found = discovery.search(folder)
    if not found.is_whole:
        yield (
            f"Only the first {discovery.MOST_FOLDERS:,} folders were searched, so runs may be "
            "missing. View a folder further down."
        )
    # An evaluation that failed at its start has left nothing but this in its suite's summary.
    for suite in found.suites:
        with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
            for row in json.loads((folder / suite / "summary.json").read_bytes())["runs"]:
                if "failure" in row:
                    where = "the suite" if suite == "." else suite
                    cell = f"{row['model']} on {row['env']}"
                    yield masked_error(f"In {where}, {cell} failed: {row['failure']}")
