"""An evaluation's summary in words and tables."""

from collections.abc import Mapping
from typing import Any

from forkgym.harness.console import Console, headline, with_interval

Figures = Mapping[str, Any]
_TITLES = {"mean_reward": "mean reward", "success_rate": "success rate"}


def estimate(figures: Figures, name: str) -> str:
    """Format the named figure with its interval, as in `0.420 [0.318, 0.529]`, or else `-`."""
    if not (found := figures.get("estimates", {}).get(name)):
        return "-"
    return with_interval(found["value"], found["low"], found["high"])


def show(summary: Figures, console: Console) -> None:
    """Print an evaluation's summary: its estimates, their breakdowns, and notes."""
    console.say(headline(summary) + _tasks_seen_before(summary))
    estimates = summary["estimates"]
    names = [*_TITLES]
    if summary["errors"]:
        names.append("success_rate_with_errors")
    for name in estimates:
        if name.startswith("pass") and name not in ("pass@1", "pass^1"):
            names.append(name)
    rows = [
        [
            _TITLES.get(name, name.replace("_", " ")),
            estimate(summary, name),
            estimates[name]["tasks"],
        ]
        for name in names
        if name in estimates
    ]
    console.table(["", "estimate [95% interval]", "tasks"], rows)
    breakdowns = {"environment": summary.get("by_env"), **summary.get("by_tag", {})}
    for title, groups in breakdowns.items():
        if groups:
            header = [title, *_TITLES.values(), "tasks", "errors"]
            console.table(header, [_row(name, figures) for name, figures in groups.items()])
    if attempts := summary.get("by_attempt"):
        header = ["attempt", *(name.replace("_", " ") for name in attempts[0])]
        console.table(header, [[n, *row.values()] for n, row in enumerate(attempts, 1)])
    console.say("")
    _notes(summary, console)


def _tasks_seen_before(summary: Figures) -> str:
    """The end of the headline, if training has used tasks on which the model is now scored."""
    if count := summary.get("tasks_trained_on"):
        return f"  (OPTIMISTIC: the model trained on {count} of these tasks)"
    if count := summary.get("tasks_validated_on"):
        return f"  (VALIDATION SCORE: {count} of these tasks chose the run's best checkpoint)"
    return ""


def _row(name: str, figures: Figures) -> list[object]:
    return [name, *(estimate(figures, key) for key in _TITLES), figures["tasks"], figures["errors"]]


def _notes(summary: Figures, console: Console) -> None:
    def listed(title: str, values: Mapping[str, float | None], form: str = ".2f") -> None:
        words = [f"{name} {value:{form}}" for name, value in values.items() if value is not None]
        if words:
            console.say(f"{title}: {'  '.join(words)}")

    means = ("turns", "tokens", "tool_errors")
    listed("Per episode", {name.replace("_", " "): summary[f"mean_{name}"] for name in means})
    if "by_env" not in summary:
        if len(summary["mean_rewards"]) > 1:
            listed("Reward parts", summary["mean_rewards"])
        listed("Details", summary["mean_details"])
    listed("Truncated, and scored as they stood", summary["truncated_by"], "d")
    if summary["errors"]:
        console.say(
            f"{summary['errors']} of {summary['episodes']} episodes are errors, and not scored:"
        )
        for cause, count in summary["errors_by"].items():
            console.say(f"  {count}: {cause}")
    if summary["spent"]:
        console.say(f"Cost: {summary['cost']:.4g}; with lost episodes, {summary['spent']:.4g}")
    if not summary["complete"]:
        console.say(
            f"INCOMPLETE: max_cost stopped it at {summary['episodes']} of "
            f"{summary['planned_episodes']} episodes. To go on, raise it and keep --out."
        )
    for each in summary.get("requirements", ()):
        value = "missing" if each["value"] is None else f"{each['value']:.4g}"
        console.say(f"{'Met' if each['met'] else 'MISSED'}: {each['rule']} (it is {value})")
