"""Load a model so that this rank only ever has its slice of each large weight.

transformers still reads, renames, stacks and expands the weights, one at a time. Each is cut down
as it enters the model, where a *stand-in* takes its place: a tensor of the weight's shape that
repeats a few numbers, and so takes no memory. peft can build its adapter around such a model.
"""

import os
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from forkgym.core.model_folders import adapter_config
from forkgym.engine import slices

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"
"""Without this variable, transformers' threads read all weights ahead."""
_SAMPLED_ROWS = 64


class SliceStore:
    """This rank's slices of one model's weights, for which the model has stand-ins."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.rows: dict[Tensor, Tensor] = {}
        """The slice for each parameter that is a stand-in."""

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Slice each matrix that transformers loads inside a `with` block."""
        thread = threading.get_ident()

        def on_entry(module: nn.Module, name: str, weight: nn.Parameter) -> None:
            is_loaded = getattr(weight, "_is_hf_initialized", False)
            if is_loaded and threading.get_ident() == thread:
                self._slice(weight)

        was_set = _ONE_AT_A_TIME in os.environ
        os.environ.setdefault(_ONE_AT_A_TIME, "1")
        try:
            with register_module_parameter_registration_hook(on_entry):
                yield
        finally:
            if not was_set:
                del os.environ[_ONE_AT_A_TIME]

    def merge_adapter(self, model: Any) -> Any:
        """Do what peft's `merge_and_unload` does, one layer at a time, for a plain adapter."""
        for layer in model.modules():
            if isinstance(layer, BaseTunerLayer) and isinstance(layer, nn.Module):
                widened = self.widen(layer.parameters())
                layer.merge()
                for weight in widened:
                    self._slice(weight)
        return model.unload()

    def finish(self, model: Any) -> None:
        """Slice any matrix that is still whole, but for an adapter's, and blank all stand-ins."""
        has_adapter = isinstance(model, peft.PeftModel)
        for weight in model.parameters():
            if not (has_adapter and weight.requires_grad):
                self._slice(weight)
        # The checkpoint may have had a second copy of a tied weight.
        self.rows = {each: self.rows[each] for each in model.parameters() if each in self.rows}
        for tensor in (*model.parameters(), *model.buffers()):
            if tensor in self.rows:
                tensor.data = blank_like(tensor)
            else:  # a view of a mapped file would keep all of it mapped
                tensor.data = tensor.data.clone()

    def gather(self, weights: Sequence[Tensor]) -> list[Tensor]:
        """Return the whole weights for some stand-ins. All ranks must call this together."""
        return slices.gathered([self.rows[each] for each in weights], [*map(len, weights)])

    def make_whole(self, weights: Iterable[Tensor]) -> None:
        """Turn stand-ins into whole weights for good. All ranks must call this together."""
        for weight in weights:
            if weight in self.rows:
                (weight.data,) = self.gather([weight])
                del self.rows[weight]

    def widen(self, weights: Iterable[Tensor]) -> list[Tensor]:
        """Turn stand-ins into ordinary tensors that are right only in this rank's rows.

        Returns those of `weights` that were stand-ins.
        """
        widened = [weight for weight in weights if weight in self.rows]
        for weight in widened:
            wide = torch.empty(weight.shape, dtype=weight.dtype, device=self._device)
            wide[slices.own_rows(len(weight))] = self.rows.pop(weight)
            weight.data = wide
        return widened

    def _slice(self, weight: Tensor) -> None:
        if weight in self.rows or weight.dim() < 2 or not weight.is_floating_point():
            return
        whole = weight.data
        own = whole[slices.own_rows(len(whole))]
        self.rows[weight] = own.to(self._device, copy=True, memory_format=torch.contiguous_format)
        # If a checkpoint has both of two tied weights, transformers ties them only if they are
        # equal. So a stand-in repeats the sum of some of its weight's rows.
        sample = whole[:: max(1, len(whole) // _SAMPLED_ROWS)].flatten(0, -2)
        weight.data = sample.sum(0).to(self._device).expand(whole.shape)


def blank_like(weight: Tensor) -> Tensor:
    """Make a stand-in that is all NaN, so that using it by mistake cannot go unnoticed."""
    value = torch.nan if weight.is_floating_point() else 0
    return torch.full((), value, dtype=weight.dtype, device=weight.device).expand(weight.shape)


def is_plain_adapter(folder: str) -> bool:
    """Whether peft can load and merge a saved adapter without reading the model's own weights."""
    file = Path(folder, "adapter_model.safetensors")
    start = adapter_config(folder).get("init_lora_weights", True)
    if start not in (True, False, "gaussian") or not file.is_file():
        return False
    with safe_open(file, "pt") as saved:
        names = list(saved.keys())
    is_lora = all(name.endswith((".lora_A.weight", ".lora_B.weight")) for name in names)
    # An output layer may be tied to the embeddings, which peft handles as it merges.
    return is_lora and not any("lm_head" in name for name in names)
