"""Launch trainings on several ranks, through `on_ranks.py`, and compare their updates."""

import json
import os
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file

from forkgym.envs import read_tasks
from tests.support import kit

LORA, FULL = {"lr": 0.01, "lora_rank": 4}, {"lr": 0.01, "lora_rank": 0}
FULL["lr_schedule"] = [[0, 1], [3, 0.2]]
CASES = {
    "uneven": {"learner": LORA | {"pack_tokens": 200}, "algo": "grpo", "growth": {"episodes": 13}},
    "coupled": {
        "learner": FULL | {"recompute": True, "pack_tokens": 300},
        "algo": "gspo",
        "loss": {"kl_coef": 0.1},
    },
    # One turn in all, so that a rank has nothing to do.
    "empty": {"learner": LORA, "algo": "sft", "tasks_per_step": 1, "max_turns": 2}
    | {"credit": {"name": f"{__file__}:first_turn"}},
    "unpacked": {"learner": LORA, "tasks_per_step": 1, "compute": {"packing": False}},
    # Only the first rank works out this recipe's learning rate.
    "auto": {"learner": {"lora_rank": 4}, "algo": "auto", "steps": 3},
    "critic": {"learner": LORA, "algo": "steppo", "tasks_per_step": 24},
}


def first_turn(trees):
    from forkgym.core import Path

    return [Path.per_turn(trees[0].roots[:1], [1.0])]


def launch(folder, model, ranks, plan, device="cpu"):
    plan = [each | {"compute": each.get("compute", {}) | {"device": device}} for each in plan]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    launcher = [*launcher, "--nproc-per-node", str(ranks)] * (ranks > 1)
    command = [
        sys.executable,
        *launcher,
        kit.ROOT / "tests/support/on_ranks.py",
        model,
        json.dumps(plan),
    ]
    variables = os.environ | {"PYTHONPATH": str(kit.ROOT)}
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-6000:]
    assert ranks == 1 or done.stderr.count("gloo's interface: lo") == ranks, done.stderr[-6000:]
    assert done.stderr.count("gloo's threads at the exit: []") == ranks, done.stderr[-6000:]


def assert_same(first, second):
    rows = [read_tasks(run / "metrics.jsonl") for run in (first, second)]
    assert any(row.get("grad_norm") for row in rows[0])
    for one, other in zip(*rows, strict=True):
        for key in ("mean_reward", "trained_tokens", "loss", "grad_norm", "critic_grad_norm"):
            assert (other.get(key) or 0) == pytest.approx(one.get(key) or 0, rel=1e-3, abs=1e-5), (
                key
            )
    ours, theirs = (
        load_file(next(r.glob("checkpoints/last/*model.*ors"))) for r in (first, second)
    )
    # Adam blows the rounding error of a gradient that should be 0 up to a whole step.
    gaps = torch.cat([(ours[name] - theirs[name]).abs().flatten() for name in ours])
    assert (gaps > 1e-4).float().mean() < 0.01


def torchrun(ranks, *arguments, cwd):
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    command = [sys.executable, *launcher, "--nproc-per-node", str(ranks), *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-6000:]
    return done
