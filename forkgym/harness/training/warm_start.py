"""`[warm_start]`: a supervised run inside a run's folder, from whose model RL goes on."""

from pathlib import Path
from typing import Any

from forkgym.algos.parts import PARTS
from forkgym.core.errors import UsageError
from forkgym.core.model_folders import base_of
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs import checkpoints
from forkgym.harness.runs.folder import WARM_START
from forkgym.harness.training.algorithm import Algorithm

_OF_RL = (
    *PARTS,
    *("shaping", "teacher", "token_limit", "tokens_per_task", "staleness", "warm_start"),
    *("guide", "replay", "patience", "stages"),
    # The warm start samples nothing, so it needs no server and no workers.
    *("backend", "base_url", "vllm", "ray"),
)


def check(config: TrainConfig, algorithm: Algorithm) -> None:
    """Refuse a warm start where it cannot run, before any work is done."""
    if not config.warm_start.is_on:
        return
    if not algorithm.samples:
        raise UsageError(
            f"The recipe {config.algo!r} is supervised itself, so it takes no warm_start. Set "
            "warm_start.steps=0."
        )


def supervised_config(config: TrainConfig) -> TrainConfig:
    """The warm start as a run of its own, with the prompts, budgets and adapter of `config`."""
    warm = config.warm_start
    fields = TrainConfig.model_fields
    defaults = {name: fields[name].get_default(call_default_factory=True) for name in _OF_RL}
    rates = {"lr": warm.lr or config.learner.lr, "lr_schedule": warm.lr_schedule}
    own = {
        "algo": "sft",
        "steps": warm.steps,
        "epochs": warm.epochs,
        "tasks_per_step": warm.tasks_per_step,
        "demonstrations": warm.demonstrations,
        "min_reward": warm.min_reward,
        "learner": config.learner.model_copy(update=rates),
    }
    return config.model_copy(update=defaults | own)


def continued_config(config: TrainConfig, run: Path, steps: int) -> TrainConfig:
    """`config` with the model that the warm start in the folder `run` had after `steps` steps."""
    checkpoint = checkpoints.folder_of(run / WARM_START, steps)
    if not checkpoint.is_dir():
        raise UsageError(
            f"{checkpoint}, which the run started from, is gone. Restore it to resume."
        )
    changes: dict[str, Any] = {"model": str(checkpoint)}
    if config.base_url and not config.server.model:
        # The user's server was started with the original model, and knows only that name.
        changes["server"] = config.server.model_copy(update={"model": base_of(config.model)})
    return config.model_copy(update=changes)
