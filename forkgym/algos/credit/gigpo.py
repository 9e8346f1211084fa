"""GiGPO's credit rule, which gives turn-level advantages without a critic."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.core.batch import Path
from forkgym.core.messages import observation_text
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn


class GiGPO(Settings):
    """GiGPO (arXiv 2505.10978) adds a turn-level advantage to the episode's advantage.

    The turn-level advantage is the turn's discounted return, standardised among the group's turns
    from the same state.
    """

    gamma: float = Field(0.95, ge=0, le=1)
    step_weight: float = Field(1.0, ge=0)
    """The weight of the turn-level advantage."""
    divide_by_std: bool = True
    eps: float = Field(1e-6, gt=0)
    anchor: Literal["observation", "state"] = "observation"
    """What makes two states the same: the last observation, as published, or the state key."""
    episode_baseline: Literal["turns", "episodes"] = "turns"
    """How often an episode's reward counts in the group's mean and deviation: once for each of its
    turns, as in the authors' code, or once, as in their paper."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = [episode for episode in comparable(tree) if episode.turns]
            terms = zip(episodes, self._outcomes(episodes), self._steps(episodes), strict=True)
            for episode, outcome, steps in terms:
                advantages = [outcome + self.step_weight * step for step in steps]
                paths.append(Path.per_turn(episode.turns, advantages, group=group))
        return paths

    def _outcomes(self, episodes: list[Episode]) -> list[float]:
        if self.episode_baseline == "turns":
            rewards = [episode.reward for episode in episodes for _ in episode.turns]
        else:
            rewards = [episode.reward for episode in episodes]
        scores = dict(zip(rewards, self._compare(rewards), strict=True))
        return [scores[episode.reward] for episode in episodes]

    def _steps(self, episodes: list[Episode]) -> list[list[float]]:
        returns = [episode.returns(self.gamma) for episode in episodes]
        visits = defaultdict(list)
        for i, episode in enumerate(episodes):
            for t, turn in enumerate(episode.turns):
                visits[self._state(turn)].append((i, t))
        steps = [[0.0] * len(episode.turns) for episode in episodes]
        for places in visits.values():
            if len(places) > 1:
                scores = self._compare([returns[i][t] for i, t in places])
                for (i, t), score in zip(places, scores, strict=True):
                    steps[i][t] = score
        return steps

    def _state(self, turn: Turn) -> str:
        if self.anchor == "state":
            return turn.state_key
        before = turn.parent
        if before and before.kind == "summary":  # which has no observation of its own
            before = before.parent
        if before is None or (turn.kind == "captured" and turn.history is not None):
            return turn.kind + observation_text(turn.prompt[-1:])
        return turn.kind + observation_text(before.observation)

    def _compare(self, values: list[float]) -> list[float]:
        return standardized(values, divide=self.divide_by_std, eps=self.eps)
