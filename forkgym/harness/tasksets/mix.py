"""Several environments in one run. Each task names its own, in its `_env` field."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, suggest
from forkgym.core.messages import Message
from forkgym.core.task import ENV, Task
from forkgym.envs.data.tasks import load_tasks
from forkgym.envs.forking.copying import AnyEnv
from forkgym.harness.config.schema import Budgets, Member, RunConfig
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
        for name, part in self._parts.items():
            try:
                await part.load(self._members[name].eval_data)
            except UsageError as error:
                raise UsageError(f"In {name}: {error}") from None
        parts = self._parts
        self.tasks = [task for name in parts for task in _tagged(name, parts[name].tasks)]
        self.fork_mode = "none" if any(p.fork_mode == "none" for p in parts.values()) else "copy"
        self.exclusive = any(part.exclusive for part in parts.values())
        self._max_turns = max(part.fitted(Budgets()).max_turns for part in parts.values())

        def oracle(task: Task, messages: Sequence[Message]) -> Any:
            return self.script("oracle", task)(task, messages)

        title = f"The mix of {', '.join(parts)}"
        self.kind = type(title, (), {"oracle": staticmethod(oracle), "__module__": __name__})

    @property
    def files(self) -> list[Path]:
        return [file for part in self._parts.values() for file in part.files]

    async def begin(self, task: Task) -> tuple[AnyEnv, Task | None]:
        return await self._parts[task[ENV]].begin(task)

    def script(self, name: str, task: Task) -> Any:
        return self._parts[task[ENV]].script(name, task)

    def for_eval(
        self, split: str | None, limit: int | None, *, training_data: bool = False
    ) -> list[Task]:
        tasks = []
        for name, part in self._parts.items():
            if self._stored is not None:
                chosen = part.prepared(self._stored[name])[:limit]
            else:
                chosen = part.for_eval(split, limit, training_data=training_data)
            tasks += _tagged(name, chosen)
        return tasks

    @property
    def seeded(self) -> bool:
        return any(part.seeded for part in self._parts.values())

    def reserved(self) -> list[Task]:
        return [task for part in self._parts.values() for task in part.reserved()]

    def for_training(self, count: int, seed: int) -> tuple[list[Task], list[Task]]:
        if self._stored is not None:
            raise UsageError("In a mix, give data in each member's own table.")
        share = max(1, count // len(self._parts)) if count else 0
        train, held = [], []
        for name, part in self._parts.items():
            own, kept = part.for_training(share, seed)
            train += _tagged(name, own)
            held += _tagged(name, kept)
        # Members may share a file. Seeded tasks are equal only in name, and are left alone.
        reserved = (task for task in held if self._parts[task[ENV]].tasks)
        taken = {task.fingerprint for task in (*reserved, *self.reserved())}
        kept = [task for task in train if task.fingerprint not in taken]
        if repeats := len(train) - len(kept):
            log.warning("%d tasks are held out by another member, and are not trained on.", repeats)
        if refused := sorted(self._parts.keys() - {task[ENV] for task in kept}):
            name = refused[0]
            raise UsageError(f"In {name}: other members hold out all of its training tasks.")
        return kept, held

    def batch(self, tasks: Sequence[Task], step: int, size: int, seed: int) -> list[Task]:
        """The tasks of a step. Members take turns by their weights, so their shares are exact."""
        own = {name: [task for task in tasks if task[ENV] == name] for name in self._parts}
        taken: Counter[str] = Counter()
        names = []
        for _ in range((step + 1) * size):
            furthest_behind = min(own, key=lambda n: (taken[n] + 0.5) / self._members[n].weight)
            names.append(furthest_behind)
            taken[furthest_behind] += 1
        names = names[step * size :]
        drawn = {
            name: iter(drawn_at(own[name], range(taken[name] - count, taken[name]), seed))
            for name, count in Counter(names).items()
        }
        return [next(drawn[name]) for name in names]


def _tagged(name: str, tasks: list[Task]) -> list[Task]:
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
