"""Bring a new environment to a fork's point, by playing the stored replies before it."""

import itertools
import json
from collections.abc import Callable, Sequence

from forkgym.core.errors import UsageError
from forkgym.core.task import ENV, Task
from forkgym.core.tree import CRASHES, Tree, Turn
from forkgym.envs.driver import Driver, StepResult
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.values import OBJECT
from forkgym.harness.rescore.differences import Noise
from forkgym.harness.rescore.playback import (
    Diverged,
    Playback,
    close,
    reached_environment,
    refuse_outside_effects,
)
from forkgym.harness.rollout.branch import Node
from forkgym.harness.rollout.seeds import node_seed
from forkgym.harness.rollout.setup import taskset_of
from forkgym.harness.tasksets.mix import Mix, tagged
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.viewer.forking.branches import Divergence
from forkgym.harness.viewer.forking.job import Job

Tell = Callable[..., None]
"""Reports news of the job. It takes the fields of a `Report`."""


class DivergedAt(Exception):
    """The replay went otherwise than the stored episode, so no branch can start at its end."""

    def __init__(self, divergence: Divergence) -> None:
        self.divergence = divergence


async def loaded_environment(job: Job, tell: Tell) -> tuple[TaskSet, Task]:
    """The environment of the job's task, as its files are now, and that task as it is now."""
    has_no_data = str(job.config.data).startswith(OBJECT)
    taskset = taskset_of(job.config, LiveObjects(data=[job.task.clone()] if has_no_data else None))
    member = job.task.get(ENV)
    if isinstance(taskset, Mix):  # its other members need not load
        if member not in taskset.parts:
            raise UsageError(f"The mix has no member {member!r} any more.")
        await taskset.load_member(member)
        taskset = taskset.parts[member]
    else:
        await taskset.load()
    if not job.repeat_effects:
        refuse_outside_effects(taskset, "start the viewer with --repeat-effects")
    known = [*taskset.tasks, *taskset.eval_data]
    if has_no_data or not known:
        return taskset, known[0] if known else job.task
    return taskset, _task_now(job.task, tagged(member, known) if member else known, tell)


def _task_now(stored: Task, known: list[Task], tell: Tell) -> Task:
    """The stored task as its data has it now. Its content counts first, since ids may shift."""
    fingerprint = stored.fingerprint
    namesakes = [task for task in known if task.id == stored.id]
    for task in itertools.chain(namesakes, known):
        if task.fingerprint == fingerprint:
            return task
    namesakes = [task for task in namesakes if task.split == stored.split]
    if len(namesakes) == 1:
        tell(note="The task has changed in its data since. The branch plays it as it is now.")
        return namesakes[0]
    tell(note="The task is no longer in its data. The branch plays it as the run stored it.")
    return stored


async def replayed(job: Job, turns: list[Turn], taskset: TaskSet, task: Task, tell: Tell) -> Node:
    """The fork's point, with its live environment. Raises `DivergedAt`, or the environment's error.

    `turns` are the job's, unpacked.
    """
    tree = Tree(task, meta={"seed": job.seed})
    if not turns:
        return Node(tree, None, job.seed)
    earlier = turns[:-1] if job.replaces_last else turns
    is_same_task = task.fingerprint == job.task.fingerprint
    noise = Noise(job.ignore)
    playback = Playback(turns, job.seed, noise, is_retry=job.is_advised, is_same_task=is_same_task)
    env, given = await taskset.begin(task)
    driver, number = Driver(env), 0
    try:
        await playback.reset(driver, given)
        for number, turn in enumerate(turns, 1):
            playback.begin(driver, turn)
            if turn in earlier and reached_environment(turn):
                tell(doing=f"Replaying turn {number} of {len(earlier)}")
                outcome = await playback.step(driver, turn)
                _check_goes_on(outcome)
                playback.check_answer(turn, outcome, number)
                _tell_of_reward(turn, outcome, number, tell)
    except BaseException as error:
        await close(driver)
        if isinstance(error, Diverged):
            raise DivergedAt(_divergence(error, number)) from None
        raise
    if playback.has_noise:
        tell(note="The replay differed only in text that may differ, such as a test's duration.")
    if not earlier:
        return Node(tree, None, job.seed, live=driver, user_words=playback.words_of_reset)
    seed = node_seed(playback.seeds[earlier[-1]], len(earlier))
    return Node(tree, earlier[-1], seed, live=driver)


def _check_goes_on(outcome: StepResult) -> None:
    if outcome.reason in CRASHES:
        crash = outcome.details.get("crash", CRASHES[outcome.reason])
        raise Diverged("the environment now fails", ["The episode went on."], [str(crash)])
    if outcome.terminated or outcome.truncated:
        ending = f"It ends, with a reward of {outcome.reward:g} for this turn."
        raise Diverged("the episode now ends", ["The episode went on."], [ending])


def _tell_of_reward(turn: Turn, outcome: StepResult, number: int, tell: Tell) -> None:
    """The model never saw the reward, so another one is no divergence."""
    stored = f"Turn {number} earns {outcome.reward:g} in the replay"
    if outcome.reward != turn.reward:
        tell(note=f"{stored}, and {turn.reward:g} as stored. Totals use the stored reward.")
    elif outcome.rewards != turn.rewards:
        parts = f"{json.dumps(outcome.rewards)} in place of {json.dumps(turn.rewards)}"
        tell(note=f"{stored} too, but as {parts}.")


def _divergence(error: Diverged, number: int) -> Divergence:
    cause, _, _ = str(error).partition("\n")
    stored, now = _differing(error.stored, error.now)
    return Divergence(turn=number, cause=cause, stored=stored, now=now)


def _differing(stored: Sequence[str], now: Sequence[str]) -> tuple[str, str]:
    """The texts of two lists that differ from their counterparts, each side as one text."""
    pairs = itertools.zip_longest(stored, now, fillvalue="(nothing)")
    unequal = [pair for pair in pairs if pair[0] != pair[1]]
    return "\n".join(pair[0] for pair in unequal), "\n".join(pair[1] for pair in unequal)
