"""Lp-Reg's shaper, which keeps unlikely but plausible tokens from being trained away."""

import math
from dataclasses import replace
from typing import TYPE_CHECKING

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.shaping.entropy import portion
from forkgym.core.batch import Logits, Reduction, TokenBatch
from forkgym.core.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor

_REMOVED = -1e4


class LpReg(Settings):
    """Lp-Reg (arXiv 2510.03222) protects the least likely tokens that have a negative advantage.

    The proxy is the old policy without its tail, renormalised. If such a token is less likely than
    the proxy finds it, it is not clipped, and a KL penalty draws it towards the proxy.
    """

    min_p: float = Field(0.02, gt=0, lt=1)
    """The tail is the tokens whose probability is below this share of the likeliest token's."""
    low_fraction: float = Field(0.01, gt=0, le=1)
    """The share of the tokens with a negative advantage that can be protected."""
    beta: float = Field(1.0, gt=0)
    """The weight of the KL penalty."""

    @property
    def old_reductions(self) -> dict[str, Reduction]:
        return {"proxy": self._proxy}

    def __call__(self, batch: TokenBatch) -> TokenBatch:
        negative = batch.advantages < 0
        logprobs, proxy = batch.logprobs, batch.reduced["proxy"]
        count = math.floor(portion(self.low_fraction, negative))
        if count < 2:
            return batch
        least_likely = parts.highest(-logprobs.detach(), negative, count)
        chosen = least_likely & (logprobs < proxy)
        clip = proxy.new_full((), math.nan) if batch.clip is None else batch.clip
        unclipped = replace(batch, clip=clip.where(~chosen, math.inf))
        return unclipped.penalized(self.beta * parts.kl(logprobs, proxy, "k3") * chosen)

    def _proxy(self, logits: Logits) -> "Tensor":
        tail = logits.own < logits.own.amax(-1, keepdim=True) + math.log(self.min_p)
        kept = logits.own.masked_fill(tail, -math.inf).log_softmax(-1)
        return kept.gather(1, logits.targets[:, None])[:, 0].clamp(min=_REMOVED)
