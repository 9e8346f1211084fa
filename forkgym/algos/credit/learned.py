"""What the credit rules with a critic have in common."""

import itertools
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import Field, PrivateAttr

from forkgym.core.critics import Critic, Proposer
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree, Turn


class Learned(Settings):
    """The base of credit rules that train a critic. It counts steps, for the critic's warm-up."""

    critic_lr: float = Field(1e-3, gt=0)
    """The critic's learning rate. The default is ten times the policy's usual rate, since a critic
    that lags behind the policy is a poor baseline."""
    critic_steps: int = Field(1, ge=1)
    """The critic's updates in each training step."""
    warmup_steps: int = Field(0, ge=0)
    """How many steps at the start of a run train only the critic."""

    _steps: int = PrivateAttr(0)

    def _warms_up(self, critic: Proposer) -> bool:
        """Count a training step, and return whether only the critic learns in it."""
        self._steps += 1
        critic.report(warming_up=int(self._steps <= self.warmup_steps))
        return self._steps <= self.warmup_steps

    def state_dict(self) -> dict[str, Any]:
        return {"steps": self._steps}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._steps = state["steps"]


def successors(trees: Sequence[Tree], critic: Critic, *, bootstrap: bool) -> dict[Turn, list[Turn]]:
    """Map each kept turn to the turns that directly follow it. Parents come before children.

    With `bootstrap`, a truncated turn is followed by a stand-in for its next state, which is not
    among the keys.
    """
    found: dict[Turn, list[Turn]] = {}
    for tree in trees:
        for episode in tree.kept():
            for turn in episode.turns:
                found.setdefault(turn, [])
            for turn, next_turn in itertools.pairwise(episode.turns):
                if next_turn not in found[turn]:
                    found[turn].append(next_turn)
    if bootstrap:
        for turn, later in found.items():
            next_state = critic.next_state(turn) if turn.truncated else None
            if next_state:
                later.append(next_state)
    return found


def explained(values: Sequence[float], targets: Sequence[float]) -> Mapping[str, float]:
    """The metric `critic_explained`: the share of the targets' variance that the values explain.

    The result is empty if the targets do not vary.
    """
    if len(set(targets)) < 2:
        return {}
    errors = [target - value for value, target in zip(values, targets, strict=True)]
    return {"critic_explained": 1 - statistics.pvariance(errors) / statistics.pvariance(targets)}
