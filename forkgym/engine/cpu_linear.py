"""Faster linear layers for a CPU, with the same results."""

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


class _FusedLora(lora.Linear):
    """Adds the update into the base layer's product, which saves three passes over it."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or self.training:
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])
        product: Tensor = self.base_layer(rows)
        for a, b, scale in _updates(self):
            product.addmm_(rows @ a.T, b.T, alpha=scale)
        return product.view(*x.shape[:-1], -1)


def fuse_lora(model: Any) -> None:
    if _on_cpu(model):
        for layer in _linear_layers(model):
            if isinstance(layer, lora.Linear):
                layer.__class__ = _FusedLora


class Prepacked:
    """With few rows, a matrix product spends most of its time rearranging the weights. So the
    sampler keeps a copy that oneDNN has rearranged once, with any LoRA update already added."""

    def __init__(self, model: Any) -> None:
        usable = (
            _on_cpu(model)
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


def _on_cpu(model: Any) -> bool:
    return (model.device.type, model.dtype) == ("cpu", torch.float32)


def _updates(layer: Any) -> Iterator[tuple[Tensor, Tensor, float]]:
    for name in layer.active_adapters:
        if name in layer.lora_A:
            yield layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


def _linear_layers(module: Any) -> Iterator[Any]:
    if type(module) in (lora.Linear, _FusedLora):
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
        for a, b, scale in _updates(layer):
            weight = torch.addmm(weight, b, a, alpha=scale)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return partial(_linear, packed, layer.bias)


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product
