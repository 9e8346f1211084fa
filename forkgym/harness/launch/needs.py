"""Find out what a run needs of memory, and check that vLLM is there, before anything starts."""

import subprocess
import sys

from forkgym.core.errors import UsageError, require
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.launch.division import Needs
from forkgym.harness.training.algorithm import Algorithm

_TRAINED_BYTES = 16
"""A trained number in float32, its gradient and AdamW's two moments."""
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
    if isinstance(config, TrainConfig) and algorithm:
        if "reference" in algorithm.needs:
            state += 4 * model.trained_parameters
        if algorithm.credit_contract.critic:
            undivided += _TRAINED_BYTES * model.trained_parameters
        if config.teacher:
            undivided += number_bytes * report_on(config.teacher).parameters
    return Needs(
        served_weights=2 * model.parameters,
        learner_state=state,
        undivided_state=undivided,
        token_bytes=model.key_value_bytes,
        max_context=config.max_context,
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
