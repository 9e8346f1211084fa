"""Find out what a run needs of memory, and check that vLLM is there, before anything starts."""

import subprocess
import sys

from forkgym.core.errors import UsageError, require
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.launch.division import Needs
from forkgym.harness.training.algorithm import Algorithm

_TRAINED_BYTES = 16
"""A trained number in float32, its gradient and AdamW's two moments."""
_UPDATE_BYTES = 12
"""Those of them that only an update needs: the gradient and the moments."""
_LENGTH_FLAG = "--max-model-len"
_FIND_VLLM = "import importlib.util, sys; sys.exit(importlib.util.find_spec('vllm') is None)"


def needs_of(config: RunConfig, algorithm: Algorithm | None = None) -> Needs:
    """Estimate a run's memory from its model's config. An evaluation has no `algorithm`."""
    require("train", "--gpus", "torch", "transformers", "peft")
    from forkgym.engine.model_report import report_on

    learning = config.learner if isinstance(config, TrainConfig) else None
    model = report_on(config.model, learning)
    if model.refusal and (learning or not model.parameters):
        raise UsageError(model.refusal)
    number_bytes = 4 if config.compute.dtype == "float32" else 2
    # Full weights count here too, as the casts that the backward pass keeps.
    state = number_bytes * model.parameters + _TRAINED_BYTES * model.trained_parameters
    undivided = 0
    is_full = bool(learning and not learning.lora_rank)
    if isinstance(config, TrainConfig) and algorithm:
        if "reference" in algorithm.needs or config.teacher == "start":
            state += 4 * model.trained_parameters
        if algorithm.credit_contract.critic:  # an adapter, also beside full weights
            critic = report_on(config.model) if is_full else model
            undivided += _TRAINED_BYTES * critic.trained_parameters
        if config.teacher_model:
            teacher = report_on(config.teacher_model)
            state += number_bytes * (teacher.parameters - teacher.outer_parameters)
            undivided += number_bytes * teacher.outer_parameters
    # FSDP fetches one layer ahead. A weight comes in a buffer, and a trained one gets a gradient.
    gathered = model.outer_parameters + 2 * model.layer_parameters
    sets_length = any(arg.replace("_", "-").startswith(_LENGTH_FLAG) for arg in config.vllm.args)
    return Needs(
        served_weights=2 * model.parameters,
        learner_state=state,
        update_state=_UPDATE_BYTES * model.trained_parameters,
        undivided_state=undivided,
        gathered_state=gathered * (3 * 4 if is_full else 2 * number_bytes),
        token_bytes=model.key_value_bytes,
        max_context=config.max_context,
        model_context=None if sets_length else model.max_context,
        attention_heads=model.attention_heads,
    )


def require_vllm(python: str | None) -> None:
    """Raise `UsageError` unless this interpreter, by default forkgym's own, has vLLM."""
    python = python or sys.executable
    try:
        answer = subprocess.run([python, "-c", _FIND_VLLM], stdin=subprocess.DEVNULL)
    except OSError as error:
        raise UsageError(f"vllm.python: cannot run {python}: {error.strerror}.") from None
    if answer.returncode:
        raise UsageError(
            f"{python} has no vLLM. Install it there, or name an interpreter that has it with "
            "--set vllm.python=PATH. --backend local samples without it, on one GPU."
        )
