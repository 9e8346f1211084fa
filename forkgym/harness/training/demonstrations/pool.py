"""Episodes to imitate: an oracle's, a run's, or those in a file of chats."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from forkgym.agents.context import Context
from forkgym.agents.memory import Memory
from forkgym.agents.scripted import ScriptedPolicy
from forkgym.algos.growth.flat import Flat
from forkgym.core.errors import UsageError
from forkgym.core.messages import Message
from forkgym.core.task import Task, derive_seed, digest
from forkgym.core.tree import (
    APPROVED,
    OFFLINE_ADVANTAGE,
    Episode,
    Tree,
    learnable_turns,
)
from forkgym.core.tree_format import read_trees
from forkgym.envs.data.rows import read_rows
from forkgym.harness.backends.backend import ORACLE
from forkgym.harness.config.schema import NO_ENV, TrainConfig
from forkgym.harness.metrics.attempts import drop_later_attempts
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.tasksets.taskset import TaskSet, drawn_at
from forkgym.harness.training.demonstrations.chat_files import read_chats
from forkgym.harness.training.demonstrations.held_out import HeldOutTasks, plays_held_out_tasks
from forkgym.harness.training.demonstrations.retokenize import UnusableError, as_sampled

log = logging.getLogger(__name__)


class Demonstration(NamedTuple):
    """One demonstration: a task, and the episode to imitate on it."""

    task: Task
    episode: Episode | None = None
    """None if the oracle has yet to play the task."""
    advantage: float | None = None
    """Its reward less its task's mean, if a part `needs` `offline_advantages`."""


