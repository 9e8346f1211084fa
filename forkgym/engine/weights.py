"""Load and save weights, in the folders that plain transformers and peft read."""

import copy
import logging
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch.distributed.tensor import DTensor
from transformers.utils import logging as hf_logging

from forkgym.core.errors import UsageError
from forkgym.core.garbage import watch_model
from forkgym.core.model_folders import adapter_config, base_of, loading
from forkgym.engine import slices
from forkgym.engine.adapters import TextPartAdapter, add_lora, is_text_part, load_lora, read_adapter
from forkgym.engine.architecture import (
    NO_FOREIGN_CODE,
    auto_class,
    read_config,
    train_all_text_weights,
)
from forkgym.engine.descent import Descent
from forkgym.engine.devices import device_of
from forkgym.engine.learner import PackedLearner
from forkgym.engine.linear import fuse_lora
from forkgym.engine.precision import compute_dtype
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.sliced_loading import SliceStore, is_plain_adapter
from forkgym.engine.whole_weights import WholeWeights

log = logging.getLogger(__name__)

_OPTIMIZER = "optimizer.safetensors"
_SHARD = "optimizer-{}-of-{}.safetensors"
_CRITIC = "critic.safetensors"
_ADAMS_STATE = ("step", "exp_avg", "exp_avg_sq")


def load_model(
    name: str,
    compute: Compute,
    learning: Learning | None = None,
    seed: int = 0,
    resumed: Path | None = None,
    store: SliceStore | None = None,
) -> Any:
    """Load a model, or an adapter on its base model, onto the device that `compute` names.

    With `learning`, the model is ready to train: all its weights if `lora_rank` is 0, and otherwise
    a LoRA adapter. `seed` initialises a new adapter. A vision or audio tower is never trained.

    `resumed` is a checkpoint that will be restored into the model. If it has trained layers that a
    new adapter leaves out, the adapter is the checkpoint's own.

    With a `store`, this rank keeps only its slices, there, and the model has stand-ins.
    """
    device = device_of(compute.device)
    full = learning is not None and not learning.lora_rank
    base = base_of(name)
    early_store = store
    if store and base != name:
        with loading(name):
            if not is_plain_adapter(name):
                log.warning("For the adapter %s, each rank must first load the whole model.", name)
                early_store = None
    with loading(base):
        config = read_config(base)
        dtype = torch.float32  # for trained weights, since bfloat16 rounds small updates away
        if not full:
            dtype = compute_dtype(compute.dtype, device, config)
        model = _pretrained(base, dtype, early_store)
    if base != name:
        with loading(name):
            model = load_lora(model, name, config, is_trainable=learning is not None)
        if full:
            model = early_store.merge_adapter(model) if early_store else model.merge_and_unload()
    elif learning and not full:
        model = add_lora(model, learning, seed)
        if resumed:
            model = _with_layers_of(resumed, model, config)
    if full:
        train_all_text_weights(model)
    if isinstance(model, peft.PeftModel) and is_text_part(model, config):
        model.__class__ = TextPartAdapter
    if store:
        store.finish(model)
    fuse_lora(model.to(device))
    watch_model(model, sum(weight.nbytes for weight in model.parameters()))
    return model


def _with_layers_of(checkpoint: Path, model: Any, config: Any) -> Any:
    """The model with the checkpoint's own adapter, if that trained layers that a new one lacks."""
    if not adapter_config(str(checkpoint)) or is_text_part(model, config):
        return model
    with _reading(checkpoint):
        if not _trained_elsewhere(model, read_adapter(model, checkpoint)):
            return model
        return load_lora(model.unload(), str(checkpoint), config, is_trainable=True)


