"""Say what training would make of a model, from its config alone and without its weights."""

from dataclasses import dataclass
from typing import Any

import peft
import torch
from transformers.quantizers.auto import get_hf_quantizer

from forkgym.core.errors import UsageError
from forkgym.core.model_folders import adapter_config, base_of, loading
from forkgym.engine import memory
from forkgym.engine.adapters import add_lora
from forkgym.engine.architecture import (
    NO_FOREIGN_CODE,
    auto_class,
    is_multimodal,
    layers_of,
    quantization_of,
    read_config,
    train_all_text_weights,
)
from forkgym.engine.model_runner import ModelRunner
from forkgym.engine.probes import structural_obstacle
from forkgym.engine.settings import Learning


@dataclass(frozen=True, kw_only=True)
class ModelReport:
    """What `report_on` found. If the model cannot be built at all, only `refusal` is set."""

    architecture: str = ""
    """The transformers class that the model is loaded as."""
    is_multimodal: bool = False
    """Whether the checkpoint also sees or hears. Only its text model is trained."""
    quantization: str | None = None
    """The format that its weights are quantised in."""
    parameters: int = 0
    """How many numbers the loaded model has."""
    trained_parameters: int = 0
    outer_parameters: int = 0
    """How many are in no layer: mostly the embeddings and the output layer."""
    layer_parameters: int = 0
    """How many the largest layer has."""
    adapted_layers: tuple[str, ...] = ()
    """The last part of the name of each kind of layer with an adapter. Empty for full weights."""
    attention_heads: int = 0
    key_value_bytes: int = 0
    """What one token's keys and values take in 16 bits, if every layer keeps them."""
    max_context: int | None = None
    packs: bool | None = None
    """Whether shared prefixes can be computed once, or None if only the weights can tell. Training
    also compares packed log-probabilities with plain ones, and does not pack if they differ."""
    packing_obstacle: str | None = None
    """Why the model does not pack, as in "it has linear_attention layers"."""
    refusal: str | None = None
    """The error with which training would stop as it loads the model."""


def report_on(name: str, learning: Learning | None = None) -> ModelReport:
    """Build a model without weights, set it up as training does, and report the result.

    Args:
        name: A model's folder or Hugging Face id, or an adapter's folder. Only configs are read.
        learning: The `[learner]` settings, by default those of a run that gives none.

    Example:
        >>> report_on("Qwen/Qwen3-0.6B").packs
        True
    """
    learning, base = learning or Learning(), base_of(name)
    try:
        with loading(base):
            config = read_config(base)
            quantization = quantization_of(config)
            get_hf_quantizer(config, None, None, True, {})  # raises if a package for it is missing
            model = _without_weights(config)
    except UsageError as error:
        return ModelReport(refusal=str(error))

    runner = ModelRunner(model, attention="blocks", dtype=None)
    packs, obstacle = _packing(runner)
    parameters = sum(weight.numel() for weight in model.parameters())
    layers = [sum(weight.numel() for weight in each.parameters()) for each in layers_of(model)]
    refusal = None
    try:
        _prepare_to_train(model, name, learning)
    except UsageError as error:
        refusal = str(error)
        model.requires_grad_(False)
    adapted = (path for path, layer in model.named_modules() if hasattr(layer, "lora_A"))
    return ModelReport(
        architecture=type(model).__name__,
        is_multimodal=is_multimodal(config),
        quantization=quantization,
        parameters=parameters,
        trained_parameters=sum(each.numel() for each in model.parameters() if each.requires_grad),
        outer_parameters=parameters - sum(layers),
        layer_parameters=max(layers, default=0),
        adapted_layers=tuple(sorted({path.rpartition(".")[2] for path in adapted})),
        attention_heads=memory.attention_heads(runner.config),
        key_value_bytes=memory.key_value_bytes(runner),
        max_context=runner.max_context,
        packs=packs,
        packing_obstacle=obstacle,
        refusal=refusal,
    )


def _without_weights(config: Any) -> Any:
    """Build a model on the meta device, whose tensors have shapes but no values."""
    with torch.device("meta"):
        # On the meta device, the product for a mixture's experts exists only in bfloat16.
        return auto_class(config).from_config(config, dtype=torch.bfloat16, **NO_FOREIGN_CODE)


def _packing(runner: ModelRunner) -> tuple[bool | None, str | None]:
    """Return `ModelReport.packs` and `ModelReport.packing_obstacle`."""
    try:
        obstacle = structural_obstacle(runner)
    except Exception:  # a model that branches on a tensor's value cannot run without weights
        return None, None
    return obstacle is None, obstacle


def _prepare_to_train(model: Any, name: str, learning: Learning) -> None:
    """Add the adapter to a model in place, or mark its own weights as trained."""
    with torch.device("meta"):
        if not learning.lora_rank:
            train_all_text_weights(model)
        elif adapter_config(name):
            with loading(name):
                stored = peft.PeftConfig.from_pretrained(name)
                stored.inference_mode = False
                peft.get_peft_model(model, stored)
        else:
            add_lora(model, learning, seed=0)
