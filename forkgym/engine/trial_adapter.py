"""An adapter that changes a model far more than rounding does, to see whether a server uses it."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from forkgym.engine import slices

_SHARE = 0.3
"""Roughly how much the noise changes each layer's output, relative to the layer's input."""


@torch.no_grad()
def exaggerate_adapter(model: Any) -> Callable[[], None]:
    """Add much noise to a peft model's LoRA weights. Returns a function that restores them."""
    config = model.active_peft_config
    deviation = _SHARE * config.r**0.5 / config.lora_alpha
    weights = [weight for name, weight in model.named_parameters() if "lora_B" in name]
    originals = [weight.clone() for weight in weights]
    generator = torch.Generator().manual_seed(0)
    for weight in weights:
        noise = deviation * torch.randn(weight.shape, generator=generator)
        if isinstance(weight, DTensor):
            noise = slices.sharded_like(weight, noise[slices.own_rows(len(noise))])
        weight += noise.to(weight.device)

    def restore() -> None:
        for weight, original in zip(weights, originals, strict=True):
            weight.detach().copy_(original)

    return restore
