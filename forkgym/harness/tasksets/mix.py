"""Several environments in one run. Each task names its own, in its `_env` field."""

import logging
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, suggest
from forkgym.core.messages import Message
from forkgym.core.task import ENV, Task
from forkgym.envs.data.splits import role_of
from forkgym.envs.data.tasks import load_tasks
from forkgym.envs.forking.copying import AnyEnv
from forkgym.harness.config.schema import Budgets, Holdout, Member, RunConfig
from forkgym.harness.tasksets.division import Division, apart_from
from forkgym.harness.tasksets.taskset import TaskSet, drawn_at

log = logging.getLogger(__name__)


class Mix(TaskSet):
    """A task set made of one `TaskSet` for each member of the config's `mix`."""

    def __init__(self, config: RunConfig, data: Any) -> None:
        """`data` holds tasks that a run of this mix has stored."""
        self._members: dict[str, Member] = {}
        for member in config.mix:
            name = member.name or re.sub(r"-v\d+$", "", re.split("[/:]", member.env)[-1])
            if self._members.setdefault(name, member) is not member:
                raise UsageError(f"Two members of the mix are called {name!r}. Give each a name.")
        self._stored = None if data is None else _by_member(load_tasks(data), [*self._members])
        self._parts = {
            name: TaskSet(
                m.env, m.env_args, m.data, m.columns, [*m.wrappers, *config.wrappers], m.encoding
            )
            for name, m in self._members.items()
        }
        self._env = config.env

    async def load(self, eval_data: Any = None) -> None:
        if eval_data is not None:
            raise UsageError("In a mix, give eval_data in each member's own table.")
        for name in self._parts:
            await self.load_member(name)
        parts = self._parts
        self.tasks = [task for name in parts for task in tagged(name, parts[name].tasks)]
        # A mix forks only as well as the member that forks worst.
        modes = (part.fork_mode for part in parts.values())
        self.fork_mode = max(modes, key=("copy", "replay", "none").index)
        self.exclusive = any(part.exclusive for part in parts.values())
        self._max_turns = max(part.fitted(Budgets()).max_turns for part in parts.values())

        def oracle(task: Task, messages: Sequence[Message]) -> Any:
            return self.script("oracle", task)(task, messages)

        title = f"The mix of {', '.join(parts)}"
        self.kind = type(title, (), {"oracle": staticmethod(oracle), "__module__": __name__})

    async def load_member(self, name: str) -> None:
        """Load only the task set that `parts` has under this name."""
        try:
            await self._parts[name].load(self._members[name].eval_data)
        except UsageError as error:
            raise UsageError(f"In {name}: {error}") from None

    @property
    def parts(self) -> dict[str, TaskSet]:
        """The task set of each member, by its name."""
        return self._parts

    def share_of(self, count: int) -> int:
        """How many of a run's `count` validation tasks each member has."""
        return max(1, count // len(self._parts)) if count else 0

    @property
    def makers(self) -> list[Any]:
        return [maker for part in self._parts.values() for maker in part.makers]

    @property
    def files(self) -> list[Path]:
        return [file for part in self._parts.values() for file in part.files]

    async def begin(self, task: Task) -> tuple[AnyEnv, Task | None]:
        return await self._parts[task[ENV]].begin(task)

    def script(self, name: str, task: Task) -> Any:
        return self._parts[task[ENV]].script(name, task)

    def for_eval(
        self, split: str | None, limit: int | None, holdout: Holdout | None = None
    ) -> list[Task]:
        if holdout is not None:
            holdout = holdout.model_copy(update={"tasks": self.share_of(holdout.tasks)})
        tasks = []
        for name, part in self._parts.items():
            try:
                if self._stored is not None:
                    chosen = part.prepared(self._stored[name])[:limit]
                else:
                    chosen = part.for_eval(split, limit, holdout)
            except UsageError as error:
                raise UsageError(f"In {name}: {error}") from None
            tasks += tagged(name, chosen)
        return tasks

    @property
    def eval_data(self) -> list[Task]:
        """No tasks, since in a mix only the members take `eval_data`."""
        return []

    @property
    def seeded(self) -> bool:
        return any(part.seeded for part in self._parts.values())

    def reserved(self) -> list[Task]:
        return [task for part in self._parts.values() for task in part.reserved()]

    def for_training(self, count: int, seed: int) -> Division:
        if self._stored is not None:
            raise UsageError("In a mix, give data in each member's own table.")
        share = self.share_of(count)
        divisions = {name: part.for_training(share, seed) for name, part in self._parts.items()}
        train, validation, evaluation = [], [], []
        for name, own in divisions.items():
            kept = self._apart_from_others(name, divisions)
            if not kept.train:
                raise UsageError(f"In {name}: other members hold out all of its training tasks.")
            if repeats := len(own.train) - len(kept.train):
                log.warning(
                    "%d tasks of %s are held out by another member, and are not trained on.",
                    repeats,
                    name,
                )
            train += tagged(name, kept.train)
            validation += tagged(name, kept.validation)
            evaluation += tagged(name, kept.evaluation)
        if not all(own.evaluation for own in divisions.values()):
            evaluation = []  # a score without one of the members would pass for the whole mix's
        return Division(train, validation, evaluation)

    def _apart_from_others(self, name: str, divisions: dict[str, Division]) -> Division:
        """A member's tasks, less those that another member holds out. They may share a file."""
        train, validation, evaluation = divisions[name]
        member = self._members[name]
        for other_name, other in self._members.items():
            part = self._parts[other_name]
            if other is member or part.seeded:  # seeded tasks are equal only in name
                continue
            # Unrelated data sets may number their groups alike.
            has_same_data = member.data is not None and member.data == other.data
            by_group = has_same_data or member.env == other.env
            theirs, reserved = divisions[other_name], part.reserved()
            held = [*theirs.validation, *theirs.evaluation, *reserved]
            train = apart_from(train, held, by_group=by_group)
            test = [task for task in reserved if role_of(task.split) == "test"]
            validation = apart_from(validation, test, by_group=by_group)
        return Division(train, validation, evaluation)

    def batch(self, tasks: Sequence[Task], step: int, size: int, seed: int) -> list[Task]:
        """The tasks of a step. Members take turns by their weights, so their shares are exact."""
        weights = {name: member.weight for name, member in self._members.items()}
        return self.weighted_batch(weights, tasks, step, size, seed)

    def weighted_batch(
        self, weights: Mapping[str, float], tasks: Sequence[Task], step: int, size: int, seed: int
    ) -> list[Task]:
        """Like `batch`, from the members that `weights` names, and with those weights."""
        members = [name for name in self._parts if name in weights]
        own = {name: [task for task in tasks if task[ENV] == name] for name in members}
        taken: Counter[str] = Counter()
        names = []
        for _ in range((step + 1) * size):
            furthest_behind = min(own, key=lambda n: (taken[n] + 0.5) / weights[n])
            names.append(furthest_behind)
            taken[furthest_behind] += 1
        names = names[step * size :]
        drawn = {
            name: iter(drawn_at(own[name], range(taken[name] - count, taken[name]), seed))
            for name, count in Counter(names).items()
        }
        return [next(drawn[name]) for name in names]


def tagged(name: str, tasks: list[Task]) -> list[Task]:
    """Note in each task that it belongs to the member `name`, and return the tasks."""
    for task in tasks:
        task[ENV] = name
    return tasks


def _by_member(rows: list[Task], names: list[str]) -> dict[str, list[Task]]:
    found: dict[str, list[Task]] = {name: [] for name in names}
    for row in rows:
        if (name := row.pop(ENV, None)) is None:
            raise UsageError("In a mix, give data in each member's own table.")
        if name not in found:
            raise UsageError(f"{row.origin}: the mix has no {name!r}. {suggest(str(name), names)}")
        found[name].append(row)
    return found
