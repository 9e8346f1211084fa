"""A model's weights as a checkpoint has them, one at a time, however the ranks hold them."""

import copy
import json
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import peft
import torch
from huggingface_hub import split_torch_state_dict_into_shards
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor
from transformers.core_model_loading import (
    WeightConverter,
    apply_converters,
    revert_weight_conversion,
)
from transformers.modeling_utils import remove_tied_weights_from_state_dict

from forkgym.engine import slices
from forkgym.engine.adapters import as_saved
from forkgym.engine.orders import Orders
from forkgym.engine.trial_adapter import exaggerate_adapter

_FILES = 16
_FILE_BYTES = (2**26, 2**30)
"""A file's weights are in memory together. So it gets a sixteenth of them, within these limits."""


class Spec(NamedTuple):
    """A tensor of a checkpoint, without its values."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype


class WholeWeights:
    """Reads out a model's current weights, or only its adapter's if it has one.

    Names and shapes are those that `save_pretrained` writes, which differ from the model's own:
    transformers renames weights and stacks experts as it loads, and a tied weight is saved once.

    Every rank makes one. Only the first calls it, on the model's thread.

    A `dtype` is that to cast the weights to. Buffers keep their own, and so does a weight that
    transformers always keeps in float32, such as DeepSeek's router.
    """

    def __init__(self, model: Any, orders: Orders | None = None) -> None:
        """`orders` is needed if the model is sharded, to have the other ranks send their slices."""
        self._model, self._orders = model, orders
        self.is_adapter = isinstance(model, peft.PeftModel)
        self._state: dict[str, Tensor] = model.state_dict(keep_vars=True)
        self._end_trial: Callable[[], None] = lambda: None
        self._repeats_ties = False
        if orders:
            orders.register("gather", self.gather_in_step)
            orders.register("begin_trial", self._begin_trial)
            orders.register("end_trial", lambda: self._end_trial())

    def with_ties_repeated(self) -> "WholeWeights":
        """Return a reader of the same weights that gives a tied one under each of its names."""
        other = copy.copy(self)
        other._repeats_ties = True
        return other

    def specs(self, dtype: torch.dtype | None = None) -> list[Spec]:
        """Describe what `tensors` yields, in the same order. No other rank takes part."""
        empty = self._empty(dtype)
        return [Spec(name, tuple(each.shape), each.dtype) for name, each in empty.items()]

    def tensors(self, dtype: torch.dtype | None = None) -> Iterator[tuple[str, Tensor]]:
        """Yield each name with its whole, contiguous tensor, on the model's device.

        A tensor may be the model's own, so do not change it. The caller may stop at any point.
        """
        for names in self._groups():
            for name, tensor in self._converted(self.gather(names, dtype)).items():
                yield name, tensor.contiguous()

    def save(self, folder: Path, dtype: torch.dtype | None = None) -> None:
        """Write a folder that transformers, peft and vLLM can load."""
        folder.mkdir(parents=True, exist_ok=True)
        if self.is_adapter:
            (names,) = self._groups()
            # peft's default asks the hub whether the embeddings were resized, which they never are.
            options = {"state_dict": self.gather(names, dtype), "save_embedding_layers": False}
            self._model.save_pretrained(folder, **options)
        else:
            self._save_configs(folder, dtype or self._model.dtype)
            self._save_tensors(folder, dtype)
        # safetensors makes files that only their owner can read, which a server may not be.
        for file in folder.glob("*.safetensors"):
            shutil.copymode(next(folder.glob("*config.json")), file)

    def gather(self, names: Sequence[str], dtype: torch.dtype | None = None) -> dict[str, Tensor]:
        """Return whole weights by the names that the model itself has for them."""
        if self._orders and any(isinstance(self._state[name], DTensor) for name in names):
            found: dict[str, Tensor] = self._orders.give("gather", names, dtype)
            return found
        return self.gather_in_step(names, dtype)

    def exaggerate_adapter(self) -> Callable[[], None]:
        """Turn the adapter into the trial adapter. Returns a function that restores it."""
        if not (orders := self._orders):
            return exaggerate_adapter(self._model)
        orders.give("begin_trial")
        return lambda: orders.give("end_trial")

    def _begin_trial(self) -> None:
        self._end_trial = exaggerate_adapter(self._model)

    @torch.no_grad()
    def gather_in_step(
        self, names: Sequence[str], dtype: torch.dtype | None = None
    ) -> dict[str, Tensor]:
        """Like `gather`, but every rank calls it at the same time, and gets the weights."""
        found, counts = {}, {}
        for name in names:
            tensor = self._state[name]
            if isinstance(tensor, DTensor):
                counts[name] = tensor.shape[0]
                tensor = tensor.to_local()
            found[name] = tensor.detach().to(self._dtype_of(name, dtype))
        wholes = slices.gathered([found[name] for name in counts], [*counts.values()])
        return found | dict(zip(counts, wholes, strict=True))

    def _dtype_of(self, name: str, wanted: torch.dtype | None) -> torch.dtype:
        tensor = self._state[name]
        if wanted is None or not isinstance(tensor, torch.nn.Parameter):
            return tensor.dtype
        exact = self._model._keep_in_fp32_modules_strict or ()
        return tensor.dtype if any(re.search(pattern, name) for pattern in exact) else wanted

    def _groups(self) -> list[list[str]]:
        """List the model's names of what is saved, with those together that are converted so."""
        if self.is_adapter:
            return [[name for name, each in self._model.named_parameters() if each.requires_grad]]
        ignored = self._model._keys_to_ignore_on_save or ()
        # transformers finds tied weights by their storage, which a sharded tensor does not show.
        marks = {id(tensor): torch.empty(1) for tensor in self._state.values()}
        saved = {name: marks[id(each)] for name, each in self._state.items() if name not in ignored}
        conversions = getattr(self._model, "_weight_conversions", None) or []
        undoing = [each.reverse_transform() for each in reversed(conversions)]
        converters = [each for each in undoing if isinstance(each, WeightConverter)]
        if not self._repeats_ties:
            saved = remove_tied_weights_from_state_dict(saved, self._model)
        groups = defaultdict(list)
        for name in saved:
            target, _ = apply_converters(name, converters)
            groups[target].append(name)
        return [*groups.values()]

    def _converted(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turn some of the model's weights into the checkpoint's."""
        if self.is_adapter:
            return as_saved(self._model, state)
        converted: dict[str, Tensor] = revert_weight_conversion(self._model, state)
        return converted

    def _empty(self, dtype: torch.dtype | None) -> dict[str, Tensor]:
        """Return all of the checkpoint's tensors on the meta device, where they take no memory."""

        def empty(name: str) -> Tensor:
            shape = self._state[name].shape
            return torch.empty(shape, dtype=self._dtype_of(name, dtype), device="meta")

        found: dict[str, Tensor] = {}
        for names in self._groups():
            found |= self._converted({name: empty(name) for name in names})
        return found

    def _save_configs(self, folder: Path, dtype: torch.dtype) -> None:
        config = copy.deepcopy(self._model.config)
        config.architectures = [type(self._model).__name__]
        for part in (config, *(getattr(config, name) for name in config.sub_configs)):
            if part is not None:
                part.dtype = dtype
        config.save_pretrained(folder)
        if self._model.can_generate():
            self._model.generation_config.save_pretrained(folder)

    def _save_tensors(self, folder: Path, dtype: torch.dtype | None) -> None:
        empty = self._empty(dtype)
        least, most = _FILE_BYTES
        share = sum(tensor.nbytes for tensor in empty.values()) // _FILES
        split = split_torch_state_dict_into_shards(
            empty, max_shard_size=min(most, max(least, share))
        )
        waiting: dict[str, dict[str, Tensor]] = defaultdict(dict)
        for name, tensor in self.tensors(dtype):
            file = split.tensor_to_filename[name]
            waiting[file][name] = tensor.to("cpu", copy=self._repeats_ties)  # a file shares nothing
            if len(waiting[file]) == len(split.filename_to_tensors[file]):
                save_file(waiting.pop(file), folder / file, metadata={"format": "pt"})
        assert not waiting, "some weights were planned and never came"
        if split.is_sharded:
            index = {"metadata": split.metadata, "weight_map": split.tensor_to_filename}
            (folder / "model.safetensors.index.json").write_text(json.dumps(index), "utf-8")
