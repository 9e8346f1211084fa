"""Disks, files and environments that fail: a clear error, and nothing lost."""

import asyncio
import os
import shlex
import signal
import subprocess
import threading
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

import forkgym
from forkgym import ForkgymError, UsageError
from forkgym.core.concurrency import run_sync
from forkgym.harness.runs import checkpoints
from tests.support import kit
from tests.support.envs import Letters, Sums
from tests.support.stored_runs import assert_same_run

pytestmark = pytest.mark.long

SUMS = f"{kit.ENVS}:Sums"


def with_disk(kilobytes, *command):
    """Runs it with a small disk at `disk`, and keeps what that held in `kept`."""
    os.mkdir("disk")
    disk = ("--size", str(kilobytes * 1024), "--tmpfs", os.path.abspath("disk"))
    script = f"{shlex.join(command)}; status=$?; cp -a disk kept; exit $status"
    words = ("bwrap", "--dev-bind", "/", "/", *disk, "sh", "-c", script)
    return subprocess.run(words, capture_output=True, text=True)


def test_an_evaluation_that_fills_the_disk_goes_on_where_there_is_room():
    flags = ("--env", "forkgym/Directory-v0", "--model", "oracle", "--limit", 40)
    result = with_disk(64, *kit.command("eval", *flags, "--out", "disk/run"))
    assert result.returncode == 1 and len(result.stderr.splitlines()) == 1
    assert "trees.jsonl: No space left on device" in result.stderr
    assert 0 < Path("kept/run/trees.jsonl").read_text().count("\n") < 40
    assert Path("kept/run/trees.jsonl").read_text().endswith("\n")
    settings = {"env": "forkgym/Directory-v0", "model": "oracle", "limit": 40, "quiet": True}
    assert forkgym.evaluate(**settings, out="kept/run")["success_rate"] == 1


def test_training_that_fills_the_disk_resumes_as_if_it_had_not(letters):
    settings = letters | {"steps": 3, "keep_checkpoints": 9, "validation": {"tasks": 0}}
    forkgym.train(**settings, out="whole")
    size = sum(file.stat().st_size for file in Path("whole/checkpoints/step-1").iterdir())
    size += Path("whole/trees.jsonl").stat().st_size * 2 // 3
    command = kit.command("train", "whole/config.toml", "--out", "disk/run")
    result = with_disk(size // 1024 + 70, *command)
    assert result.returncode == 1 and "Traceback" not in result.stderr
    assert "step-2: No space left on device" in result.stderr
    assert sorted(os.listdir("kept/run/checkpoints")) == ["last", "step-1"]
    forkgym.train(**settings, out="kept/run")
    assert_same_run("whole", "kept/run")


def test_a_read_only_run_can_be_read_and_is_not_written():
    forkgym.evaluate(env=SUMS, model=lambda *_: "1", out="run", quiet=True)
    folder = os.path.abspath("run")

    def run(*arguments):
        words = ("bwrap", "--dev-bind", "/", "/", "--ro-bind", folder, folder)
        return subprocess.run([*words, *kit.command(*arguments)], capture_output=True, text=True)

    refused = run("eval", "--env", "forkgym/Directory-v0", "--model", "oracle", "--out", "run/new")
    assert (refused.returncode, refused.stderr.count("Read-only file system")) == (2, 1)
    assert run("view", "run", "--html", "report.html").returncode == 0


def cut_off(file):
    os.truncate(file, file.stat().st_size // 2)


def less_a_weight(file):
    save_file(dict([*load_file(file).items()][1:]), file, {"format": "pt"})


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, cut_off) for name in ("state.json", "optimizer.safetensors")),
        *(
            (name, damage)
            for name in ("adapter_model.safetensors", "model.safetensors")
            for damage in (cut_off, less_a_weight)
        ),
    ],
)
def test_a_damaged_checkpoint_is_refused_and_the_one_before_resumes(letters, name, damage):
    settings = letters | {"tasks_per_step": 1, "checkpoint_every": 1, "validation": {"tasks": 0}}
    settings |= {"steps": 2, "learner": {"lora_rank": 0 if name.startswith("model") else 8}}
    forkgym.train(**settings, out="whole")
    forkgym.train(**settings, out="run")
    damage((last := checkpoints.latest(Path("run"))) / name)
    with pytest.raises(UsageError, match=r"step-2.* is damaged.* before it"):
        forkgym.train(**settings, out="run")
    if "model" in name:
        with pytest.raises(UsageError, match="Cannot load the model"):
            forkgym.evaluate(model="run", split="train", quiet=True)
    last.rename("away")
    forkgym.train(**settings, out="run")
    assert_same_run("whole", "run")


