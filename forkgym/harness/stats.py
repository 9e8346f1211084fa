"""Figures about a set of trees."""

from collections import Counter
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.task import ENV
from forkgym.core.tree import Episode, Tree


def summarize(trees: Sequence[Tree]) -> dict[str, Any]:
    """For a mix, `by_env` has the same figures for each member."""
    by_env = {name: _figures(own) for name, own in _members(trees).items()}
    return _figures(trees) | ({"by_env": by_env} if by_env else {})


def _members(trees: Sequence[Tree]) -> dict[str, list[Tree]]:
    members: dict[str, list[Tree]] = {}
    for tree in trees:
        if ENV in tree.task:
            members.setdefault(str(tree.task[ENV]), []).append(tree)
    return dict(sorted(members.items()))


def _figures(trees: Sequence[Tree]) -> dict[str, Any]:
    """Counts cover every episode. Means leave out errors, and forks, which are no fair sample."""
    episodes = [e for tree in trees for e in tree.episodes() if e.last.done]
    fair = [e for e in episodes if not e.forked]
    scored = [e for e in fair if e.last.error is None]
    turns = [turn for tree in trees for turn in tree.turns()]
    results = [m for turn in turns for m in turn.observation if m.role == "tool"]
    # An environment that never says whether an episode succeeded has no success rate, not one of 0.
    judged = any(t.success is not None for t in turns) or not any(t.terminated for t in turns)
    return {
        "tasks": len(trees),
        "episodes": len(episodes),
        "forks": len(episodes) - len(fair),
        "errors": sum(e.last.error is not None for e in episodes),
        "truncated": sum(map(_truncated, episodes)),
        "mean_reward": _mean(e.reward for e in scored),
        "success_rate": _mean(e.success for e in scored if judged),
        "success_rate_with_errors": _mean(e.success and not e.last.error for e in fair if judged),
        "mean_turns": _mean(len(e.turns) for e in scored),
        "mean_rewards": {
            name: _mean(sum(turn.rewards.get(name, 0.0) for turn in e.turns) for e in scored)
            for name in sorted({name for turn in turns for name in turn.rewards})
        },
        "mean_details": _mean_details(scored),
        "truncated_by": dict(Counter(e.last.reason for e in episodes if _truncated(e))),
        "tool_calls": len(results),
        "tool_errors": sum(message.is_error for message in results),
        "sampled_tokens": sum(turn.sampled_tokens for turn in turns),
        "merged_turns": _mean(t.extends is not None for t in turns if t.parent and t.action_ids),
        "first_error": next((e.last.error for e in episodes if e.last.error), None),
    }


def check_played(trees: Sequence[Tree]) -> None:
    """Refuse a batch that says nothing about the model."""
    episodes = [e for tree in trees for e in tree.episodes()]
    if any(e.turns and e.last.error is None for e in episodes):
        return
    if errors := [e.last.error for e in episodes if e.last.error]:
        count = "All" if len(errors) == len(episodes) else f"{len(errors)} of"
        raise ForkgymError(
            f"{count} {len(episodes)} episodes ended in an error. The first: {errors[0]}"
        )
    if overflow := next((t.meta["overflow"] for t in trees if "overflow" in t.meta), None):
        raise UsageError(
            f"No task's prompt fits the context. {overflow} Shorten the prompts, or raise "
            "max_context if the model and the server allow it."
        )
    raise ForkgymError("The growth rule sampled no turns.")


def check_measured(trees: Sequence[Tree]) -> None:
    """Refuse also a mix's scores where a member has none: the mean would be of the others."""
    check_played(trees)
    for name, own in _members(trees).items():
        try:
            check_played(own)
        except ForkgymError as error:
            raise type(error)(f"In {name}: {error}") from None


def _mean_details(episodes: list[Episode]) -> dict[str, float]:
    """Each episode's last value. One that reported none, as when it was cut short, counts as 0."""
    totals: Counter[str] = Counter()
    for episode in episodes:
        last = {name: value for turn in episode.turns for name, value in turn.details.items()}
        totals.update({k: v for k, v in last.items() if isinstance(v, int | float)})
    return {name: totals[name] / len(episodes) for name in sorted(totals)}


def _truncated(episode: Episode) -> bool:
    return episode.last.truncated and episode.last.error is None


def _mean(values: Iterable[float]) -> float | None:
    listed = list(values)
    return fmean(listed) if listed else None
