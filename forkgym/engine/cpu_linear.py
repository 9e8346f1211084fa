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
_MANY_ROWS = 64
_SMALLEST_HALF = 2**-24
_HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_reorder_linear_weight")


class _Frozen(torch.autograd.Function):
    """A product with weights that do not learn, by oneDNN. On AMD it beats torch's default."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return _linear(weight, bias, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _linear(ctx.weight.T, None, gradient), None, None


_frozen: Callable[..., Tensor] = _Frozen.apply


def apply_linear(layer: Any, rows: Tensor) -> Tensor:
    """`layer(rows)`."""
    # Among ranks, FSDP may take a layer's weights away between the passes.
    is_alone = not (torch.distributed.is_available() and torch.distributed.is_initialized())
    fits = _HAS_ONEDNN and is_alone and type(layer) is nn.Linear and len(rows) >= _MANY_ROWS
    fits = fits and rows.is_cpu and rows.dtype == torch.float32
    is_frozen = fits and not any(weight.requires_grad for weight in layer.parameters())
    product: Tensor = _frozen(rows, layer.weight, layer.bias) if is_frozen else layer(rows)
    return product


class _FusedLora(lora.Linear):
    """Adds the update into the base layer's product, which saves three passes over it."""

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        if self.disable_adapters or self.merged or self.training:
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])
        product = apply_linear(self.base_layer, rows)
        for a, b, scale in _updates(self):
            product.addmm_(rows @ a.T, b.T, alpha=scale)
        return product.view(*x.shape[:-1], -1)


def fuse_lora(model: Any) -> None:
    if _on_cpu(model):
        for layer in _linear_layers(model):
            if isinstance(layer, lora.Linear):
                layer.__class__ = _FusedLora


class Prepacked:
    """With few rows, a matrix product spends most of its time fetching and rearranging the weights.
    So the sampler keeps a copy that is rearranged once, and half as large where nothing is lost."""

    def __init__(self, model: Any) -> None:
        usable = (
            _on_cpu(model)
            and _HAS_ONEDNN
            and sum(p.nbytes for p in model.parameters()) <= MAX_BYTES
        )
        self._layers = list(_linear_layers(model)) if usable else []
        self._forwards: dict[nn.Module, Callable[[Tensor], Tensor]] = {}
        self._halves = {layer: _halved(layer) for layer in self._layers}
        self._version: int | None = None

    @contextmanager
    def use(self, version: int) -> Iterator[None]:
        """Run the model from the copy, which is renewed when the weights' version changes."""
        if version != self._version:
            for layer in self._layers:
                trained = any(p.requires_grad for p in layer.parameters())
                if (half := self._halves[layer]) is not None:
                    updates = [(a.T, b.T * scale) for a, b, scale in _updates(layer)]
                    self._forwards[layer] = partial(_with_updates, half, updates)
                elif trained or layer not in self._forwards:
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
    for name in getattr(layer, "active_adapters", ()):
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


@torch.no_grad()
def _halved(layer: Any) -> Any:
    """Frozen weights that were published in 16 bits, stored so. The arithmetic stays float32."""
    base = getattr(layer, "base_layer", layer)
    is_frozen = not any(weight.requires_grad for weight in base.parameters())
    if not (is_frozen and "fbgemm" in torch.backends.quantized.supported_engines):
        return None
    weight = base.weight
    if not weight.half().float().sub_(weight).abs_().max() <= _SMALLEST_HALF / 2:
        return None
    try:
        return torch.ops.quantized.linear_prepack_fp16(weight, base.bias)
    except (AttributeError, RuntimeError):  # not every torch and CPU has it
        return None


def _with_updates(half: Any, updates: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    rows = x.flatten(end_dim=-2)
    product: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(rows, half)
    for a, b in updates:
        product.addmm_(rows.mm(a), b)
    return product.view(*x.shape[:-1], -1)


def _prepack(layer: Any) -> Callable[[Tensor], Tensor]:
    """With any LoRA update added."""
    weight = layer.weight.detach()
    for a, b, scale in _updates(layer):
        weight = torch.addmm(weight, b, a, alpha=scale)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    return partial(_linear, packed, layer.bias)


def _linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product
