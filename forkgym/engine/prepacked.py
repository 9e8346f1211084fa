"""Faster linear layers for sampling on a CPU.

With few rows, a matrix product spends most of its time rearranging the weights. So the sampler
keeps a copy that oneDNN has rearranged once, with any LoRA update already added.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

MAX_BYTES = 3 * 2**30
"""A larger model is left as it is, since a second copy could exhaust a laptop's memory."""
_TYPICAL_ROWS = 16


class Prepacked:
    def __init__(self, model: Any) -> None:
        usable = (
            (model.device.type, model.dtype) == ("cpu", torch.float32)
            and hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
            and sum(p.nbytes for p in model.parameters()) <= MAX_BYTES
        )
        self._layers = list(_linear_layers(model)) if usable else []
        self._forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        self._version: int | None = None

    @contextmanager
    def use(self, version: int) -> Iterator[None]:
        """Run the model from the copy, which is renewed when the weights' version changes."""
        if version != self._version:
            for layer in self._layers:
                trained = any(p.requires_grad for p in layer.parameters())
                if trained or layer not in self._forwards:
                    self._forwards[layer] = _prepack(layer)
            self._version = version
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]


def _linear_layers(module: Any) -> Iterator[Any]:
    if type(module) is lora.Linear:
        plain = not (module.lora_variant or any(module.lora_bias.values()) or module.merged)
        if plain and type(module.base_layer) is nn.Linear:
            yield module
    elif type(module) is nn.Linear and "forward" not in vars(module):
        yield module
    else:
        for child in module.children():
            yield from _linear_layers(child)


def _prepack(layer: Any) -> Callable[[Tensor], Tensor]:
    weight = layer.weight.detach()
    if isinstance(layer, lora.Linear):
        for name in set(layer.active_adapters) & layer.lora_A.keys():
            a, b = layer.lora_A[name].weight, layer.lora_B[name].weight
            weight = torch.addmm(weight, b, a, alpha=layer.scaling[name])
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return partial(_linear, packed, layer.bias)


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product
