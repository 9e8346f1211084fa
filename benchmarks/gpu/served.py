"""A short run of full weights against a real vLLM server, for the checks of their transfer."""

import importlib.util
import os
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch

import forkgym
from benchmarks.gpu.learning import TEMPLATE, Letters
from benchmarks.gpu.report import Row, require, skip
from benchmarks.random_models import FIXED_TOKENS, QWEN3_1_7B, TINY, make_model, make_tokenizer
from forkgym.core import Path, Tree
from forkgym.envs import read_tasks

PYTHON_VARIABLE = "FORKGYM_VLLM_PYTHON"
SHAPES = {"cuda": QWEN3_1_7B, "cpu": TINY | {"hidden_size": 128, "head_dim": 64}}
STEPS = 3
MEAN_GAP = 0.06
SERVER_ARGS = ["--enforce-eager", "--dtype", "bfloat16"]


def train(
    device: str,
    row: Row,
    vllm: dict[str, Any],
    while_learning: Callable[[], None] = lambda: None,
    env: type = Letters,
) -> int:
    """Train with these `[vllm]` settings, and return the number of weights.

    The run itself fails if its trial finds a weight that the transfer has not replaced.
    """
    python = _vllm_python()
    model = make_model(
        SHAPES[device] | {"vocab_size": FIXED_TOKENS}, torch.device(device), torch.bfloat16
    )
    model.save_pretrained("model")
    make_tokenizer(TEMPLATE).save_pretrained("model")
    row["weights"] = count = model.num_parameters()
    del model
    torch.cuda.empty_cache()

    def imitate(trees: Sequence[Tree]) -> list[Path]:
        """Give every step a gradient, whatever the rewards."""
        while_learning()
        return [Path.per_episode(episode, 1.0) for tree in trees for episode in tree.episodes()]

    out = f"run-{vllm['weight_sync']}"
    forkgym.train(
        env=env,
        model="model",
        algo="dr_grpo",
        credit=imitate,
        steps=STEPS,
        tasks_per_step=2,
        max_context=512,
        sampling={"max_tokens": 16},
        learner={"lora_rank": 0, "lr": 1e-4},
        compute={"device": device, "dtype": "bfloat16"},
        vllm={"start": 1, "python": python, "args": SERVER_ARGS} | vllm,
        validation={"tasks": 0},
        out=out,
        quiet=True,
    )
    steps = read_tasks(f"{out}/metrics.jsonl")
    row["mean_gap"] = max(step["logprob_gap"] for step in steps)
    row["seconds_to_send"] = steps[-1]["seconds_by"]["weights"]
    require(row["mean_gap"] < MEAN_GAP, f"The server is over {MEAN_GAP} from the learner.")
    return int(count)


def _vllm_python() -> str:
    if named := os.environ.get(PYTHON_VARIABLE):
        return named
    if not importlib.util.find_spec("vllm"):
        skip(f"It needs vLLM, either installed here or in the Python that {PYTHON_VARIABLE} names.")
    return sys.executable
