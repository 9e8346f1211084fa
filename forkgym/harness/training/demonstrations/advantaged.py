"""The episodes of stored runs that beat their task's mean, drawn by how far they did."""

import itertools
import os
import random
from collections import defaultdict
from collections.abc import Iterator
from statistics import mean

from forkgym.core.errors import UsageError
from forkgym.core.task import Task, derive_seed, digest
from forkgym.core.tree import Episode, learnable_turns
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.demonstrations.pool import (
    Demonstration,
    Demonstrations,
    holds_trees,
)


class AdvantagedEpisodes(Demonstrations):
    """A pool in which an episode's advantage is its reward, less its task's mean in its source.

    Forks and guided episodes are no fair sample of the policy that played them, and are left out.
    """

    def __init__(self, config: TrainConfig, taskset: TaskSet, tasks: list[Task]) -> None:
        if not config.demonstrations or config.min_reward is not None:
            raise UsageError(
                "Advantages come from the rewards of a stored run. Give it with --demonstrations, "
                "and no min_reward."
            )
        super().__init__(config, taskset, tasks, failures=False)
        advantages = (shown.advantage or 0.0 for shown in self.pools["good"])
        self._cumulative = list(itertools.accumulate(advantages))

    def _drawn_at(self, pool: str, places: range, seed: int) -> list[Demonstration]:
        rngs = (random.Random(derive_seed(seed, place)) for place in places)
        return [rng.choices(self.pools[pool], cum_weights=self._cumulative)[0] for rng in rngs]

    def _read(self, source: str) -> Iterator[tuple[str, Demonstration, str]]:
        is_run = os.path.isfile(os.path.join(source, "trees.jsonl"))
        if not is_run and not (os.path.isfile(source) and holds_trees(source)):
            raise UsageError(f"{source} is no run and no file of trees, so it has no rewards.")
        by_task: defaultdict[str, list[tuple[Task, Episode]]] = defaultdict(list)
        for tree in self._trees_not_held_out(source):
            by_task[tree.task.key] += [(tree.task, e) for e in tree.own() if not e.forked]
        is_empty = True
        for played in filter(None, by_task.values()):
            value = mean(episode.reward for _, episode in played)
            for task, episode in played:
                advantage = round(episode.reward - value, 9)
                if advantage > 0 and (turns := learnable_turns(episode)):
                    is_empty = False
                    said = [message.to_dict() for message in turns[-1].conversation()]
                    shown = Demonstration(task, Episode(turns, turns[-1]), advantage)
                    yield "good", shown, digest(said, advantage)
        if is_empty:
            raise UsageError(
                f"In {source}, no episode earned more than the others of its task, among the tasks "
                "that are not held out. Give a run with several episodes a task."
            )
