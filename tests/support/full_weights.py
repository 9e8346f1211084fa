"""For runs that send full weights to servers."""

import json
import os
import subprocess
import sys

from forkgym.core import Path
from forkgym.envs import read_tasks
from tests.support import kit


def imitate(trees):
    """A credit rule that gives a gradient at every step, whatever the rewards."""
    return [Path.per_episode(episode, 1.0) for tree in trees for episode in tree.episodes()]


def train_on_two_sharded_ranks(settings):
    """Train under FSDP, sending the weights as from a GPU, and return the steps' metrics."""
    settings = settings | {"compute": {"dtype": "float32", "parallel": "fsdp"}}
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
    command += ["--local-addr", "127.0.0.1", "--nproc-per-node", "2"]
    command += [kit.ROOT / "tests/support/no_gpu/on_ranks.py", json.dumps(settings)]
    variables = os.environ | {"PYTHONPATH": str(kit.ROOT)}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert not done.returncode, done.stderr[-6000:]
    return read_tasks(f"{settings['out']}/metrics.jsonl")


def assert_sampled_from_the_learners_weights(rows, steps=3):
    assert len(rows) == steps and not any(row["errors"] for row in rows)
    assert sum(bool(row.get("grad_norm")) for row in rows) >= 2
    assert max(row.get("logprob_gap_max", 0) for row in rows) < 1e-3
