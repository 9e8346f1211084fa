"""Train through torchrun with a rank on every card, and compare that with one process.

The updates that are compared imitate fixed chats, since rounding on a GPU can change a sample.
"""

import json
import random
import subprocess
import sys
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file

from benchmarks.gpu.rank_process import FUSE
from benchmarks.gpu.report import Report, Row, require
from benchmarks.random_models import (
    FIXED_TOKENS,
    QWEN3_1_7B,
    TINY,
    Shape,
    make_model,
    make_tokenizer,
    make_words,
)
from benchmarks.whole_step.workloads import TEMPLATE
from forkgym.envs import read_tasks

Settings = dict[str, Any]


class Size(NamedTuple):
    small: Shape
    large: Shape
    """Its weights and their optimiser take far more memory than its activations."""


SIZES = {
    "cuda": Size(
        TINY | {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64},
        QWEN3_1_7B | {"vocab_size": 8192, "num_hidden_layers": 8},
    ),
    "cpu": Size(TINY, TINY),
}
STEPS = 3
TOLERANCES = {"float32": (0.002, 0.02), "bfloat16": (0.05, 0.3)}
"""Relative errors: of a step's loss and gradient norm, and of the change in the weights. The second
is wider, since Adam turns the rounding error of a gradient near 0 into a whole step."""
MOST_MEMORY = 0.7
"""An FSDP rank's peak, as a share of one process's."""


def run(device: str, report: Report) -> None:
    ranks = torch.cuda.device_count() if device == "cuda" else 2
    _save_model("small", SIZES[device].small)
    _save_model("large", SIZES[device].large)
    _save_chats("chats.jsonl")
    compared = [(dtype, parallel) for dtype in TOLERANCES for parallel in ("ddp", "fsdp")]

    with report.case(launch="one process"):
        plan = [_imitation(f"one-{dtype}", device, dtype) for dtype in TOLERANCES]
        _launch(1, [*plan, _rl("one-large", device)])
    with report.case(launch="torchrun", ranks=ranks):
        plan = [_imitation("-".join(case), device, *case) for case in compared]
        _launch(ranks, [*plan, _rl("fsdp-large", device)])
    for dtype, parallel in compared:
        with report.case(dtype=dtype, parallel=parallel) as row:
            _compare(Path(f"one-{dtype}"), Path(f"{dtype}-{parallel}"), dtype, row)
            _check_cards(Path(f"{dtype}-{parallel}"), device, ranks)
    with report.case(peak_of="fsdp, with the built-in sampler") as row:
        _check_cards(Path("fsdp-large"), device, ranks)
        _check_memory(Path("one-large"), Path("fsdp-large"), row)
    with report.case(killed="the last rank, in the second update") as row:
        FUSE.touch()
        _launch(ranks, [_imitation("killed", device, "float32", "fsdp")], restarts=1)
        require(not FUSE.exists(), "No rank was killed.")
        _compare(Path("one-float32"), Path("killed"), "float32", row)


def _save_model(folder: str, shape: Shape) -> None:
    words = make_words(shape["vocab_size"] - FIXED_TOKENS)
    make_tokenizer(TEMPLATE.read_text(), words).save_pretrained(folder)
    # On the CPU, so that this process holds no card.
    make_model(shape, torch.device("cpu"), torch.float32).save_pretrained(folder)


def _save_chats(file: str) -> None:
    """Write chats of uneven lengths, so that the ranks' shares differ."""
    rng, words = random.Random(0), make_words(200)
    with open(file, "w") as chats:
        for _ in range(64):
            messages = [
                {"role": role, "content": "".join(rng.choices(words, k=rng.randint(3, 40)))}
                for role in ("user", "assistant") * rng.randint(1, 3)
            ]
            print(json.dumps({"messages": messages}), file=chats)


def _imitation(out: str, device: str, dtype: str, parallel: str = "ddp") -> Settings:
    return {
        "out": out,
        "model": "small",
        "algo": "sft",
        "demonstrations": "chats.jsonl",
        "steps": STEPS,
        "tasks_per_step": 16,
        "checkpoint_every": 1,
        "validation": {"tasks": 0},
        "learner": {"lora_rank": 0, "lr": 1e-4},
        "compute": {"device": device, "dtype": dtype, "parallel": parallel},
    }


