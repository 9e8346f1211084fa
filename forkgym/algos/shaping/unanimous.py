"""Shapers that give a learning signal to groups whose episodes all earned the same reward."""

from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.shaping.entropy import entropies
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings


class RLZVP(Settings):
    """RL-ZVP (arXiv 2509.21880) gives entropy-based advantages to groups with equal rewards.

    If all episodes succeed, a token gains `alpha` times its entropy. If all fail, it loses `alpha`
    times the gap to its episode's highest entropy, so confident tokens lose most.
    """

    needs: ClassVar[tuple[str, ...]] = ("entropy",)

    alpha: float = Field(0.1, gt=0)

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        assert batch.verdicts is not None
        entropy = entropies(batch)
        most = parts.quantile_within(entropy, batch.path_ids, 1.0)
        bonus = entropy * (batch.verdicts > 0) - (most - entropy) * (batch.verdicts < 0)
        return replace(batch, advantages=batch.advantages + self.alpha * bonus)


class Miner(Settings):
    """Miner (arXiv 2601.04731) favours the less confident episodes of a group that all succeeded.

    An episode's confidence is its mean log-probability. If that is below the group's mean, each
    token gains the difference times (1 - p) ** `gamma`, where p is the token's old probability. So
    unlikely tokens gain most.
    """

    gamma: float = Field(2.0, ge=0)
    budget: float = Field(0.0015, gt=0)
    """The most that these gains may add up to, as a share of the sum of the batch's absolute
    advantages."""

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        assert batch.verdicts is not None
        paths, groups = batch.path_ids, batch.group_ids
        confidence = parts.mean_within(batch.old, paths)
        shares = 1 / paths.bincount()[paths].to(confidence.dtype)
        usual = parts.sum_within(confidence * shares, groups) / parts.sum_within(shares, groups)
        surprise = (1 - batch.old.exp()).clamp(min=0) ** self.gamma
        bonus = (usual - confidence).clamp(min=0) * surprise * (batch.verdicts > 0)
        scale = self.budget * batch.advantages.abs().sum() / bonus.sum().clamp(min=1e-12)
        return replace(batch, advantages=batch.advantages + scale.clamp(max=1) * bonus)
