"""SPADER's credit rule, which compares turns by index and rewards finding what others miss."""

import math
import statistics
from collections import Counter
from collections.abc import Sequence
from typing import Any

from pydantic import Field, PrivateAttr

from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, calls_made


class SPADER(Settings):
    """SPADER (arXiv 2606.00593) standardises a turn's return among the turns of the same index.

    A discovery reward is added to the environment's rewards. It is for environments whose turns
    list the gold entities that they found under `found` in their details, as `MultiAnswer` does.
    """

    gamma: float = Field(0.9, ge=0, le=1)
    eps: float = Field(1e-6, gt=0)
    gold: str = "answers"
    """The task's field that lists the gold entities."""
    found_reward: float = Field(1.0, ge=0)
    """The reward for each gold entity, on the turn in which an episode first finds it."""
    novelty_reward: float = Field(4.0, ge=0)
    """The further reward for an entity that no other episode of the group found."""
    novelty_decay: float = Field(1.0, ge=0)
    """The novelty reward shrinks by exp(-`novelty_decay`) for each other episode that found it."""
    call_cost: float = Field(0.01, ge=0)
    """The full cost of one tool call."""
    free_steps: int = Field(100, ge=0)
    """How many training steps pass before calls cost anything."""
    ramp_steps: int = Field(100, ge=1)
    """Over how many further steps the cost rises linearly to `call_cost`."""

    _steps: int = PrivateAttr(0)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = tree.kept()
            pairs = zip(episodes, self.discoveries(tree), strict=True)
            returns = [self.returns(episode, extra) for episode, extra in pairs]
            advantages: list[list[float]] = [[] for _ in episodes]
            for t in range(max(map(len, returns), default=0)):
                peers = [own[t] if t < len(own) else 0.0 for own in returns]
                mean = statistics.mean(peers)
                deviation = math.sqrt(statistics.pvariance(peers) + self.eps)
                for own, row in zip(returns, advantages, strict=True):
                    if t < len(own):
                        row.append((own[t] - mean) / deviation)
            rows = zip(episodes, advantages, strict=True)
            paths += [Path.per_turn(episode.turns, row, group=group) for episode, row in rows]
        self._steps += 1
        return paths

    def returns(self, episode: Episode, extra: list[float]) -> list[float]:
        """Each turn's discounted return, with `extra` added to the turns' rewards."""
        returns = []
        later = 0.0
        for turn, bonus in zip(reversed(episode.turns), reversed(extra), strict=True):
            later = turn.reward + bonus + self.gamma * later
            returns.append(later)
        return returns[::-1]

    def discoveries(self, tree: Tree) -> list[list[float]]:
        """The discovery reward of each turn of each kept episode.

        It is what the turn earns by finding entities, minus the cost of its calls, divided by the
        number of gold entities. It is 0 if the task lists none.
        """
        episodes, gold = tree.kept(), tree.task.get(self.gold)
        if not (gold and isinstance(gold, list)):
            return [[0.0] * len(episode.turns) for episode in episodes]
        found = [[set(turn.details.get("found", ())) for turn in e.turns] for e in episodes]
        finders = Counter(entity for own in found for entity in set().union(*own))
        paying_steps = max(0, self._steps - self.free_steps)
        cost = self.call_cost * min(1, paying_steps / self.ramp_steps)
        rewards = []
        for episode, own in zip(episodes, found, strict=True):
            known: set[str] = set()
            row = []
            for turn, entities in zip(episode.turns, own, strict=True):
                earned = math.fsum(self._worth(finders[entity]) for entity in entities - known)
                row.append((earned - cost * len(calls_made(turn))) / len(gold))
                known |= entities
            rewards.append(row)
        return rewards

    def _worth(self, finders: int) -> float:
        novelty = math.exp(self.novelty_decay * (1 - finders))
        return self.found_reward + self.novelty_reward * novelty

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]
