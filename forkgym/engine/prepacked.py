"""The sampler's own copy of a model's linear weights, in the form that is fastest for few rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from forkgym.engine.linear import HAS_ONEDNN, is_frozen, linear_layers, lora_updates, onednn_linear
from forkgym.engine.network import Network
from forkgym.engine.precision import cpu_multiplies_bfloat16

MAX_BYTES = 3 * 2**30
"""The size of the largest model to copy on a CPU. More could exhaust a laptop's memory."""
_TYPICAL_ROWS = 16
_MANY_ROWS = 128
"""The number of rows from which the 16-bit copy is not used.

Such a product is limited by arithmetic, and widening 16-bit weights only slows it.
"""
_SMALLEST_HALF = 2**-24

_Forward = Callable[[Tensor], Tensor]


class Prepacked:
    """A copy of a model's linear weights that makes sampling faster.

    With few rows, a matrix product spends most of its time fetching and rearranging the weights. So
    on a CPU the copy is rearranged once, and is half as large where nothing is lost. In mixed
    precision the copy is in bfloat16, since autocast would cast every weight again for each token.
    """

    def __init__(self, network: Network) -> None:
        model = network.model
        self._dtype = network.dtype
        self._is_mixed = network.is_mixed
        is_small = sum(weight.nbytes for weight in model.parameters()) <= MAX_BYTES
        is_native = network.dtype == torch.float32 or cpu_multiplies_bfloat16()
        on_cpu = HAS_ONEDNN and network.device.type == "cpu" and is_native
        is_useful = self._is_mixed or (on_cpu and is_small)
        self._layers = list(linear_layers(model)) if is_useful and network.holds_weights else []
        pack = _halved if network.dtype == torch.float32 else _rearranged
        self._halves = {layer: pack(layer) for layer in self._layers if not self._is_mixed}
        self._forwards: dict[nn.Module, _Forward] = {}

    def forget(self) -> None:
        """Drop the copies of the layers that learn. The next use makes them anew."""
        self._forwards = {layer: own for layer, own in self._forwards.items() if is_frozen(layer)}

    @contextmanager
    def use(self) -> Iterator[None]:
        """Make the model's linear layers use the copy inside a `with` block."""
        for layer in self._layers:
            if layer not in self._forwards:
                self._forwards[layer] = self._copy(layer)
        for layer, forward in self._forwards.items():
            vars(layer)["forward"] = forward
        try:
            yield
        finally:
            for layer in self._forwards:
                del vars(layer)["forward"]

    def _copy(self, layer: Any) -> _Forward:
        if self._is_mixed:
            weight = _merged(layer).to(self._dtype)
            return partial(nn.functional.linear, weight=weight, bias=layer.bias)
        if (half := self._halves[layer]) is not None:
            updates = [(a.T, b.T * scale) for a, b, scale in lora_updates(layer)]
            if self._dtype == torch.float32:
                return partial(_from_half, layer, half, updates)
            # Not merged, since bfloat16 would round a small update of a large weight away.
            cast = [(a.to(self._dtype), b.to(self._dtype)) for a, b in updates]
            return partial(_from_bfloat16, half, layer.bias, cast)
        packed = torch.ops.mkldnn._reorder_linear_weight(_merged(layer), _TYPICAL_ROWS)
        return partial(onednn_linear, packed, layer.bias)


@torch.no_grad()
def _halved(layer: Any) -> Any:
    """Pack a layer's frozen weights in 16 bits if they were published so, or else return None.

    The arithmetic stays float32.
    """
    base = getattr(layer, "base_layer", layer)
    if not (is_frozen(base) and "fbgemm" in torch.backends.quantized.supported_engines):
        return None
    weight = base.weight
    if not weight.half().float().sub_(weight).abs_().max() <= _SMALLEST_HALF / 2:
        return None
    try:
        return torch.ops.quantized.linear_prepack_fp16(weight, base.bias)
    except (AttributeError, RuntimeError):  # not every torch and CPU has it
        return None


def _from_half(layer: Any, half: Any, updates: list[tuple[Tensor, Tensor]], x: Tensor) -> Tensor:
    """Compute `layer(x)` from the layer's 16-bit weights and its LoRA updates."""
    rows = x.flatten(end_dim=-2)
    if len(rows) >= _MANY_ROWS:
        usual: Tensor = type(layer).forward(layer, x)
        return usual
    product: Tensor = torch.ops.quantized.linear_dynamic_fp16.default(rows, half)
    for a, b in updates:
        product.addmm_(rows.mm(a), b)
    return product.view(*x.shape[:-1], -1)


def _rearranged(layer: Any) -> Any:
    """Pack a layer's frozen bfloat16 weights for oneDNN."""
    weight = getattr(layer, "base_layer", layer).weight.detach()
    return torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)


def _from_bfloat16(
    packed: Any, bias: Tensor | None, updates: list[tuple[Tensor, Tensor]], x: Tensor
) -> Tensor:
    """Compute a layer's output from its packed bfloat16 weights and its LoRA updates."""
    rows = x.flatten(end_dim=-2)
    product = onednn_linear(packed, bias, rows)
    for a, b in updates:
        product.addmm_(rows.mm(a), b)
    return product.view(*x.shape[:-1], -1)


def _merged(layer: Any) -> Tensor:
    """Return the layer's weight, with any LoRA update added."""
    weight: Tensor = layer.weight.detach()
    for a, b, scale in lora_updates(layer):
        weight = torch.addmm(weight, b, a, alpha=scale)
    return weight