def _pretrained(name: str | Path, dtype: torch.dtype, store: SliceStore | None = None) -> Any:
    """Load a transformers model without running any of its folder's code."""
    config = read_config(name)
    with _no_bars_in_logs(), store.loading() if store else nullcontext():
        loaded: Any = auto_class(config).from_pretrained(
            name, config=config, dtype=dtype, output_loading_info=True, **NO_FOREIGN_CODE
        )
    model, found = loaded
    if missing := found["missing_keys"]:  # transformers would make them up at random
        raise KeyError(f"it lacks the weight {min(missing)}")
    return model


def twin(model: Any, seed: int, *, frozen_attention: bool = False) -> Any:
    """Make a second model that has its own adapter, and shares all other weights with `model`.

    The adapter starts as a copy of the original's, if that has one. With `frozen_attention`, the
    adapter's weights in attention layers are not trained.
    """
    has_adapter = isinstance(model, peft.PeftModel)
    shared = {
        id(weight): torch.nn.Parameter(weight.data, requires_grad=False)
        for weight in model.parameters()
        if not (has_adapter and weight.requires_grad)
    }
    made = copy.deepcopy(model, shared)
    if not has_adapter:
        fuse_lora(made := add_lora(made, Learning(), seed))
    for name, weight in made.named_parameters():
        if frozen_attention and ("attn" in name or "attention" in name):
            weight.requires_grad_(False)
    return made


@contextmanager
def _no_bars_in_logs() -> Iterator[None]:
    """Hide transformers' progress bars if there is no terminal, where it would still draw them."""
    hide = hf_logging.is_progress_bar_enabled() and not sys.stderr.isatty()
    if hide:
        hf_logging.disable_progress_bar()
    try:
        yield
    finally:
        if hide:
            hf_logging.enable_progress_bar()


def save_weights(model: Any, folder: Path) -> None:
    """Save a model, or only its adapter if it has one, for transformers or peft to load."""
    WholeWeights(model).save(folder)


def save_learner(learner: PackedLearner, folder: Path) -> None:
    """Save a learner's weights and its optimiser's state into a checkpoint's folder."""
    save_weights(learner.network.model, folder)
    save_moments(learner, folder)


def restore_learner(learner: PackedLearner, folder: Path, version: int) -> None:
    """Load what `save_learner` saved, and set the weights' version."""
    restore_weights(learner.network.model, folder)
    restore_moments(learner, folder)
    learner.network.version = version


def restore_weights(model: Any, folder: Path) -> None:
    """Load what `save_weights` saved into a model. Raises `UsageError` if the folder is damaged."""
    with _reading(folder):
        if isinstance(model, peft.PeftModel):
            saved = read_adapter(model, folder)
            own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
            if trained := _trained_elsewhere(model, saved):
                raise KeyError(f"it has trained {trained[0]}, which the model does not adapt")
            if missing := own.keys() - saved.keys():  # peft would leave them as they are
                raise KeyError(f"it lacks the weight {min(missing)}")
            peft.set_peft_model_state_dict(model, _sharded_as(own, saved, {}))
        else:
            own = model.state_dict()
            is_sharded = any(isinstance(weight, DTensor) for weight in own.values())
            store = SliceStore(model.device) if is_sharded else None
            saved = _pretrained(folder, torch.float32, store).state_dict(keep_vars=True)
            model.load_state_dict(_sharded_as(own, saved, store.rows if store else {}))


def _sharded_as(
    own: dict[str, torch.Tensor],
    saved: dict[str, torch.Tensor],
    sliced: dict[torch.Tensor, torch.Tensor],
) -> dict[str, torch.Tensor]:
    """Shard the saved weights whose namesakes in `own` are. `sliced` has the stand-ins' rows."""
    found = dict(saved)
    for name, weight in saved.items():
        if isinstance(parameter := own.get(name), DTensor):
            rows = sliced.get(weight, weight.detach()[slices.own_rows(len(weight))])
            found[name] = slices.sharded_like(parameter, rows)
    return found