def _rl(out: str, device: str) -> Settings:
    return {
        "out": out,
        "model": "large",
        "algo": "grpo",
        "steps": 2,
        "tasks_per_step": 2,
        # A random model never ends a reply by itself, and one that is cut short is not scored.
        "sampling": {"max_tokens": 16, "stop": ["b", "c"]},
        "validation": {"tasks": 0},
        "learner": {"lora_rank": 0},
        "compute": {"device": device, "parallel": "fsdp", "cache_gb": 0.25},
    }


def _launch(ranks: int, plan: list[Settings], restarts: int = 0) -> None:
    Path("plan.json").write_text(json.dumps(plan))
    command = [sys.executable]
    if ranks > 1:
        command += ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
        command += ["--nproc-per-node", str(ranks), "--max-restarts", str(restarts)]
    command += ["-m", "benchmarks.gpu.rank_process", "plan.json"]
    ended = subprocess.run(command, stderr=subprocess.PIPE, text=True)
    require(not ended.returncode, f"The training failed:\n{ended.stderr[-8000:]}")


def _compare(alone: Path, spread: Path, dtype: str, row: Row) -> None:
    """Require that a run on several ranks made the updates of the run in one process."""
    expected, found = (read_tasks(each / "metrics.jsonl") for each in (alone, spread))
    steps = [each["step"] for each in found]
    require(steps == [*range(1, STEPS + 1)], f"It has recorded the steps {steps}.")
    errors = [
        abs(theirs[key] / ours[key] - 1)
        for ours, theirs in zip(expected, found, strict=True)
        for key in ("loss", "grad_norm")
    ]
    start = _weights(Path("small"))
    ours, theirs = (_weights(each / "checkpoints/last") - start for each in (alone, spread))
    row["step_error"] = max(errors)
    row["weights_error"] = float((theirs - ours).norm() / ours.norm())
    of_a_step, of_the_weights = TOLERANCES[dtype]
    require(row["step_error"] < of_a_step, "The loss or the gradient is not that of one process.")
    require(row["weights_error"] < of_the_weights, "The weights are not those of one process.")


def _weights(folder: Path) -> torch.Tensor:
    named = {}
    for file in folder.glob("model*.safetensors"):
        named |= load_file(file)
    return torch.cat([named[name].float().flatten() for name in sorted(named)])


def _usages(run: Path) -> list[dict[str, Any]]:
    return [json.loads(file.read_text()) for file in sorted(run.glob("rank-*.json"))]


def _check_cards(run: Path, device: str, ranks: int) -> None:
    usages = _usages(run)
    backends = [usage["backend"] for usage in usages]
    expected = "nccl" if device == "cuda" else "gloo"
    require(backends == [expected] * ranks, f"The ranks' backends are {backends}.")
    if device == "cuda":
        cards = [[*usage["peak_gb"]] for usage in usages]
        is_one_each = all(len(own) == 1 for own in cards)
        require(is_one_each, f"A rank should use one card, and they use {cards}.")
        require(len({own[0] for own in cards}) == ranks, f"Ranks share a card: {cards}.")


def _check_memory(alone: Path, sharded: Path, row: Row) -> None:
    for each in (alone, sharded):
        rows = read_tasks(each / "metrics.jsonl")
        require(all(step.get("grad_norm") for step in rows), "A step had nothing to learn.")
    (single,) = _usages(alone)
    if not single["peak_gb"]:  # a rehearsal has no card to measure
        return
    row["one_process_gb"] = sum(single["peak_gb"].values())
    row["ranks_gb"] = [sum(usage["peak_gb"].values()) for usage in _usages(sharded)]
    row["share"] = max(row["ranks_gb"]) / row["one_process_gb"]
    require(row["share"] < MOST_MEMORY, f"A rank needs over {MOST_MEMORY} of one process's memory.")
