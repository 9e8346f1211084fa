"""Training runs compared by their curves. Runs that differ only in their seed are one group."""

import csv
import itertools
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.redaction import without_secrets
from forkgym.core.task import Task
from forkgym.harness.compare.evaluations import check_same_problem
from forkgym.harness.config.values import flatten
from forkgym.harness.console import Console
from forkgym.harness.runs import atomic
from forkgym.harness.runs.earlier import EDITED_AFTER_STEP
from forkgym.harness.runs.folder import FORMAT, VALIDATION_TASKS, StoredRun
from forkgym.harness.runs.resume import MAY_CHANGE_ON_RESUME

Row = dict[str, Any]
FILES = {"train": "metrics.jsonl", "validation": "validation.jsonl"}
AXES: dict[str, Callable[[Row], float]] = {
    "steps": lambda row: 1,
    "tokens": lambda row: row["sampled_tokens"],
    "seconds": lambda row: row["rollout_seconds"] + row["update_seconds"],
}
_TITLES = {"steps": "steps", "tokens": "sampled tokens", "seconds": "seconds of training"}
_COLUMNS = ("x", "mean", "low", "high")
_FORMULA = re.compile(r"\s*[=+\-@]")


def compare(
    runs: Sequence[StoredRun], metric: str | None, x: str, out: Sequence[Path], console: Console
) -> dict[str, Any]:
    """Print the runs' curves of `metric` over `x`, write them to `out`, and return them."""
    if x not in AXES:
        raise UsageError(f"Unknown axis {x!r}. {suggest(x, AXES)}")
    if refused := [path for path in out if path.suffix not in _WRITERS]:
        path = refused[0]
        raise UsageError(f"Cannot write {path.name}. Choose from: {', '.join(_WRITERS)}.")
    notes: list[str] = []
    for run in runs[1:]:
        notes += check_same_problem(runs[0], run)
        _check_same_data(runs[0], run)
    rows = [{name: run.lines(file) for name, file in FILES.items()} for run in runs]
    for name in FILES:
        count_errors([row for files in rows for row in files[name]])
    series = [_series(run, files, x) for run, files in zip(runs, rows, strict=True)]
    known = set.intersection(*map(set, series))
    usual = (
        f"{file}/{name}" for file in reversed(FILES) for name in ("success_rate", "mean_reward")
    )
    metric = metric or next((name for name in usual if name in known), "train/loss")
    if metric not in known:
        raise UsageError(f"Not all of the runs have {metric!r}. {suggest(metric, known)}")
    file = metric.partition("/")[0]
    if file == "validation":
        _check_same_validation(runs)
    if lost := sum(lost_episodes(row) for files in rows for row in files[file]):
        notes.append(f"{lost} episodes were errors or crashes, which count as failures")
    groups = [
        {"name": name, "runs": [str(runs[n].folder) for n in members]}
        | {"points": _points([series[n][metric] for n in members])}
        for name, members in _groups(runs).items()
    ]
    found = {"format": FORMAT, "metric": metric, "x": x, "groups": groups}
    _show(found, console)
    if notes:
        console.say(f"Note that {'; '.join(dict.fromkeys(notes))}.")
    for path in out:
        _WRITERS[path.suffix](path, found)
    return found


def have_same_data(a: StoredRun, b: StoredRun) -> bool:
    """Whether two training runs were given the same tasks, whichever of them each held out."""
    return bool(a.config["record"].get("tasks_hash") == b.config["record"].get("tasks_hash"))


def have_same_validation(a: StoredRun, b: StoredRun) -> bool:
    """False if two runs were validated on different `eval_data`, which `tasks_hash` leaves out."""
    if not any(key.endswith("eval_data") for run in (a, b) for key, _ in flatten(run.config)):
        return True
    return _validation_tasks(a) == _validation_tasks(b)


def _validation_tasks(run: StoredRun) -> set[str]:
    return {Task(row).fingerprint for row in run.lines(VALIDATION_TASKS)}


def _check_same_data(a: StoredRun, b: StoredRun) -> None:
    if not have_same_data(a, b):
        raise UsageError(f"{a.folder} and {b.folder} are on different data: their tasks differ.")


def _check_same_validation(runs: Sequence[StoredRun]) -> None:
    for a, b in itertools.combinations(runs, 2):
        if not have_same_validation(a, b):
            raise UsageError(f"{a.folder} and {b.folder} validated on different tasks.")


def lost_episodes(figures: Row) -> int:
    """The number of episodes that were errors or crashes."""
    return int(figures["errors"] + figures.get("crashes", 0))


def lost_share(figures: Row) -> float:
    """The share of the episodes behind a score that were errors or crashes."""
    return min(1.0, lost_episodes(figures) / max(1, int(figures["episodes"] - figures["forks"])))


def count_errors(rows: list[Row]) -> float:
    """Replace the rows' scores by those that count errors and crashes against the model.

    Such an episode earns the lowest reward of all the rows, since a row whose wrong answers were
    all lost has seen no penalty. The first release stored only means, and the lowest of them is
    taken in its place. Returns that lowest reward.
    """
    rows = [*rows, *(member for row in rows for member in row.get("by_env", {}).values())]
    seen = [row.get("lowest_reward", row["mean_reward"]) for row in rows]
    lowest = min([0.0, *filter(None, seen)])
    for row in rows:
        if share := lost_share(row):
            if row.get("mean_reward_with_errors") is None:
                reward = (1 - share) * (row["mean_reward"] or 0.0) + share * lowest
            else:
                reward = row["mean_reward_with_errors"] + share * (lowest - row["lowest_reward"])
            row.update(row.get("with_errors", {}))
            row.update(mean_reward=reward, success_rate=row["success_rate_with_errors"])
        row["mean_reward_with_errors"] = row["mean_reward"]
    return float(lowest)


