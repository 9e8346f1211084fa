"""The settings that the recipe `auto` fits to the model, where the user gives none."""

from typing import Any

from forkgym.algos.recipes import AUTO
from forkgym.core.errors import require
from forkgym.core.model_folders import base_of, loading
from forkgym.harness.config.schema import TrainConfig

_SMALL_WIDTH = 1024
"""Models with fewer hidden units do not reason, and their replies may never end."""
_RATE_TIMES_WIDTH = 0.5
"""Adam moves each weight by about the learning rate, so a layer's output moves by that times its
width. The rate that suits a width is therefore this constant divided by it (arXiv 2203.03466)."""


def with_auto_defaults(config: TrainConfig) -> TrainConfig:
    """The config with `auto`'s value for each setting that it leaves unset."""
    if config.algo != AUTO:
        return config
    width = _width_of(config.model)
    defaults: dict[str, Any] = {
        "tasks_per_step": 8,
        "concurrency": 128,
        "patience": 5,
        "replay": {"trees": 6},
        "validation": {"end_on_best": True},
    }
    if not config.epochs:
        defaults["steps"] = 40
    if config.learner.lora_rank:
        rate = min(_RATE_TIMES_WIDTH / width, 1e-3)
        defaults["learner"] = {"lr": float(f"{rate:.1g}")}  # one digit, as a user would write it
    if width < _SMALL_WIDTH and config.context.strategy == "full":  # others have checked their room
        defaults["sampling"] = {"max_tokens": 256}
    filled: TrainConfig = _filled(config, defaults)
    return filled


def _filled(settings: Any, defaults: dict[str, Any]) -> Any:
    update = {}
    for name, value in defaults.items():
        if isinstance(value, dict):
            update[name] = _filled(getattr(settings, name), value)
        elif name not in settings.model_fields_set:
            update[name] = value
    return settings.model_copy(update=update)


def _width_of(model: str) -> int:
    require("train", "Training", "torch", "transformers", "peft")
    from forkgym.engine.architecture import read_config

    with loading(model):
        described = read_config(base_of(model))
    return int(described.get_text_config().hidden_size)
