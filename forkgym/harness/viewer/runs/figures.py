"""A summary's or a step's figures as the page shows them, with errors counted against the model."""

from collections.abc import Mapping
from typing import Any

from forkgym.harness.compare.curves import count_errors, lost_episodes

Figures = dict[str, Any]
_COUNTS = ("tasks", "episodes", "forks", "errors", "crashes", "truncated")


def has_verdicts(figures: Mapping[str, Any]) -> bool:
    """Whether stored figures prove that the environment has a notion of success.

    A rate of 0 alone does not. It is also stored where no episode came to a proper end.
    """
    rate = figures.get("success_rate")
    if rate is None:
        return False
    return bool(rate > 0 or has_proper_ends(figures))


def has_proper_ends(figures: Mapping[str, Any]) -> bool:
    """Whether any episode was neither an error, a crash nor truncated."""
    cut_short = sum(figures.get(name, 0) for name in ("errors", "crashes", "truncated"))
    return bool(figures["episodes"] > cut_short)


def count_errors_in(figures: Figures) -> None:
    """Change figures and their breakdowns, so that errors and crashes count as failures."""
    tagged = [group for groups in figures.get("by_tag", {}).values() for group in groups.values()]
    groups = [figures, *figures.get("by_env", {}).values(), *tagged]
    lowest = count_errors([figures, *tagged])
    for group in groups:
        group["lowest_reward"] = lowest
        if lost_episodes(group) and "with_errors" not in group:
            # The first release stored only this interval with the errors counted.
            with_errors = group.get("estimates", {}).get("success_rate_with_errors")
            group["estimates"] = {"success_rate": with_errors} if with_errors else {}


def scores_of(figures: Mapping[str, Any], *, is_judged: bool) -> dict[str, Figures]:
    """The main scores by name, each with its `value`, and its interval's `low` and `high`."""
    estimates = figures.get("estimates", {})
    names = ["mean_reward"]
    if is_judged:
        sizes = [int(name.removeprefix("pass@")) for name in estimates if name.startswith("pass@")]
        largest = max(sizes, default=1)
        names = ["success_rate", "mean_reward"]
        if largest > 1:
            names += [f"pass@{largest}", f"pass^{largest}"]
    return {
        name: {"value": figures[name]} | _interval(estimates.get(name, {}))
        for name in names
        if figures.get(name) is not None
    }


def counts_of(figures: Mapping[str, Any]) -> dict[str, int]:
    """The counts that lead to rows. The first release did not count crashes."""
    return {name: figures.get(name, 0) for name in _COUNTS}


def _interval(estimate: Mapping[str, Any]) -> Figures:
    return {"low": estimate.get("low"), "high": estimate.get("high")}