@pytest.mark.parametrize("amount", [float("nan"), float("inf"), -1e300, 10**400], ids=repr)
def test_a_reward_that_cannot_be_learnt_from_is_a_crash(letters, amount):
    class Odd(Letters):
        def score(self, answer):
            return amount if self.task["id"] % 2 else 0

    options = {"env": Odd, "steps": 1, "tasks_per_step": 6, "growth": {"episodes": 4}}
    summary = forkgym.train(**letters | options, validation={"tasks": 0}, out="run")
    for tree in forkgym.read_trees("run"):
        assert [bool(episode.crash) for episode in tree.scored()] == [tree.task["id"] % 2] * 4
    weights = load_file(Path(summary["checkpoint"], "adapter_model.safetensors")).values()
    assert summary["updates"] == 1 and all(each.isfinite().all() for each in weights)


@pytest.mark.parametrize("blocks", [True, False])
@pytest.mark.parametrize(
    ("method", "expected"),
    [
        ("setup", (1, 1)),
        ("start", (1, 1)),
        ("state_key", (1, 1)),
        ("score", (0, 0.75)),
        ("close", (0, 1)),
    ],
)
def test_an_environment_that_hangs_costs_one_episode(method, expected, blocks):
    released, first = threading.Event(), iter([True])

    def blocking(self, *arguments):
        if next(first, False):
            released.wait()
        return getattr(Sums, method)(self, *arguments)

    async def waiting(self, *arguments):
        await asyncio.sleep(1000 * next(first, False))
        return getattr(Sums, method)(self, *arguments)

    if method == "close":
        blocking = lambda self: next(first, False) and released.wait()  # noqa: E731
    env = type("Hangs", (Sums,), {"timeout": 1, method: blocking if blocks else waiting})
    summary = forkgym.evaluate(env=env, model=lambda task, _: str(task["n"]), limit=4, quiet=True)
    released.set()
    assert (summary["errors"], summary["success_rate"]) == expected


@pytest.mark.parametrize("size", [2**14, 2**25])
def test_an_observation_beyond_the_context_truncates_its_episode_and_is_kept(letters, size):
    class Verbose(Letters):
        def respond(self, message):
            return "x" * size * (super().respond(message) == "Again")

    summary = forkgym.evaluate(**letters | {"env": Verbose}, limit=1, out="run")
    assert (summary["truncated_by"], summary["errors"]) == ({"context": 1}, 0)
    (tree,) = forkgym.read_trees("run")
    assert len(tree.roots[0].observation[0].content) == size


def test_a_run_in_which_every_reward_is_nan_fails():
    class Broken(Sums):
        def score(self, answer):
            return float("nan")

    with pytest.raises(ForkgymError, match="must be a finite number"):
        forkgym.evaluate(env=Broken, model=lambda *_: "1", limit=2, quiet=True)


def test_a_ctrl_c_that_another_thread_receives_stops_the_work():
    finished = []

    async def work():
        await asyncio.sleep(0.1)  # for the caller to begin its wait
        signal.pthread_kill(threading.get_ident(), signal.SIGINT)
        await asyncio.sleep(20)
        finished.append(True)

    with pytest.raises(KeyboardInterrupt):
        run_sync(work())
    assert not finished
