"""Two runs' scores, paired by the content of their tasks."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from forkgym.core.tree import CRASHES
from forkgym.harness.metrics import intervals
from forkgym.harness.runs import tree_store

Row = dict[str, Any]
"""A line of `scores.jsonl`."""
Rows = dict[tuple[str, int], Row]
"""Rows by the hash of their task's content, and by which copy of that task each one is."""
_MEASURES = {"success_rate": "successes", "mean_reward": "rewards"}


@dataclass(frozen=True)
class TaskScores:
    """One side of a comparison: an evaluation, or one validation of a training run."""

    rows: Rows
    samples: int
    """The episodes that were planned for each task."""
    is_complete: bool
    """If false, it was stopped early, and a task that it lacks counts as lost."""


def by_content(rows: Iterable[Row], *, as_played: bool = False) -> Rows:
    """Key rows by their tasks' content or, with `as_played`, by that before a rescoring."""
    copies: Counter[str] = Counter()
    keyed = {}
    for row in rows:
        problem: str = row["problem"]
        if as_played:
            problem = row.get(tree_store.ORIGINAL, problem)
        copies[problem] += 1
        keyed[problem, copies[problem]] = row
    return keyed


def difference_in_data(first: TaskScores, second: TaskScores) -> str | None:
    """A phrase for why two sides' tasks are not drawn from the same data, or None if they are."""
    ids = {(row["env"], row["id"]) for row in first.rows.values()}
    problems = {problem for problem, _ in first.rows}
    for (problem, _), row in second.rows.items():
        if (row["env"], row["id"]) in ids and problem not in problems:
            return f"the task {row['id']} has other content in each"
    if first.rows.keys().isdisjoint(second.rows):
        return "they have no task in common"
    return None


def figures(first: TaskScores, second: TaskScores) -> dict[str, Any] | None:
    """How the second side differs from the first. None if no task has a score on both sides."""
    common = [(row, second.rows[key]) for key, row in first.rows.items() if key in second.rows]
    both = [(a, b) for a, b in common if a["rewards"] and b["rewards"]]
    if not both:
        return None
    is_judged = has_verdicts([a for a, _ in both]) and has_verdicts([b for _, b in both])
    measures = _MEASURES if is_judged else {"mean_reward": "rewards"}
    if all(tree_store.OFFICIAL in row for pair in both for row in pair):
        measures = {"official_score": tree_store.OFFICIAL} | measures
    counted = _counted_pairs(first, second)
    found: Row = {}
    verdicts = {}
    for name, key in measures.items():
        found[name] = _difference(both, key)
        found[f"{name}_with_errors"] = _difference(counted, key)
        verdicts[name] = _verdict(found[f"{name}_with_errors"], found[name])
    outcome = "successes" if is_judged else "rewards"
    flips = [(a["id"], _mean(a, outcome), _mean(b, outcome)) for a, b in counted]
    return {
        "errors": {
            "baseline": sum(a["errors"] for a, _ in counted),
            "run": sum(b["errors"] for _, b in counted),
        },
        "tasks": len(counted),
        "left_out": {
            "errors": len(counted) - len(both),
            "only_in_baseline": len(first.rows) - len(common) if second.is_complete else 0,
            "only_in_run": len(second.rows) - len(common) if first.is_complete else 0,
        },
        **found,
        "verdicts": verdicts,
        "gained": [{"id": id, "baseline": a, "run": b} for id, a, b in flips if b > a],
        "lost": [{"id": id, "baseline": a, "run": b} for id, a, b in flips if b < a],
    }


def with_lost_episodes(row: Row, samples: int, lowest: float) -> Row:
    """A row in which each lost episode is a failure that earned `lowest`. `errors` counts them.

    An episode is lost if it is an error or a crash, or if its run stopped before playing it.
    """
    episodes = zip(row["rewards"], row["successes"], _reasons(row), strict=True)
    graded = [(reward, won) for reward, won, reason in episodes if reason not in CRASHES]
    planned = max(samples, len(row["rewards"]) + row["errors"])
    lost = planned - len(graded)
    official = row.get(tree_store.OFFICIAL, []) if row["rewards"] else []  # a crash's is 0
    return row | {
        tree_store.OFFICIAL: official + [0.0] * (planned - len(official)),
        "rewards": [reward for reward, _ in graded] + [lowest] * lost,
        "successes": [won for _, won in graded] + [False] * lost,
        "errors": lost,
    }


def lowest_reward(*sides: TaskScores) -> float:
    """What a lost episode earns: the lowest reward of these sides, and at most 0.

    It is that of all sides, since one whose wrong answers were all lost has seen no penalty.
    """
    rewards = (reward for side in sides for row in side.rows.values() for reward in row["rewards"])
    return float(min([0.0, *rewards]))


def _counted_pairs(first: TaskScores, second: TaskScores) -> list[tuple[Row, Row]]:
    """Pair two sides' rows, with their lost episodes counted."""
    sides, lowest = (first, second), lowest_reward(first, second)
    unplayed: Row = {"rewards": [], "successes": [], "reasons": [], "errors": 0}
    pairs = []
    for key, known in (first.rows | second.rows).items():
        # A complete run lacks only the tasks that it was not given.
        if any(side.is_complete and key not in side.rows for side in sides):
            continue
        a, b = (
            with_lost_episodes(side.rows.get(key, known | unplayed), side.samples, lowest)
            for side in sides
        )
        pairs.append((a, b))
    return pairs


def _verdict(with_errors: Row, scored: Row) -> str:
    """`higher` or `lower` if the intervals with and without the lost episodes both say so.

    With the first alone, one run's outage would pass for the other's gain.
    """
    if with_errors["low"] is None or scored["low"] is None:
        return "not clear"
    if with_errors["low"] > 0 and scored["low"] > 0:
        return "higher"
    if with_errors["high"] < 0 and scored["high"] < 0:
        return "lower"
    return "not clear"


def has_verdicts(rows: Iterable[Row]) -> bool:
    """Whether the environment, or each member of a mix, has said whether an episode succeeded.

    A crash does not count, since it is stored as a failure in any environment.
    """
    judged: dict[str | None, bool] = {}
    for row in rows:
        endings = zip(row["successes"], _reasons(row), strict=True)
        has_one = any(success is not None and reason not in CRASHES for success, reason in endings)
        judged[row["env"]] = judged.get(row["env"], False) or has_one
    return bool(judged) and all(judged.values())


def _reasons(row: Row) -> list[str | None]:
    """Why each scored episode ended. The first release did not store that."""
    return row.get("reasons") or [None] * len(row["rewards"])


def _mean(row: Row, key: str) -> float:
    return fmean(value or 0 for value in row[key])


def _difference(both: list[tuple[Row, Row]], key: str) -> dict[str, Any]:
    first, second = ([_mean(pair[side], key) for pair in both] for side in (0, 1))
    values = [[value or 0 for value in row[key]] for pair in both for row in pair]
    is_binary = all(value in (0, 1) for each in values for value in each)
    flip = intervals.flip_size(values) if is_binary else None
    mean, interval = intervals.paired([b - a for a, b in zip(first, second, strict=True)], flip)
    low, high = interval or (None, None)
    return {
        "baseline": fmean(first),
        "run": fmean(second),
        "difference": mean,
        "low": low,
        "high": high,
    }