def _trained_elsewhere(model: Any, saved: dict[str, torch.Tensor]) -> list[str]:
    """The names of a saved adapter's trained weights for which a peft model has no place."""
    own = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    # A layer's adapter changes nothing while its B is zero, as on a vision tower.
    others = sorted(name for name in saved.keys() - own.keys() if "lora_B" in name)
    return [name for name in others if saved[name].any()]


def save_moments(learner: PackedLearner, folder: Path) -> None:
    """Save the optimiser's state. Where the weights are sharded, each rank writes its own rows."""
    team, moments = learner.team, learner.moments()
    if team.is_sharded:
        own = {k: getattr(value, "to_local", lambda v=value: v)() for k, value in moments.items()}
        save_file(own, folder / _SHARD.format(team.rank, team.size))
    elif not team.rank:
        save_file(moments, folder / _OPTIMIZER)


def restore_moments(learner: PackedLearner, folder: Path) -> None:
    """Load this rank's part of the optimiser's state, however many ranks saved it."""

    def read(label: str) -> torch.Tensor:
        parts = [file.get_slice(label) for file in files]
        if not parts[0].get_shape():  # the number of steps
            steps: torch.Tensor = files[0].get_tensor(label)
            return steps
        parameter = learner.parameters[label.rsplit(":", 1)[0]]
        if isinstance(parameter, DTensor):
            return slices.sharded_like(parameter, _rows(parts, slices.own_rows(len(parameter))))
        return _rows(parts, slice(0, len(parameter)))

    with _reading(folder), ExitStack() as stack:
        count = len([*folder.glob(_SHARD.format("*", "*"))])
        names = [_SHARD.format(rank, count) for rank in range(count)] or [_OPTIMIZER]
        # A mapped file would count as this process's memory until it is closed.
        files: list[Any] = [
            stack.enter_context(safe_open(folder / name, "pt", backend="pread")) for name in names
        ]
        learner.load_moments((label, read(label)) for label in files[0].keys())  # noqa: SIM118


def _rows(parts: Sequence[Any], wanted: slice) -> torch.Tensor:
    """Read some rows of a tensor whose rows are spread over safetensors' `parts`, in order."""
    found, offset = [torch.empty(0, *parts[0].get_shape()[1:])], 0
    for part in parts:
        count = part.get_shape()[0]
        start, stop = max(0, wanted.start - offset), min(count, wanted.stop - offset)
        if start < stop:
            found.append(part[start:stop])
        offset += count
    if offset < wanted.stop:
        raise ValueError("the optimiser's state lacks some rows")
    return torch.cat(found)


def save_critic(critic: Descent, folder: Path) -> None:
    """Save a critic's trained weights, any target network and its optimiser's state in one file."""
    save_file(_tensors(critic) | critic.moments(), folder / _CRITIC)


def restore_critic(critic: Descent, folder: Path) -> None:
    """Load what `save_critic` saved. Raises `UsageError` if the file is damaged."""
    with _reading(folder):
        stored = load_file(folder / _CRITIC)
        for name, tensor in _tensors(critic).items():
            tensor.copy_(stored.pop(name))
        # Weights that were never trained, as on a vision tower, may be left beside the moments.
        moments = {k: v for k, v in stored.items() if k.rsplit(":", 1)[-1] in _ADAMS_STATE}
        critic.load_moments(moments.items())


def _tensors(critic: Descent) -> dict[str, torch.Tensor]:
    own = {name: parameter.detach() for name, parameter in critic.parameters.items()}
    slow = zip(own, getattr(critic, "slow", ()), strict=False)
    return own | {f"{name}:slow": tensor for name, tensor in slow}


@contextmanager
def _reading(folder: Path) -> Iterator[None]:
    """Turn a failure to read a checkpoint into a `UsageError` that says how to go on."""
    try:
        yield
    except (OSError, RuntimeError, KeyError, ValueError, SafetensorError) as error:
        raise UsageError(
            f"The checkpoint {folder} is damaged ({str(error).splitlines()[0]}). Move it away to "
            "resume from the one before it."
        ) from None
