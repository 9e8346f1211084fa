"""`train --dry-run`: the memory of the worst step, and the run's likely length."""

import json
import resource
import sys
from pathlib import Path
from typing import Any

import torch

from forkgym.core import batch as batches
from forkgym.core.batch import TokenBatch
from forkgym.core.tree import Turn
from forkgym.core.tree_format import read_trees
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.console import Console
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.step_clock import Times
from forkgym.harness.training.time_advice import Advisor
from forkgym.harness.training.time_report import time_line

STEPS = 2
"""The steps of a dry run. Only the last is timed, since the first also pays for warming up."""


async def measure(plan: Plan, model: TrainedModel, folder: Path, validated: int) -> dict[str, Any]:
    """After the trial's steps in `folder`, try the longest update, and project the planned run.

    `validated` is the number of tasks in a validation.
    """
    planned = plan.config
    row = json.loads((folder / "metrics.jsonl").read_text("utf-8").splitlines()[-1])
    length = _longest(planned, model, folder)
    written = min(planned.episode_tokens, length - 1)
    count = max(1, min(row["episodes"], model.learner.pack_tokens // length))
    # They differ from the first token on, so that nothing is shared.
    turns = [
        Turn(context_ids=[n % 64, n // 64] + [0] * (length - written - 2), action_ids=[0] * written)
        for n in range(count)
    ]

    def loss(batch: TokenBatch) -> torch.Tensor:
        return batch.logprobs.mean() + (0 if batch.entropy is None else batch.entropy.mean())

    loss.needs = plan.algorithm.needs & {"entropy", "reference", "teacher"}  # type: ignore[attr-defined]
    loss.separable = True  # type: ignore[attr-defined]
    paths = [batches.Path.per_turn([turn], [1.0]) for turn in turns]
    await model.backend.run(model.learner.update, paths, loss)

    times = Times(row["seconds_by"], row["straggler_seconds"])
    advisor = Advisor(planned, is_on_gpu=model.network.device.type != "cpu")
    step = row["rollout_seconds"] + row["update_seconds"]
    every, episodes = planned.validation.every, validated * planned.validation.samples
    validations = 2  # before and after training
    if every:
        validations += (planned.steps - 1) // every
    validating = validations * episodes * row["rollout_seconds"] / max(1, row["episodes"])
    return {
        "longest_sequence": length,
        "peak_gb": _peak(model.network.device) / 2**30,
        "device": str(model.network.device),
        "step_seconds": step,
        **times.figures(),
        "advice": advisor.advice(times),
        "steps": planned.steps,
        "projected_seconds": planned.steps * step + validating,
    }


def show(found: dict[str, Any], console: Console) -> None:
    """Print what `measure` found."""
    console.say(
        f"With sequences of {found['longest_sequence']} tokens, memory peaks at "
        f"{found['peak_gb']:.1f} GB on {found['device']}.\nA step took {found['step_seconds']:.1f} "
        f"s, so {found['steps']} and their validations would take about "
        f"{found['projected_seconds'] / 60:.1f} minutes. Nothing was saved."
    )
    console.say(f"time: {time_line(found['seconds_by'])}\n{found['advice']}")


def _longest(config: TrainConfig, model: TrainedModel, folder: Path) -> int:
    """The length in tokens of the longest sequence that the run could train on.

    It is `max_context`, or else an episode that uses all its budgets, with the longest prompt and
    observation seen. The sampler's own limit caps both.
    """
    turns = [turn for tree in read_trees(folder) for turn in tree.turns()]
    prompt = max((len(turn.context_ids) for turn in turns if not turn.extends), default=0)
    observation = max((len(turn.context_ids) for turn in turns if turn.extends), default=0)
    guess = prompt + (config.max_turns - 1) * observation + config.episode_tokens
    most = config.max_context or guess
    return max(3, min(most, model.policy.sampler.max_context or most))


def _peak(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device)
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit
