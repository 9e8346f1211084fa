"""Generalised advantage estimation (arXiv 1506.02438), over tokens or over turns."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Self

from pydantic import Field, model_validator

from forkgym.algos.credit.baselines import standardized
from forkgym.algos.credit.learned import Learned, explained, successors
from forkgym.algos.credit.reinforce import whitened
from forkgym.core.batch import Path
from forkgym.core.critics import Critic, CriticSpec, Target, before
from forkgym.core.tree import Tree, Turn

Rows = dict[Turn, list[float]]
"""For each turn, a number for each of its steps: its action tokens, or the turn as one."""


class _GAE(Learned):
    """The base of the GAE rules. A subclass says whether a step is a token or a turn."""

    gamma: float = Field(1.0, ge=0, le=1)
    lam: float = Field(1.0, ge=0, le=1)
    """GAE's lambda."""
    whiten: bool = True
    """Whether to standardise the advantages over the batch."""
    bootstrap: bool = False
    """Whether a truncated episode is credited with the critic's value of its next state."""
    frozen_attention: bool = False
    """Whether the critic leaves its attention layers untrained."""

    @property
    def critic(self) -> CriticSpec:
        return CriticSpec(lr=self.critic_lr, frozen_attention=self.frozen_attention)

    async def __call__(self, trees: Sequence[Tree], critic: Critic) -> list[Path]:
        following = successors(trees, critic, bootstrap=self.bootstrap)
        every = [*following, *(turn for later in following.values() for turn in later)]
        read = {turn: self._read_at(turn) for turn in every}
        found = await critic.values([*read.values()])
        values = {turn: [heads[0] for heads in found[at]] for turn, at in read.items()}
        policy_lambdas, critic_lambdas = self._lambdas(trees)
        advantages = self._gae(following, values, policy_lambdas)
        errors = self._gae(following, values, critic_lambdas)
        targets = [
            Target(read[turn], values[turn][place] + error, place)
            for turn in following
            for place, error in enumerate(errors[turn])
        ]
        if targets:
            guesses = [value for turn in following for value in values[turn]]
            critic.report(mean_value=statistics.fmean(guesses))
            critic.report(**explained(guesses, [target.value for target in targets]))
            for _ in range(self.critic_steps):
                await critic.fit(targets)
        return [] if self._warms_up(critic) else self._paths(trees, advantages)

    def _gae(
        self, following: Mapping[Turn, list[Turn]], values: Rows, lams: Mapping[Turn, float]
    ) -> Rows:
        """Each step's advantage. The tokens of observations are not steps.

        Where several turns follow a turn, the next value and advantage are their means.
        """
        found: Rows = {}
        for turn, later in reversed([*following.items()]):
            next_value = advantage = 0.0
            if later:
                next_value = statistics.fmean([values[each][0] for each in later])
                # The stand-in for the state after a truncated turn has no advantage.
                next_advantages = [found[each][0] if each in found else 0.0 for each in later]
                advantage = statistics.fmean(next_advantages)
            reward = turn.reward
            row = []
            for value in reversed(values[turn]):
                advantage = reward + self.gamma * (next_value + lams[turn] * advantage) - value
                row.append(advantage)
                next_value = value
                reward = 0.0  # only the turn's last step is rewarded
            found[turn] = row[::-1]
        return found

    def _lambdas(self, trees: Sequence[Tree]) -> tuple[Mapping[Turn, float], Mapping[Turn, float]]:
        """Each turn's lambda for the policy's advantages, and for the critic's targets."""
        same: Mapping[Turn, float] = defaultdict(lambda: self.lam)
        return same, same

    def _read_at(self, turn: Turn) -> Turn:
        """The turn, or its stand-in, at whose action tokens the critic's values are read."""
        raise NotImplementedError

    def _paths(self, trees: Sequence[Tree], advantages: Rows) -> list[Path]:
        raise NotImplementedError


class TokenGAE(_GAE):
    """PPO (arXiv 1707.06347) estimates advantages by GAE, with a value before each action token.

    A turn's reward falls on its last token.
    """

    length_factor: float | None = Field(None, gt=0)
    """Sets lambda by length, as in SAO (arXiv 2607.07508): 1 - 1 / (`length_factor` * the episode's
    action tokens). The critic's targets then use a lambda of 1."""

    @model_validator(mode="after")
    def _has_one_lambda(self) -> Self:
        if self.length_factor and self.lam != 1:
            raise ValueError("length_factor sets lambda, so lam has no effect")
        return self

    def _read_at(self, turn: Turn) -> Turn:
        return turn

    def _lambdas(self, trees: Sequence[Tree]) -> tuple[Mapping[Turn, float], Mapping[Turn, float]]:
        policy_lambdas, critic_lambdas = super()._lambdas(trees)
        if not self.length_factor:
            return policy_lambdas, critic_lambdas
        lengths = defaultdict(list)
        for tree in trees:
            for episode in tree.kept():
                length = sum(len(turn.action_ids) for turn in episode.turns)
                for turn in episode.turns:
                    lengths[turn].append(length)
        policy_lambdas = {
            turn: max(0, 1 - 1 / (self.length_factor * statistics.fmean(each)))
            for turn, each in lengths.items()
        }
        return policy_lambdas, critic_lambdas

    def _paths(self, trees: Sequence[Tree], advantages: Rows) -> list[Path]:
        paths = list(_once(trees, advantages))
        return whitened(paths) if self.whiten else paths


class StepPO(_GAE):
    """StepPO (arXiv 2604.18401) runs GAE with the turn as the action, and one value before each."""

    def _read_at(self, turn: Turn) -> Turn:
        return before(turn)

    def _paths(self, trees: Sequence[Tree], advantages: Rows) -> list[Path]:
        values = [row[0] for row in advantages.values()]
        if self.whiten:
            values = standardized(values, eps=1e-8) if len(values) > 1 else [0.0] * len(values)
        pairs = zip(advantages, values, strict=True)
        return list(_once(trees, {turn: [value] * len(turn.action_ids) for turn, value in pairs}))


def _once(trees: Sequence[Tree], advantages: Rows) -> Iterator[Path]:
    """Make paths in which each token counts once: on the first path through its sampling turn."""
    seen: set[Turn] = set()
    for group, tree in enumerate(trees):
        for episode in tree.kept():
            turns = episode.turns
            per_token = [advantage for turn in turns for advantage in advantages[turn]]
            path = Path.per_token(turns, per_token, group=group)
            for turn, counts in zip(turns, path.counts, strict=True):
                if turn in seen:
                    shared = len(counts)
                elif turn.reuses in advantages:
                    shared = turn.reused  # these tokens count in the sibling that sampled them
                else:
                    shared = 0
                counts[:shared] = [False] * shared
            seen.update(turns)
            yield path
