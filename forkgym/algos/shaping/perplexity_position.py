"""Shapers that favour the episodes of low perplexity, and an episode's late tokens."""

from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

_LEAST_DEVIATION = 1e-3
"""Episodes with the same tokens differ by rounding, which standardising must not magnify."""


class Perplexity(Scaling):
    """Multiplies an episode's advantages by 1 - `alpha` * its standardised log-perplexity.

    The perplexity is the old policy's, and is standardised among the group's episodes. The idea is
    from an abstract on perplexity and position shaping, and the formula is ours.
    """

    label: ClassVar[str] = "perplexity"
    couples_turns: ClassVar[bool] = True

    alpha: float = Field(0.01, gt=0)

    def factors(self, batch: TokenBatch) -> "Tensor":
        paths, groups = batch.path_ids, batch.group_ids
        log_perplexity = parts.mean_within(-batch.old, paths)
        each_episode_once = 1 / parts.sum_within(batch.old.new_ones(len(paths)), paths)
        episodes = parts.sum_within(each_episode_once, groups)
        mean = parts.sum_within(log_perplexity * each_episode_once, groups) / episodes
        excess = log_perplexity - mean
        squares = parts.sum_within(excess.square() * each_episode_once, groups)
        deviation = (squares / (episodes - 1).clamp(min=1)).sqrt().clamp(min=_LEAST_DEVIATION)
        # A large `alpha` must not turn an advantage's sign.
        return (1 - self.alpha * excess / deviation).clamp(min=0)


class Position(Scaling):
    """Multiplies an advantage by a factor that rises from 1 to 1 + `gain` along its episode.

    The idea is from an abstract on perplexity and position shaping, and the formula is ours.
    """

    label: ClassVar[str] = "position"
    separable: ClassVar[bool] = True
    needs_advantage: ClassVar[bool] = True
    couples_turns: ClassVar[bool] = True

    gain: float = Field(0.1, gt=0)

    def factors(self, batch: TokenBatch) -> "Tensor":
        # `parts.places` would make the host wait for the GPU, after every forward pass.
        paths = batch.path_ids
        ones = paths.new_ones(len(paths))
        index, length = ones.cumsum(0), parts.sum_within(ones, paths)
        # An episode's indices are consecutive, so their sum gives the first of them.
        first = (parts.sum_within(index, paths) - length * (length - 1) // 2) // length
        return 1 + self.gain * (index - first) / (length - 1).clamp(min=1)
