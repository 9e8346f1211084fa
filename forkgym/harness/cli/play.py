"""Play an environment from the keyboard."""

import sys

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import ForkgymError
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import parse_reply
from forkgym.core.task import Task
from forkgym.envs.data.tasks import find_task
from forkgym.envs.driver import Driver
from forkgym.harness.console import Console, message_lines
from forkgym.harness.tasksets.taskset import TaskSet


def play(taskset: TaskSet, task: str | None, seed: int, max_turns: int | None) -> None:
    """Play one episode, in which the user types the model's replies."""
    run_sync(taskset.load())
    console = Console()
    driver = Driver(run_sync(taskset.new_env()))
    try:
        outcome = run_sync(driver.reset(seed, _pick(taskset.tasks, task, seed)))
        total, turns, shown = 0.0, 0, None
        while True:
            if outcome.tools and outcome.tools != shown:
                shown = outcome.tools
                console.say(PYTHON_CALLS.describe(outcome.tools) + "\n")
            for message in outcome.messages:
                console.say(message_lines(message))
            if outcome.reason == "crash":
                raise ForkgymError(outcome.details["crash"])
            if outcome.reward:
                console.say(f"{'reward':>11}: {outcome.reward:g}")
            if outcome.terminated or outcome.truncated or turns == max_turns:
                break
            if (reply := _read_reply()) is None:
                break
            outcome = run_sync(driver.step(parse_reply(reply, PYTHON_CALLS, outcome.tools)))
            total, turns = total + outcome.reward, turns + 1
        verdict = {True: "Success", False: "Failure", None: "Finished"}[outcome.success]
        console.say(f"{verdict if outcome.terminated else 'Stopped'}. Total reward: {total:g}")
    finally:
        run_sync(driver.close())


def _pick(tasks: list[Task], wanted: str | None, seed: int) -> Task | None:
    if wanted is None:
        return tasks[seed % len(tasks)] if tasks else None
    return find_task(tasks, wanted)


def _read_reply() -> str | None:
    """Read a reply, or None at the end of the input. A final backslash continues a line."""
    lines: list[str] = []
    while not lines or lines[-1].endswith("\\"):
        speaker = "" if lines else "you"
        prompt = f"{speaker:>11}: " if sys.stdin.isatty() else ""
        try:
            lines.append(input(prompt))
        except EOFError:
            return None
    return "\n".join(line.removesuffix("\\") for line in lines)
