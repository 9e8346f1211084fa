"""Faster linear layers, with the same results."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

HAS_ONEDNN = hasattr(torch.ops.mkldnn, "_reorder_linear_weight")
_ONEDNN_IS_FASTER = HAS_ONEDNN and torch.backends.cpu.get_cpu_capability() == "AVX512"
"""Whether to use oneDNN, which beats torch's default on an AMD CPU with AVX-512, and loses to it on
one without."""
_MANY_ROWS = 64


class _Frozen(torch.autograd.Function):
    """A matrix product with frozen weights, computed by oneDNN."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Apply the linear layer to `rows`."""
        ctx.weight = weight
        return onednn_linear(weight, bias, rows)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Return the gradient for the rows. The weights and the bias get none."""
        return onednn_linear(ctx.weight.T, None, gradient), None, None


_frozen: Callable[..., Tensor] = _Frozen.apply


def apply_linear(layer: Any, rows: Tensor) -> Tensor:
    """Compute `layer(rows)`, through oneDNN where that is faster."""
    product: Tensor
    if len(rows) >= _MANY_ROWS and _suits_onednn(layer, rows):
        product = _frozen(rows, layer.weight, layer.bias)
    else:
        product = layer(rows)
    return product


def _suits_onednn(layer: Any, rows: Tensor) -> bool:
    if not (_ONEDNN_IS_FASTER and rows.is_cpu and type(layer) is nn.Linear):
        return False
    if rows.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return False  # FSDP may take a layer's weights away between the passes
    return is_frozen(layer)


def is_frozen(module: nn.Module) -> bool:
    """Whether none of a module's parameters is trained."""
    return not any(weight.requires_grad for weight in module.parameters())


class _FusedLora(lora.Linear):
    """A LoRA layer that adds its update in place to the base layer's product.

    That saves three passes over the product. In bfloat16 the adapter's small matrices are cast
    down, whereas peft casts the activations up.
    """

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        """Apply the layer, through peft's code in training mode or with adapters off or merged."""
        if self.disable_adapters or self.merged or self.training:
            return super().forward(x, *args, **kwargs)
        rows = x.reshape(-1, x.shape[-1])
        product = apply_linear(self.base_layer, rows)
        for a, b, scale in lora_updates(self):
            product.addmm_(rows @ a.T.to(rows.dtype), b.T.to(product.dtype), alpha=scale)
        return product.view(*x.shape[:-1], -1)


def fuse_lora(model: Any) -> None:
    """Switch a model's plain LoRA layers to the faster `_FusedLora`, in place."""
    for layer in linear_layers(model):
        if isinstance(layer, lora.Linear):
            layer.__class__ = _FusedLora


def lora_updates(layer: Any) -> Iterator[tuple[Tensor, Tensor, float]]:
    """Yield the matrices A and B and the scale of each of a layer's active LoRA adapters."""
    for name in getattr(layer, "active_adapters", ()):
        if name in layer.lora_A:
            yield layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name]


def linear_layers(module: Any) -> Iterator[Any]:
    """Yield the plain linear and plain LoRA layers in a module, which are safe to speed up."""
    if type(module) in (lora.Linear, _FusedLora):
        plain = not (module.lora_variant or any(module.lora_bias.values()) or module.merged)
        if plain and type(module.base_layer) is nn.Linear:
            yield module
    elif type(module) is nn.Linear and "forward" not in vars(module):
        yield module
    else:
        for child in module.children():
            yield from linear_layers(child)


def onednn_linear(weight: Tensor, bias: Tensor | None, rows: Tensor) -> Tensor:
    """Compute `rows @ weight.T + bias` with oneDNN."""
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product
