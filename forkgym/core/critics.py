"""What a credit rule can ask of a second learner, which shares the policy's frozen weights.

Such a rule is an async function of the trees and a `Critic` or a `Judge`. Its attribute `critic`, a
`CriticSpec`, says which of the two it wants.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from forkgym.core.batch import Path
from forkgym.core.protocols import Loss
from forkgym.core.task import Task
from forkgym.core.tree import Turn


@dataclass(frozen=True, kw_only=True)
class CriticSpec:
    """The second learner that a credit rule asks for, as the rule's attribute `critic`.

    Example:
        class MyCredit:
            critic = CriticSpec(heads=1, lr=1e-4)

            async def __call__(self, trees, critic): ...
    """

    heads: int = 1
    """The number of value heads. With 0, the rule is given a `Judge` and not a `Critic`."""
    lr: float = 1e-3
    frozen_attention: bool = False
    """Whether to leave the attention layers untrained."""
    slow_copy: bool = False
    """Whether to keep a target network: a copy of the critic's weights that trails them."""


class Target(NamedTuple):
    """A regression target: the value that a head should give just before one action id."""

    turn: Turn
    value: float
    place: int = 0
    """The index of that action id in the turn."""
    head: int = 0


Values = Mapping[Turn, list[list[float]]]
"""The critic's values, indexed as `[turn][place][head]` and read just before each action id."""


def before(turn: Turn) -> Turn:
    """A stand-in turn whose only value is that of the state in which `turn` was taken."""
    return Turn(extends=turn.extends, context_ids=turn.context_ids, action_ids=[0])


def after(turn: Turn) -> Turn:
    """A stand-in turn whose only value is read at the end of `turn`'s action."""
    return Turn(extends=turn, action_ids=[0])


class Proposer(Protocol):
    """What a `Critic` and a `Judge` have in common: they sample actions and report metrics."""

    @property
    def seed(self) -> int:
        """A seed for the credit rule's own random choices in this step."""

    async def propose(self, turns: Sequence[Turn]) -> list[Turn | None]:
        """Sample a new action in each turn's context. No environment ever plays these actions.

        Returns:
            A new turn for each given turn, or None where sampling failed.

        Raises:
            ForkgymError: If the model call failed for every turn.
        """

    def report(self, **metrics: float) -> None:
        """Add to the step's metrics."""


class Critic(Proposer, Protocol):
    """A learned value function, which an async credit rule reads and trains.

    Example:
        values = await critic.values(episode.turns)
        baselines = [values[turn][0][0] for turn in episode.turns]
        pairs = zip(episode.turns, episode.returns(1.0))
        await critic.fit([Target(turn, value) for turn, value in pairs])
    """

    async def values(self, turns: Sequence[Turn], *, slow: bool = False) -> Values:
        """Compute the critic's values for some turns.

        Args:
            turns: The turns to evaluate.
            slow: Whether to read the target network, which needs `CriticSpec.slow_copy`.

        Returns:
            For each action id of each turn, what each head gives just before it.
        """

    async def fit(self, targets: Sequence[Target], *, follow: float = 0.0) -> None:
        """Take one optimiser step on the mean squared error.

        Args:
            targets: The values that the heads should give.
            follow: The share of the way that the target network then moves to the new weights.
        """

    def next_state(self, turn: Turn) -> Turn | None:
        """A stand-in turn whose only value is that of the state after a truncated turn.

        Returns:
            The stand-in, or None if the turn was not truncated, the environment gave no
            observation, or the context is full.
        """


class Judge(Proposer, Protocol):
    """A second language model that is told what the policy is not, as in SWEET-RL.

    Example:
        informed = judge.informed(turn, judge.privileged(tree.task))
        if informed is not None:
            gain = (await judge.gains([informed]))[informed]
    """

    def privileged(self, task: Task) -> str:
        """What the environment knows about the task and the policy does not."""

    def informed(self, turn: Turn, note: str) -> Turn | None:
        """A copy of a turn whose context has `note` after the task, or None if it is too long."""

    async def gains(self, turns: Sequence[Turn]) -> Mapping[Turn, float]:
        """How much the judge's training has raised each turn's mean log-probability."""

    async def update(self, paths: Sequence[Path], loss: Loss) -> None:
        """Train the judge on these paths, by one optimiser step."""
