"""LaSeR's credit rule, under which the model learns to score its own episodes."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pydantic import Field, PrivateAttr

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.core.batch import Path
from forkgym.core.errors import UsageError
from forkgym.core.probes import Prober, SpareToken
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn

_HIGHEST_TARGET = -4.0
"""Above this log-probability, the spare token would take much from the model's real tokens."""


class LaSeR(Settings):
    """LaSeR (arXiv 2510.14943) reads a self-score from an unused token after the last reply.

    The score is `beta` * (the token's log-probability - its usual value). Beside GRPO's paths, the
    rule gives one for each such token, from which the loss `laser` fits the score to the episode's
    success. After a warm-up, the score has a share in the advantage.
    """

    needs: ClassVar[tuple[str, ...]] = ("prober",)

    token: str | None = None
    """The unused token. By default it is the last special one that the chat template lacks."""
    beta: float = Field(0.1, gt=0)
    usual_logprob: float | None = Field(None, lt=0)
    """The starting model's log-probability of the token. By default the first step measures it."""
    score_share: float = Field(0.1, ge=0, le=1)
    """The share of the advantage that comes from the standardised self-scores."""
    min_deviation: float = Field(0.1, ge=0)
    """A group whose self-scores deviate less than this keeps GRPO's advantages."""
    score_after: int = Field(20, ge=0)
    """The steps in which the score is only fitted, before it has a share in the advantage."""

    _measured: float | None = PrivateAttr(None)
    _step: int = PrivateAttr(1)

    def begin_step(self, step: int, steps: int) -> None:
        self._step = step

    def __call__(self, trees: Sequence[Tree], prober: Prober) -> list[Path]:
        groups = [comparable(tree) for tree in trees]
        ended = [episode for group in groups for episode in group if _has_ended_its_reply(episode)]
        spares = prober.spare_tokens([episode.last for episode in ended], self.token)
        usual = self._usual(spares)
        scores = {leaf: self.beta * (spare.logprob - usual) for leaf, spare in spares.items()}
        solved = {episode.last: episode.solved for episode in ended if episode.last in spares}
        for leaf, score in scores.items():
            leaf.marks["self_score"] = round(score, 6)
        if scores:
            is_right = [(scores[leaf] > 0.5) == solved[leaf] for leaf in scores]
            prober.report(self_score_accuracy=statistics.fmean(is_right))

        weights = _class_weights([*solved.values()])
        paths = []
        for group, episodes in enumerate(groups):
            for episode, advantage in zip(
                episodes, self._advantages(episodes, scores), strict=True
            ):
                paths.append(Path.per_episode(episode, advantage, group=group))
                if (leaf := episode.last) in spares:
                    target = usual + solved[leaf] / self.beta
                    weight = self.beta**2 * weights[solved[leaf]]
                    fit = Path.per_turn([spares[leaf].turn], [target], weight=weight, group=group)
                    paths.append(replace(fit, demonstration=True))
        return paths

    def _usual(self, spares: Mapping[Turn, SpareToken]) -> float:
        if self._measured is None and spares:
            self._measured = statistics.fmean(spare.logprob for spare in spares.values())
        usual = self._measured if self.usual_logprob is None else self.usual_logprob
        if usual is None:
            return 0.0  # there is no token to score yet
        if usual + 1 / self.beta > _HIGHEST_TARGET:
            raise UsageError(
                f"LaSeR's token has a log-probability of {usual:.1f}, and a success would raise it "
                f"by {1 / self.beta:g}, which makes it too likely. Raise credit.beta, or name a "
                "rarer credit.token."
            )
        return usual

    def _advantages(self, episodes: Sequence[Episode], scores: Mapping[Turn, float]) -> list[float]:
        outcomes = standardized([episode.reward for episode in episodes])
        # An episode without a last reply gave no answer, and so scores as a failure.
        own = [scores.get(episode.last, 0.0) for episode in episodes]
        if self._step <= self.score_after or len(own) < 2:
            return outcomes
        if statistics.stdev(own) < self.min_deviation:
            return outcomes
        pairs = zip(outcomes, standardized(own), strict=True)
        return [(1 - self.score_share) * a + self.score_share * b for a, b in pairs]

    def state_dict(self) -> dict[str, Any]:
        return {"usual_logprob": self._measured}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._measured = state["usual_logprob"]


def _has_ended_its_reply(episode: Episode) -> bool:
    return episode.last.terminated and episode.last.action_length > 0


def _class_weights(solved: Sequence[bool]) -> dict[bool, float]:
    """Weights with a mean of 1, by which the successes count as much as the failures."""
    classes = set(solved)
    return {each: len(solved) / (len(classes) * solved.count(each)) for each in classes}