def _groups(runs: Sequence[StoredRun]) -> dict[str, list[int]]:
    """Group the runs' indices by their settings. A group's name is the settings that differ."""
    settings = [_defining_settings(run) for run in runs]
    keys = sorted({key for each in settings for key in each})
    telling = [key for key in keys if len({repr(each.get(key)) for each in settings}) > 1]

    def grouped(keys: list[str]) -> dict[str, list[int]]:
        groups: dict[str, list[int]] = {}
        for number, each in enumerate(settings):
            name = ", ".join(f"{key}={each[key]}" for key in keys if key in each)
            groups.setdefault(name or str(each["algo"]), []).append(number)
        return groups

    for key in reversed(telling[:]):  # a recipe's name implies many settings, which need no mention
        fewer = [each for each in telling if each != key]
        if fewer and len(grouped(fewer)) == len(grouped(telling)):
            telling = fewer
    return grouped(telling)


def _defining_settings(run: StoredRun) -> dict[str, Any]:
    """The settings that decide what a run computes, apart from its seed, and its parts' code."""
    settings = {}
    for key, value in flatten(without_secrets(run.config)):
        if key == "seed" or key.startswith("record.") or MAY_CHANGE_ON_RESUME.fullmatch(key):
            continue
        settings[key] = value
    own_parts = run.config["record"].get("sources", {}).get("algorithm", {})
    return {**settings, **own_parts}


def _series(
    run: StoredRun, rows: dict[str, list[Row]], x: str
) -> dict[str, list[tuple[float, float]]]:
    """The points of each metric, without the steps that an earlier environment graded."""
    edited_after = run.config["record"].get("sources", {}).get(EDITED_AFTER_STEP, 0)
    spent = itertools.accumulate(map(AXES[x], rows["train"]))
    places = {0: 0.0} | dict(zip((row["step"] for row in rows["train"]), spent, strict=True))
    series: dict[str, list[tuple[float, float]]] = {}
    for name, lines in rows.items():
        for row in lines:
            if row["step"] not in places or (name == "train" and row["step"] <= edited_after):
                continue
            for key, value in flatten(row):
                if isinstance(value, int | float):
                    series.setdefault(f"{name}/{key}", []).append((places[row["step"]], value))
    return series


def _points(curves: list[list[tuple[float, float]]]) -> list[dict[str, float]]:
    """The mean and range of several seeds' curves.

    They cover only the stretch where every seed has values, so that a bend is never a seed dropping
    out.
    """
    xs_by_seed = [[x for x, _ in curve] for curve in curves]
    start = max(xs[0] for xs in xs_by_seed)
    end = min(xs[-1] for xs in xs_by_seed)
    grid = sorted({x for xs in xs_by_seed for x in xs if start <= x <= end})
    if not grid:
        raise UsageError("The seeds of a group have no stretch of training in common.")
    values = np.array(
        [np.interp(grid, [x for x, _ in curve], [y for _, y in curve]) for curve in curves]
    )
    columns = (grid, values.mean(0), values.min(0), values.max(0))
    return [dict(zip(_COLUMNS, map(float, p), strict=True)) for p in zip(*columns, strict=True)]


def _show(found: dict[str, Any], console: Console) -> None:
    rows = []
    for group in found["groups"]:
        first, last = group["points"][0], group["points"][-1]
        ends = (f"{last['x']:.0f}", last["mean"], f"{last['low']:.3f} to {last['high']:.3f}")
        rows.append([group["name"], len(group["runs"]), first["mean"], *ends])
    console.say(found["metric"])
    if found["metric"].startswith("train/") and len(rows) > 1:
        console.say("Growth rules sample differently, so only validation compares them fairly.")
    console.table(["group", "seeds", "at first", found["x"], "at last", "range of seeds"], rows)


def _write_csv(path: Path, found: dict[str, Any]) -> None:
    with atomic.replacing(path) as file:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(["group", "seeds", found["x"], *_COLUMNS[1:]])
        for group in found["groups"]:
            # A spreadsheet would run a name that starts like a formula.
            name = ("'" if _FORMULA.match(group["name"]) else "") + group["name"]
            writer.writerows([name, len(group["runs"]), *p.values()] for p in group["points"])


def _write_plot(path: Path, found: dict[str, Any]) -> None:
    require("plot", "Plotting", "matplotlib")
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context({"text.parse_math": False}):
        figure = Figure(figsize=(6.4, 4), layout="constrained")
        axes = figure.subplots()
        for group in found["groups"]:
            x, mean, low, high = ([p[name] for p in group["points"]] for name in _COLUMNS)
            label = f"{group['name']} (n={len(group['runs'])})"
            (line,) = axes.plot(x, mean, label=label, marker="o" if len(x) < 15 else "")
            axes.fill_between(x, low, high, color=line.get_color(), alpha=0.2, linewidth=0)
        axes.set(xlabel=_TITLES[found["x"]], ylabel=found["metric"])
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False)
        figure.savefig(path, dpi=200, metadata={"Title": "forkgym compare"})


_WRITERS = {
    ".png": _write_plot,
    ".pdf": _write_plot,
    ".csv": _write_csv,
    ".json": atomic.replace_json,
}
