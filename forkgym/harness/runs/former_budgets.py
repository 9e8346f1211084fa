"""A run that was begun when the budgets' default was 256 tokens resumes with the same command."""

import logging
from typing import Any, TypeVar

from forkgym.algos.recipes import AUTO
from forkgym.core.errors import UsageError
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.runs.folder import StoredRun

log = logging.getLogger(__name__)

C = TypeVar("C", bound=RunConfig)
_FORMER_DEFAULT = 256


def with_former_budgets(config: C) -> C:
    """The config with each budget of 256 tokens that its folder's run has, and it leaves unset."""
    if config.out is None:
        return config
    try:
        stored = StoredRun.open(config.out).config
    except UsageError:  # there is no run yet, or resuming it will say what is wrong
        return config

    def was_former(section: str, key: str) -> bool:
        own = stored.get(section)
        return isinstance(own, dict) and own.get(key) == _FORMER_DEFAULT

    kept: dict[str, Any] = {}
    for section, key in (("sampling", "max_tokens"), ("context", "summary_tokens")):
        settings = getattr(config, section)
        if was_former(section, key) and key not in settings.model_fields_set:
            kept[section] = settings.model_copy(update={key: _FORMER_DEFAULT})
    if isinstance(config, TrainConfig) and was_former("growth", "reflection_tokens"):
        kept["growth"] = {"reflection_tokens": _FORMER_DEFAULT} | config.growth
    if "sampling" in kept and stored.get("algo") != AUTO:  # whose default for a small model it is
        log.warning(
            "The run in %s keeps its sampling.max_tokens of %d. For today's default, give another "
            "--out.",
            config.out,
            _FORMER_DEFAULT,
        )
    return config.model_copy(update=kept)
