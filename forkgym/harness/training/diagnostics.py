"""Signs that a training run is not learning, in plain words."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forkgym.core.tree import GUIDED, NO_HELP, Episode, Tree

_STEPS = 3
_REPEAT = 25
_NOTABLE_GAP = {"float32": 0.02, "bfloat16": 0.06}
"""The gap between sampler and learner log-probabilities that is worth a warning, by precision.

In bfloat16, rounding alone gives 0.02 to 0.03.
"""
_NOTABLE_DRIFT = 0.5
_LEAST_GRAFT_WEIGHT = 0.01
_CURES = {
    "max_turns": "Raise max_turns, or see in `forkgym view` whether the model is going in circles.",
    "turn_tokens": "Raise sampling.max_tokens.",
    "episode_tokens": "Raise max_episode_tokens.",
    "context": "Raise max_context, or shorten the observations.",
}


class Diagnostics:
    """Warns of trouble that lasts for several steps in a row, since one batch can be bad luck."""

    def __init__(self, precision: str = "float32") -> None:
        """`precision` is that of the learner's arithmetic."""
        self._notable_gap = _NOTABLE_GAP[precision]
        self._streaks: Counter[str] = Counter()

    def warnings(
        self, row: Mapping[str, Any], trees: Sequence[Tree], *, by_rewards: bool = True
    ) -> Iterator[str]:
        """Yield the warnings that are due after a step with these metrics and trees.

        `by_rewards` says whether the run learns from rewards, so that equal rewards are a problem.
        """
        signs = dict(_signs(row, trees, self._notable_gap))
        if by_rewards:
            signs = dict(_lack_of_signal(row, trees)) | signs
        self._streaks = Counter({name: self._streaks[name] + 1 for name in signs})
        for name, steps in self._streaks.items():
            if steps % _REPEAT == _STEPS:
                yield f"For {steps} steps, {signs[name]}"


def _lack_of_signal(row: Mapping[str, Any], trees: Sequence[Tree]) -> Iterator[tuple[str, str]]:
    groups = [[round(e.reward, 9) for e in tree.scored() if not _is_unused(e)] for tree in trees]
    if all(len(group) <= 1 for group in groups):  # then the batch is the group
        groups = [[reward for group in groups for reward in group]]
    learnt_nothing = row.get("trained_tokens") == 0 or row.get("advantage_share") == 0
    idle = learnt_nothing and not row.get("warming_up")
    if idle and row.get("unplayed"):
        yield "budget", "no token has had an advantage in what tokens_per_task allowed. Raise it."
    elif row.get("probability_reward") and not idle:
        return  # RLPR ranks episodes whose rewards are equal
    elif all(len(set(group)) <= 1 for group in groups):
        cure = (
            "They all succeed: use harder tasks."
            if row["success_rate"] == 1
            else "Use easier tasks, worked examples, partial rewards or larger groups."
        )
        text = "all episodes of each task have earned the same, which gives little or no signal."
        yield "variance", f"{text} {cure}"
    elif idle:
        text = "rewards have differed, but no token has had an advantage."
        yield "advantage", f"{text} See whether the credit rule suits the growth rule."


def _is_unused(episode: Episode) -> bool:
    """Whether an episode is a guide's that was not fit to imitate."""
    return episode.last.dropped == GUIDED


def _was_helped(tree: Tree) -> bool:
    """Whether a tree trains on a guide's turn, or on the copy of an advised episode."""
    return any(episode.guided or "copy" in episode.last.marks for episode in tree.kept())


def _signs(
    row: Mapping[str, Any], trees: Sequence[Tree], notable_gap: float
) -> Iterator[tuple[str, str]]:
    skipped = row.get("skipped_demonstrations")
    if skipped and 3 * sum(skipped.values()) > row["demonstrations"]:
        reason = max(skipped, key=skipped.get)
        yield "skipped", f"over a quarter of the demonstrations have been left out, as {reason}."
    if (drift := row.get("stale_gap", 0)) > _NOTABLE_DRIFT:
        text = f"stale tokens have been {drift:.2f} in log-probability from the current weights."
        yield "drift", f"{text} Lower staleness or learner.lr."
    if errors := [tree.meta["guide_error"] for tree in trees if "guide_error" in tree.meta]:
        yield "guide", f"the guide has been of no use on some tasks. {errors[0]}"
    if row.get("graft_weight", 1) < _LEAST_GRAFT_WEIGHT:
        text = "the peer's episodes have been too unlikely under this model to count."
        yield "graft", f"{text} Use a peer that is more like it, or --algo ampo."
    obstacles = [tree.meta[NO_HELP] for tree in trees if NO_HELP in tree.meta]
    if obstacles and not any(map(_was_helped, trees)):
        yield "no help", f"the growth rule has helped with no task. {obstacles[0]}"
    if row.get("unjudged_tokens"):
        yield "unjudged", "turns have not fitted the judge's context. Shorten what it is told."
    if 3 * row.get("unfit_probes", 0) > row.get("probes", 0):
        yield "unfit", "over a quarter of the probes have not fitted the model's context."
    elif row.get("probes") == 0:
        text = "no turn could be probed, so the method has had no effect."
        yield "probes", f"{text} See in docs/probes.md which episodes it needs."
    reflections = [turn for tree in trees for turn in tree.roots if turn.kind == "reflection"]
    if reflections and all(turn.dropped for turn in reflections):
        text = "no reflection could be read, so nothing has been retried."
        yield "reflections", f"{text} Raise growth.reflection_tokens, or use a stronger model."
    if row["truncated"] > 0.75 * row["episodes"]:
        reason = max(row["truncated_by"], key=row["truncated_by"].get)
        cure = _CURES.get(reason, "")
        yield "truncated", f"most episodes have been cut short, mainly by {reason}. {cure}".strip()
    if 4 * row["errors"] > row["episodes"]:
        text = "over a quarter of the episodes have been errors, so the rest may be no fair sample."
        yield "errors", text
    if (gap := row.get("logprob_gap") or 0) > notable_gap:
        text = (
            f"the sampler and the learner have disagreed, by {gap:.3f} in log-probability a token."
        )
        yield "gap", f"{text} Check that the server has the same model, dtype and quantisation."
