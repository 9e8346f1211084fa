"""A user's project, of which each of two hosts has a copy: a config, a model, an environment and
its tasks."""

import json
import shutil

from safetensors.torch import load_file

from forkgym.envs import read_tasks
from tests.support.hosts import SHARED, Hosts
from tests.support.serving import eventually

OUT = f"{SHARED}/run"
STEPS = 3
SECONDS = 600
"""For any one thing that a test waits for, on a busy machine."""
CONFIG = f"""
env = "agree.py:Agree"
data = "tasks.jsonl"
model = "model"
algo = "grpo"
steps = {STEPS}
tasks_per_step = 3
max_turns = 2
concurrency = 1
checkpoint_every = 1
validation.tasks = 2
sampling = {{ max_tokens = 4, stop = [")", "."] }}
learner = {{ lr = 0.01, lora_rank = 0, pack_tokens = 2048 }}
"""
ENVIRONMENT = '''
import socket
import time
from pathlib import Path

import forkgym
from forkgym.core.errors import EnvError

HERE = Path(__file__).parent
SHARED = HERE.parent / "shared"


class Agree(forkgym.ToolEnv):
    """Read, then agree."""

    def start(self, task):
        if (HERE / "outage").exists():
            raise EnvError("The database is down.")
        (SHARED / f"played-on-{socket.gethostname()}").touch()
        metrics = SHARED / "run/metrics.jsonl"
        while (HERE / "hold").exists() and metrics.exists() and metrics.read_text():
            (SHARED / "held").touch()  # inside an episode of the second step
            time.sleep(0.1)
        return f"Go {task['n']}"

    @forkgym.tool
    def read_skill(self, name: str) -> str:
        """Read."""
        return "#" * 20

    def score(self, answer):
        return float(answer.endswith("yes.")) + len(answer) / 100
'''


def equipped_hosts(folder, model):
    hosts = Hosts(folder)
    for host in hosts:
        shutil.copytree(model, host.work / "model")
        (host.work / "train.toml").write_text(CONFIG)
        (host.work / "agree.py").write_text(ENVIRONMENT)
        tasks = (json.dumps({"id": number, "n": number}) + "\n" for number in range(20))
        (host.work / "tasks.jsonl").write_text("".join(tasks))
    return hosts


def succeeded(*processes):
    """Wait for the processes to end well, and return their outputs."""
    for process in processes:
        assert not process.wait(), "\n\n".join(each.output()[-5000:] for each in processes)
    return [process.output() for process in processes]


def failed(*processes):
    """Wait for the processes to fail, and return their outputs."""
    for process in processes:
        assert process.wait(SECONDS), process.output()[-6000:]
    return [process.output() for process in processes]


def wait_for(condition, *processes):
    """Wait for a condition, which must hold before any of the processes ends."""
    eventually(lambda: condition() or any(p.poll() is not None for p in processes), SECONDS)
    assert condition(), "\n\n".join(each.output()[-5000:] for each in processes)


def assert_same_run(expected, found):
    """The runs have the same steps, episodes and weights, to the last digit."""
    rows = read_tasks(found / "metrics.jsonl")
    assert [row["step"] for row in rows] == [*range(1, STEPS + 1)]
    assert all(row["grad_norm"] for row in rows)
    for name in ("metrics.jsonl", "validation.jsonl"):
        assert _untimed(found / name) == _untimed(expected / name)
    for name in ("trees.jsonl", "validation_trees.jsonl"):
        assert (found / name).read_text() == (expected / name).read_text()
    files = sorted(expected.glob("checkpoints/last/*.safetensors"))
    assert len(files) >= 2, "the weights and the optimiser"
    for file in files:
        ours, theirs = load_file(file), load_file(found / file.relative_to(expected))
        assert ours.keys() == theirs.keys()
        assert all(ours[name].equal(theirs[name]) for name in ours), file.name


def _untimed(file):
    timed = ("second", "time", "memory")
    return [
        {key: value for key, value in row.items() if not any(word in key for word in timed)}
        for row in read_tasks(file)
    ]
