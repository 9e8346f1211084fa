"""Runs with every kind of ending, for the viewer's list, scores and comparisons."""

import asyncio
import json
import os
import shutil
from pathlib import Path

import gymnasium

import forkgym
from forkgym.envs.spaces import TextSpace
from forkgym.harness.viewer.questions import QUESTIONS
from forkgym.harness.viewer.workbench import Workbench
from tests import promised
from tests.support import kit

RELEASE = promised.HOME / "format-1"
TASKS = [{"id": f"t{n}", "n": n, "level": n % 3} for n in range(30)]


class Quiz(forkgym.ToolEnv):
    """Say the number. A wrong answer costs half a point, and the answer `boom` crashes."""

    def load_tasks(self):
        return TASKS

    def start(self, task):
        return f"Say {task['n']}"

    @forkgym.tool
    def outage(self, service: int) -> str:
        """Call a service that is down."""
        raise forkgym.EnvError(f"service {service} is down")

    @forkgym.tool
    def wait(self) -> str:
        """Do nothing."""
        return "Done."

    def score(self, answer):
        if answer == "boom":
            raise ValueError("no number")
        is_right = answer == str(self.task["n"])
        return {"success": is_right, "reward": 1.0 if is_right else -0.5}

    @staticmethod
    def oracle(task, messages):
        return str(task["n"])


class Essay(gymnasium.Env):
    """An answer has a reward, and is neither right nor wrong. It ends as `Quiz` does otherwise."""

    observation_space = action_space = TextSpace()

    def reset(self, *, seed=None, options=None):
        return "Write.", {}

    def step(self, action):
        if "outage" in action:
            raise forkgym.EnvError("the service is down")
        if action == "boom":
            raise ValueError("no essay")
        if "wait" in action:
            return "Done.", 0.0, False, False, {}
        return "", 0.25 + len(action) / 100, True, False, {}


class Stalling(Quiz):
    """The tasks from the twelfth on wait until a file `go` exists."""

    async def start(self, task):
        while task["n"] >= 12 and not os.path.exists("go"):
            await asyncio.sleep(0.05)
        return super().start(task)


def quiz(out, *, solves=range(30), errors=(), crashes=(), stalls=(), **settings):
    """Evaluate a script, whose ending on each task is given by the task's number."""

    def script(task, messages):
        n = task["n"]
        if n in errors:
            return kit.call("outage", {"service": n})
        if n in stalls:
            return kit.call("wait", {})
        if n in crashes:
            return "boom"
        return str(n) if n in solves else "no"

    usual = {"env": Quiz, "model": script, "samples": 2, "max_turns": 2, "quiet": True}
    if settings.get("env") is Essay:
        usual["data"] = TASKS
    return forkgym.evaluate(**usual | settings, out=out)


def cut_short(run, trees):
    """Make an evaluation look as it did when it had only so many trees."""
    for name in ("summary.json", "scores.jsonl"):
        Path(run, name).unlink()
    path = Path(run, "trees.jsonl")
    path.write_text("".join(path.read_text().splitlines(keepends=True)[:trees]))


def long_training(out, steps, figures=lambda step: {}):
    """The release's training run, unfinished, with made-up metrics for many steps."""
    shutil.copytree(RELEASE / "train", out, ignore=shutil.ignore_patterns("checkpoints", "summ*"))
    config = Path(out, "config.toml")
    config.write_text(config.read_text().replace("\nsteps = 2\n", "\nsteps = 20000\n"))
    Path(out, "metrics.jsonl").unlink()
    add_steps(out, range(1, steps + 1), figures)


def add_steps(run, steps, figures=lambda step: {}):
    row = json.loads((RELEASE / "train/metrics.jsonl").read_text().splitlines()[0])
    with Path(run, "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps(row | {"step": step} | figures(step)) + "\n" for step in steps)


def answer(folder, question, **query):
    """What the page would get, without a server."""
    written = json.dumps(QUESTIONS[question](Workbench(folder), query), allow_nan=False)
    return json.loads(written)
