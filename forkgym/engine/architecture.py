"""Which transformers model a checkpoint is loaded as, and which of its parts read text."""

from pathlib import Path
from typing import Any

from torch import nn
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    PreTrainedConfig,
)
from transformers.modeling_layers import GradientCheckpointingLayer

from forkgym.core.errors import UsageError

NO_FOREIGN_CODE = {
    "trust_remote_code": False,
    "attn_implementation": None,
    "experts_implementation": None,
}
"""Options for building a model. The config's choice of kernels could name some to download."""

_SAME_ARCHITECTURE = {"kimi_k2": "deepseek_v3"}
"""Model types that transformers knows under another name."""
_EXPANDED = ("mxfp4", "fp8")
"""Quantised formats whose weights are expanded to plain numbers as they are loaded.

On a GPU, transformers would otherwise download kernels for them, which have no backward pass.
"""


def read_config(name: str | Path) -> Any:
    """Read the config of a folder or a hub model, without running any of the model's own code."""
    values, _ = PreTrainedConfig.get_config_dict(name)
    if same := _SAME_ARCHITECTURE.get(values.get("model_type", "")):
        del values["model_type"]
        config = AutoConfig.for_model(same, **values)
    else:
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
    if quantization_of(config) in _EXPANDED:
        config.quantization_config["dequantize"] = True
    return config


def quantization_of(config: Any) -> str | None:
    """Return the name of the format that a checkpoint's weights are quantised in, if they are."""
    method: str | None = (getattr(config, "quantization_config", None) or {}).get("quant_method")
    return method


def auto_class(config: Any) -> Any:
    """Return the class of transformers that loads this model for writing text.

    Raises:
        UsageError: If the model does not predict each token from the ones before it.
    """
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not config.is_encoder_decoder:
        return AutoModelForImageTextToText
    raise UsageError(f"A model of the type {config.model_type!r} is no causal language model.")


def is_multimodal(config: Any) -> bool:
    """Whether a config describes a text model together with other parts, such as a vision tower."""
    return "text_config" in config.sub_configs


def text_modules(model: Any) -> dict[str, nn.Module]:
    """Return by name the modules that text passes through, and so none of a vision tower's."""
    modules = dict(model.named_modules())
    if not is_multimodal(model.config):
        return modules
    used = {*model.get_decoder().modules(), *model.get_output_embeddings().modules()}
    return {name: module for name, module in modules.items() if module in used}


def layers_of(module: nn.Module) -> list[nn.Module]:
    """Return a model's transformer layers, a vision tower's included, but none inside another."""
    if isinstance(module, GradientCheckpointingLayer):
        return [module]
    return [*dict.fromkeys(layer for child in module.children() for layer in layers_of(child))]


def modules_outside_layers(model: nn.Module) -> list[nn.Module]:
    """Return the modules that are in no layer, such as the embeddings and the output layer."""
    inside = {module for layer in layers_of(model) for module in layer.modules()}
    return [module for module in model.modules() if module not in inside]


def train_all_text_weights(model: Any) -> None:
    """Mark the weights that text passes through as trained, and all others as frozen."""
    model.requires_grad_(False)
    for module in text_modules(model).values():
        module.requires_grad_()