class Demonstrations:
    """A run's demonstrations: a pool of `good` ones and, with `failures`, a pool of `failed`."""

    def __init__(
        self,
        config: TrainConfig,
        taskset: TaskSet,
        tasks: list[Task],
        *,
        failures: bool,
    ) -> None:
        self._config, self._taskset, self._tasks = config, taskset, tasks
        self._sources = config.demonstrations or (ORACLE,)
        self._held_out = HeldOutTasks(taskset, tasks)
        self._has_rewards = False
        self._warned: set[str] = set()
        self.skipped: Counter[str] = Counter()
        """How many demonstrations were left out for each reason, since this was last cleared."""
        self.pools: dict[str, list[Demonstration]] = {"good": [], "failed": []}
        marks = []
        for source in dict.fromkeys(self._sources):
            before = len(self)
            for pool, shown, mark in self._read(source):
                if failures or pool == "good":
                    self.pools[pool].append(shown)
                    marks.append(mark)
            if before == len(self):
                raise UsageError(
                    f"{source} has nothing to imitate on a task that is not held out: no chat, and "
                    "no finished episode that succeeded or reached min_reward."
                )
        self.hash = digest(marks)
        if config.min_reward is not None and not self._has_rewards:
            raise UsageError("min_reward has no effect on chats, which have no rewards.")
        if failures and not all(self.pools.values()):
            raise UsageError(
                f"The growth rule {config.growth['name']!r} needs both good and failed episodes. "
                "Give --demonstrations for a run that has both, or for the oracle and a run."
            )

    def __len__(self) -> int:
        return sum(map(len, self.pools.values()))

    async def draw(
        self, pool: str, places: range, cue: str | None, memory: Memory, limit: int | None
    ) -> list[Tree]:
        """The demonstrations at these places of a pool's endless order, in the model's tokens.

        The oracle plays its tasks now. An unusable demonstration is left out, and counted in
        `skipped`.
        """
        seed = derive_seed(self._config.seed, "demonstrations", pool)
        drawn = self._drawn_at(pool, places, seed)
        played = iter(await self._play([s.task for s in drawn if not s.episode], places.start))
        trees = []
        for task, episode, advantage in drawn:
            try:
                episode = episode or self._passed(next(played))
                trees.append(as_sampled(task, episode, cue, memory, limit))
            except UnusableError as error:
                self._skip(task, *error.args)
                continue
            if advantage is not None:
                trees[-1].meta[OFFLINE_ADVANTAGE] = advantage
        return trees

    def _drawn_at(self, pool: str, places: range, seed: int) -> list[Demonstration]:
        if self._sources == (ORACLE,):  # so that a mix's weights hold
            tasks = self._taskset.batch(self._tasks, 0, places.stop, seed)[places.start :]
            return [Demonstration(task) for task in tasks]
        return drawn_at(self.pools[pool], places, seed)

    def _skip(self, task: Task, reason: str, detail: str = "") -> None:
        self.skipped[reason] += 1
        if reason not in self._warned:
            self._warned.add(reason)
            where = task.origin or f"the task {task.id}"
            log.warning(
                "Warning: a demonstration is left out where %s. First: %s%s",
                reason,
                where,
                f" ({detail})" if detail else "",
            )

    async def _play(self, tasks: list[Task], place: int) -> list[Episode]:
        def oracle(task: Task, messages: list[Message]) -> Any:
            return self._taskset.script(ORACLE, task)(task, messages)

        # An oracle reads the task as the environment words it, and the whole episode.
        budgets = self._config.model_copy(update={"cue": None, "context": Context()})
        seed = derive_seed(self._config.seed, ORACLE, place)
        async with Rollouts(self._taskset.begin, ScriptedPolicy(oracle), budgets, seed) as rollouts:
            return [tree.episodes()[0] for tree in await Flat(episodes=1)(tasks, rollouts)]

    def _passed(self, episode: Episode) -> Episode:
        if not episode.is_good(self._config.min_reward):
            ending = episode.last.error or episode.last.reason or f"it earned {episode.reward:g}"
            raise UnusableError("the oracle fails", ending)
        return episode

    def _read(self, source: str) -> Iterator[tuple[str, Demonstration, str]]:
        """Yield each demonstration of a source as its pool's name, itself, and a content hash."""
        is_played = source == ORACLE or os.path.isdir(source) or holds_trees(source)
        self._has_rewards |= is_played
        if source == ORACLE:
            if self._config.env == NO_ENV:
                raise UsageError("Give --env, to imitate its oracle, or --demonstrations.")
            for task in self._tasks:
                self._taskset.script(ORACLE, task)
                yield "good", Demonstration(task), ORACLE
        elif os.path.isdir(source) and not os.path.isfile(os.path.join(source, "trees.jsonl")):
            raise UsageError(f"{source} is no run folder. Give each file with --demonstrations.")
        elif is_played:
            yield from self._episodes(source)
        else:
            yield from self._chats(source)

    def _chats(self, source: str) -> Iterator[tuple[str, Demonstration, str]]:
        """Yield the chats of a file, as `_read` does."""
        # With an environment, `columns` is for its data.
        columns = self._config.columns if self._config.env == NO_ENV else {}
        left_out = 0
        for row, tree in read_chats(source, columns, self._config.chat.template_args):
            if self._held_out.are_posed_in(tree):
                left_out += 1
            else:
                yield "good", Demonstration(tree.task, tree.episodes()[0]), digest(row)
        if left_out:
            log.warning("%d chats of %s pose held-out tasks, and are left out.", left_out, source)

    def _episodes(self, source: str) -> Iterator[tuple[str, Demonstration, str]]:
        """Yield the episodes of a run or a file of trees, as `_read` does.

        Equal episodes count once, so that a confident policy's favourite does not dominate the
        data.
        """
        seen = set()
        for tree in self._trees_not_held_out(source):
            is_approved = APPROVED in tree.meta
            for episode in tree.episodes() if is_approved else tree.own():
                turns = learnable_turns(episode)
                if not turns:
                    continue
                said = [message.to_dict() for message in turns[-1].conversation()]
                mark = digest(said, tree.meta[APPROVED]) if is_approved else digest(said)
                if said and mark not in seen:
                    seen.add(mark)
                    is_good = is_approved or episode.is_good(self._config.min_reward)
                    pool = "good" if is_good else "failed"
                    yield pool, Demonstration(tree.task, Episode(turns, turns[-1])), mark

    def _trees_not_held_out(self, source: str) -> Iterator[Tree]:
        """Yield a source's trees, but for those of held-out tasks, with their first attempts."""
        held_out = set()
        held_out_there = plays_held_out_tasks(source)
        for tree in read_trees(source):
            if self._held_out.include(tree.task, held_out_there=held_out_there):
                held_out.add(tree.task.fingerprint)
                continue
            drop_later_attempts(tree)
            yield tree
        if held_out:
            log.warning(
                "%d tasks of %s are held out here, and are not imitated.", len(held_out), source
            )


def holds_trees(source: str) -> bool:
    """Whether a file's rows are trees, and not chats."""
    with closing(read_rows(source)) as rows:  # type: ignore[type-var]
        return any({"format", "turns", "task"} <= row.keys() for row in itertools.islice(rows, 1))
