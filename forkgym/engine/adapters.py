"""Put a LoRA adapter on a model, on layers and under names that vLLM can serve it with."""

import re
from pathlib import Path
from typing import Any

import peft
import torch
from safetensors.torch import load, load_file, save_file
from torch import nn
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from transformers.pytorch_utils import Conv1D

from forkgym.core.errors import UsageError
from forkgym.engine.architecture import is_multimodal, text_modules
from forkgym.engine.settings import Learning

_FILE = "adapter_model.safetensors"
_PRODUCTS = ("FalconLinear",)
"""Subclasses of `Linear` that only multiply. Others do more, as a router that chooses experts."""
_MAMBAS = ("mamba", "mamba2", "falcon_mamba", "falcon_h1", "nemotron_h")
"""Model types whose kernels read the weights of `out_proj` directly, and so skip an adapter."""
_PEFT_PREFIX = "base_model.model."
_IN_TEXT_MODEL = "model."
_IN_WHOLE_MODEL = "model.language_model."


def add_lora(model: Any, learning: Learning, seed: int) -> Any:
    """Wrap a model in a new adapter, whose first weights depend only on `seed`.

    Raises:
        UsageError: If a name in `learning.lora_modules` matches no layer that can be adapted.
    """
    allowed = _allowed_modules(model)
    # peft is content if any one name matches, which would let a misspelt one go untrained.
    for wanted in learning.lora_modules:
        if not any(_matches(name, wanted) for name in allowed):
            raise UsageError(
                f"learner.lora_modules: the model has no module named {wanted!r} that can take an "
                "adapter."
            )
    targets = list(learning.lora_modules) or _default_targets(model, allowed)
    excluded = [
        name
        for name, _ in model.named_modules()
        if name not in allowed and any(_matches(name, target) for target in targets)
    ]
    config = peft.LoraConfig(
        r=learning.lora_rank,
        lora_alpha=learning.lora_alpha or 2 * learning.lora_rank,  # type: ignore[arg-type]
        target_modules=targets,
        exclude_modules=excluded or None,
        task_type="CAUSAL_LM",
    )
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        try:
            return peft.get_peft_model(model, config)
        except ValueError as error:
            raise UsageError(f"LoRA cannot be added to this model: {error}") from None


def _matches(name: str, target: str) -> bool:
    """Whether peft takes the module `name` to be meant by `target`, which is the end of a name."""
    return f".{name}".endswith(f".{target}")


def _allowed_modules(model: Any) -> dict[str, nn.Module]:
    """Return by name the modules on which an adapter would work as it should."""
    allowed = text_modules(model)
    for name, module in list(allowed.items()):
        is_subclass = isinstance(module, nn.Linear) and type(module) is not nn.Linear
        if is_subclass and type(module).__name__ not in _PRODUCTS:
            del allowed[name]
        # Some layers of Gemma 4 use their keys as values. vLLM would adapt them only as keys.
        if getattr(module, "use_alternative_attention", False):
            allowed.pop(f"{name}.k_proj", None)
    return allowed


def _default_targets(model: Any, allowed: dict[str, nn.Module]) -> list[str]:
    """Name every linear layer but the output layer and those whose weights are read directly."""
    # vLLM folds `kv_b_proj` into latent attention when it starts, and decodes without its adapter.
    skipped = {"kv_b_proj"}
    if model.config.model_type in _MAMBAS:
        skipped.add("out_proj")
    output_layer = model.get_output_embeddings()
    paths = [
        name.split(".")
        for name, module in allowed.items()
        if isinstance(module, nn.Linear | Conv1D) and module is not output_layer
    ]
    # A layer's routed experts are one stacked tensor, which vLLM cannot load peft's adapter for.
    # peft takes a bare `down_proj` to mean that tensor too, but not `mlp.down_proj`.
    parts = 2 if has_stacked_experts(model) else 1
    return sorted({".".join(path[-parts:]) for path in paths if path[-1] not in skipped})


def has_stacked_experts(model: Any) -> bool:
    """Whether a model is a mixture whose routed experts are one tensor in each layer."""
    return any("experts" in name and each.dim() == 3 for name, each in model.named_parameters())


def load_lora(model: Any, folder: str, checkpoint_config: Any, *, is_trainable: bool) -> Any:
    """Wrap a model in a saved adapter. It is an error if any weight is missing or left over."""
    is_part = is_text_part(model, checkpoint_config)
    return peft.PeftModel.from_pretrained(
        model,
        folder,
        is_trainable=is_trainable,
        torch_device="cpu",  # peft would read it onto the first accelerator, whatever the model's
        strict_adapter_check="error",
        key_mapping={f"^{re.escape(_IN_WHOLE_MODEL)}": _IN_TEXT_MODEL} if is_part else None,
    )


def read_adapter(model: Any, folder: Path) -> dict[str, torch.Tensor]:
    """Read a saved adapter's weights, under the names that the peft model `model` has for them."""
    saved = load_file(folder / _FILE)
    if not isinstance(model, TextPartAdapter):
        return saved
    return {_moved(name, _IN_WHOLE_MODEL, _IN_TEXT_MODEL): each for name, each in saved.items()}


def is_text_part(model: Any, checkpoint_config: Any) -> bool:
    """Whether transformers took the model out of a multimodal checkpoint, and renamed its weights.

    It does so for Qwen3.5, where it drops `language_model` from every name.
    """
    changes = get_checkpoint_conversion_mapping(model.config.model_type) or []
    dropped = [getattr(change, "prefix_to_remove", None) for change in changes]
    return is_multimodal(checkpoint_config) and "language_model" in dropped


class TextPartAdapter(peft.PeftModelForCausalLM):
    """An adapter on a model for which `is_text_part` holds. It saves each weight under two names.

    peft looks for the text model's names, and vLLM for the checkpoint's. Each of them skips the
    names that it does not know, and would go on with the base model if it found no others.
    """

    def save_pretrained(self, save_directory: Any, *args: Any, **kwargs: Any) -> None:
        """Save the adapter as peft does, and add a copy of each weight for vLLM."""
        super().save_pretrained(save_directory, *args, **kwargs)
        file = Path(save_directory, _FILE)
        save_file(_under_both_names(load(file.read_bytes())), file, metadata={"format": "pt"})


def as_saved(model: Any, state: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Return a peft model's adapter weights `state` under the names that its saved file has."""
    own: dict[str, torch.Tensor] = peft.get_peft_model_state_dict(
        model, state, save_embedding_layers=False
    )
    return _under_both_names(own) if isinstance(model, TextPartAdapter) else own


def _under_both_names(own: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return own | {_moved(k, _IN_TEXT_MODEL, _IN_WHOLE_MODEL): v.clone() for k, v in own.items()}


def _moved(name: str, old: str, new: str) -> str:
    """Rename a saved adapter's weight, if its module's name begins with `old`."""
    return name.replace(_PEFT_PREFIX + old, _PEFT_PREFIX + new, 1)
