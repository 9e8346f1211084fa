"""Distilled RL's shaper: a teacher shares out the credit of a good episode among its tokens."""

import math
from dataclasses import replace
from typing import ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.core.batch import TokenBatch
from forkgym.core.settings import Settings


class DistilledRL(Settings):
    """Distilled RL (arXiv 2607.17247) scales positive advantages by the teacher's preference.

    A token's factor is the teacher's probability over the old policy's. It is clipped, and divided
    by its geometric mean over the path's tokens of positive advantage.
    """

    needs: ClassVar[tuple[str, ...]] = ("teacher",)
    needs_advantage: ClassVar[bool] = True
    couples_turns: ClassVar[bool] = True

    clip: float = Field(3.0, gt=1)
    """The ratio is kept between 1 / `clip` and `clip`."""

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        assert batch.teacher is not None
        chosen = batch.advantages > 0
        if batch.taught is not None:
            chosen = chosen & batch.taught
        limit = math.log(self.clip)
        log_ratios = (batch.teacher - batch.old).clamp(-limit, limit) * chosen
        counts = parts.sum_within(chosen.to(log_ratios.dtype), batch.path_ids)
        means = parts.sum_within(log_ratios, batch.path_ids) / counts.clamp(min=1)
        factors = (log_ratios - means).exp().where(chosen, 1.0)
        return replace(batch, advantages=batch.advantages * factors)
