"""A run's environment, and which of its tasks are trained on or evaluated."""

import inspect
import logging
import random
import sys
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from forkgym.core.concurrency import DeadlineError, Worker
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.loading import located
from forkgym.core.task import GROUP, Task, derive_seed
from forkgym.envs.data.rows import Columns
from forkgym.envs.data.tasks import first_split, in_split, load_tasks
from forkgym.envs.driver import Driver
from forkgym.envs.env import Env, prepare
from forkgym.envs.forking.copying import AnyEnv
from forkgym.envs.forking.saving import fork_mode
from forkgym.envs.maker import Maker
from forkgym.envs.registry import env_factory, installed, registered
from forkgym.envs.wrappers.named import wrapped
from forkgym.harness.config.schema import Budgets, TrainConfig

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Budgets)
T = TypeVar("T")
HELD_OUT = ("validation", "valid", "val", "dev", "test")
_SEEDED_EPISODES = 100


class TaskSet:
    """An environment with its tasks, and their division into training and held-out tasks.

    Await `load` before any other use.
    """

    def __init__(
        self,
        env: Any,
        arguments: dict[str, Any],
        data: Any,
        columns: Columns | None = None,
        wrappers: Sequence[dict[str, Any]] = (),
        encoding: str | None = None,
    ) -> None:
        """`env` and `data` are names, or the Python objects given instead."""
        self.make = wrapped(env_factory(env, arguments), wrappers)
        self._maker = Maker()
        self._make_timeout = Env.load_timeout
        """The constructor's deadline. The first call may fill caches, and so gets longer."""
        self._env = env
        self._data = data
        self._columns = columns
        self._encoding = encoding
        self._given: list[Task] | None = None
        self.tasks: list[Task] = []
        """All loaded tasks. Empty for an environment that makes its episodes from the seed."""

    async def load(self, eval_data: Any = None) -> None:
        """Read the tasks and any `eval_data`, and learn the environment's class and limits."""
        if self._columns and self._data is None and eval_data is None:
            raise UsageError("`columns` names the columns of --data, which was not given.")
        env = await self.new_env()
        self.kind = type(env.unwrapped)
        base = env.unwrapped if isinstance(env.unwrapped, Env) else Env
        timeout = base.load_timeout
        worker = Worker()
        try:
            self.tasks = await worker.call(self._read, env.unwrapped, self._data, timeout=timeout)
            if eval_data is not None:
                self._given = await worker.call(
                    self._read, env.unwrapped, eval_data, timeout=timeout
                )
        except DeadlineError as error:
            raise UsageError(f"Cannot load the tasks: {error}. Raise load_timeout.") from None
        except ForkgymError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot load the tasks: {located(error)}") from error
        finally:
            worker.stop()
            await Driver(env).close()
        # Only now, since a remote environment learns these with its tasks.
        self.fork_mode = fork_mode(env)
        self._max_turns, self.exclusive = base.max_turns, base.exclusive
        self._make_timeout = None if base is Env else base.timeout

    async def new_env(self) -> AnyEnv:
        """Make a new environment, under a deadline."""
        return await self._maker.make(self.make, self._make_timeout)

    async def begin(self, task: Task) -> tuple[AnyEnv, Task | None]:
        """A new environment, and what to reset it with."""
        return await self.new_env(), task if self.tasks else None

    def batch(self, tasks: Sequence[Task], step: int, size: int, seed: int) -> list[Task]:
        """The `size` tasks of a training step. Steps are counted from 0."""
        return drawn_at(tasks, range(step * size, (step + 1) * size), seed)

    def script(self, name: str, task: Task) -> Any:
        """The `oracle` or `privileged` function of the task's environment."""
        if (found := getattr(self.kind, name, None)) is None:
            raise UsageError(f"{self.kind.__name__} has no `{name}` function.")
        return found

    def prepared(self, rows: list[Task]) -> list[Task]:
        """The loaded tasks that match rows stored by an earlier run, ready for episodes again."""
        if not self.tasks:
            return rows
        known = {task.fingerprint: task for task in (*self.tasks, *(self._given or ()))}
        if missing := [row.id for row in rows if row.fingerprint not in known]:
            raise UsageError(f"The task {missing[0]} is no longer in its data. Give --split.")
        return [known[row.fingerprint] for row in rows]

    def fitted(self, config: C) -> C:
        """The config with the environment's own limits, where it sets none."""
        limits = {"max_turns": self._max_turns, "concurrency": 1 if self.exclusive else None}
        given = config.model_fields_set
        if self.exclusive and "concurrency" in given and config.concurrency > 1:
            raise UsageError(
                f"{self.kind.__name__} has episodes that share state, so concurrency must be 1."
            )
        if self.exclusive and getattr(getattr(config, "ray", None), "workers", 0) > 1:
            raise UsageError(f"{self.kind.__name__} has episodes that share state. Use one worker.")
        return config.model_copy(update={k: v for k, v in limits.items() if v and k not in given})

    def _read(self, env: object, data: Any) -> list[Task]:
        rows = None if data is None else load_tasks(data, self._columns, self._encoding)
        if data is None and self._encoding and isinstance(env, Env) and env._family.source:
            # The file that `register` or `env_args.data` names.
            env._family.source = load_tasks(env._family.source, encoding=self._encoding)
        if rows == []:
            raise UsageError("The data holds no tasks.")
        return prepare(env, rows) if isinstance(env, Env) else rows or []

    @property
    def seeded(self) -> bool:
        """Whether some episodes are made from the seed alone, so that a task never comes again."""
        return not self.tasks

    @property
    def file(self) -> Path | None:
        """The file that defines the environment, if it is the user's own."""
        return file_of(self.kind)

    @property
    def files(self) -> list[Path]:
        """The user's own files that define the environment and its base classes."""
        return [*dict.fromkeys(filter(None, map(file_of, self.kind.__mro__)))]

    @property
    def source(self) -> str | None:
        """How another process could make the same environment, if its name here is not enough."""
        if self.file and self._env in list(registered):
            return None if self._env in installed() else f"{self.file}:{self._env}"
        findable = self.file and self._env is self.kind and "." not in self.kind.__qualname__
        return f"{self.file}:{self.kind.__qualname__}" if findable else None

    def for_eval(
        self, split: str | None, limit: int | None, *, training_data: bool = False
    ) -> list[Task]:
        """The tasks to evaluate on: at most `limit`, and only those of `split` if it is given.

        Without a `split`, these are the held-out tasks, or all tasks if none is held out. But
        `data` that was given for this evaluation, and so is not `training_data`, is taken whole.
        """
        if self._given is not None:
            held = in_split(self._given, split) if split else first_split(self._given, *HELD_OUT)
            return (held or self._given)[:limit]
        if split is not None:
            return in_split(self.tasks, split)[:limit]
        if not self.tasks:
            return _seeded("test", limit or _SEEDED_EPISODES)
        whole = self._data is not None and not training_data
        splits = {task.split for task in self.tasks}
        if whole and "train" in splits and len(splits) > 1:
            log.warning("The data has several splits, `train` too. To take one, give --split.")
        held = [] if whole else first_split(self.tasks, *reversed(HELD_OUT))
        return (held or self.tasks)[:limit]

    def reserved(self) -> list[Task]:
        """The tasks that the data itself sets aside."""
        given = self._given or []
        own = [task for task in self.tasks if task.split in HELD_OUT]
        return own + (first_split(given, *HELD_OUT) or given)

    def for_training(self, count: int, seed: int) -> tuple[list[Task], list[Task]]:
        """Tasks to train on, and at most `count` to validate on. No problem is in both."""
        if not self.tasks:
            if self._given is not None:
                raise UsageError("There is eval_data but nothing to train on. Give --data.")
            return _seeded("train", 1024), _seeded("test", count)
        named = {task.split for task in self.tasks} - {None, "train", *HELD_OUT}
        if named:
            log.warning("Tasks of the splits %s are not used.", sorted(map(str, named)))
        train = [task for task in self.tasks if task.split in (None, "train")]
        if not train:
            raise UsageError("No task is for training: its `split` must be 'train' or absent.")
        reserved = self.reserved()
        held = first_split(reserved, *HELD_OUT)
        if self._given is not None:
            held = first_split(self._given, *HELD_OUT) or self._given
        if held:
            taken = {task.fingerprint for task in (*held, *reserved)}
            if repeats := sum(task.fingerprint in taken for task in train):
                log.warning("%d training tasks are also held out, and are not trained on.", repeats)
        else:
            # By content, so that the order of the rows does not matter and copies stay together.
            marks = {task.fingerprint: str(task.get(GROUP, task.fingerprint)) for task in train}
            order = sorted({*marks.values()}, key=lambda mark: derive_seed(seed, "held out", mark))
            groups = set(order[: min(count, max(1, len(order) // 10))])
            distinct = {t.fingerprint: t for t in train if marks[t.fingerprint] in groups}
            taken, held = set(distinct), list(distinct.values())
        train = [task for task in train if task.fingerprint not in taken]
        if not train:
            raise UsageError(
                "No task is left to train on once the validation tasks are held out. Add tasks, "
                "give other --eval-data, or set validation.tasks=0."
            )
        if len(held) > count:
            # A file may be sorted by kind or difficulty, so its first rows are no fair sample.
            chosen = sorted(random.Random(0).sample(range(len(held)), count))
            held = [held[index] for index in chosen]
        return train, held


class NoEnv(TaskSet):
    """The task set of a supervised run that only reads files. It has nothing to validate on."""

    def __init__(self, config: TrainConfig) -> None:
        for key in ("data", "eval_data", "env_args", "wrappers", "encoding"):
            if getattr(config, key):
                raise UsageError(
                    f"{key} is for an environment to play, and there is no --env. Chats are only "
                    "imitated, and are given with --demonstrations."
                )
        super().__init__(Env, {}, None)

    def for_training(self, count: int, seed: int) -> tuple[list[Task], list[Task]]:
        return super().for_training(0, seed)


def drawn_at(tasks: Sequence[T], places: range, seed: int) -> list[T]:
    """The tasks at these places of training's endless order. Each pass is shuffled anew."""

    @cache
    def order(epoch: int) -> list[int]:
        rng = random.Random(derive_seed(seed, "order", epoch))
        return rng.sample(range(len(tasks)), len(tasks))

    drawn = []
    for place in places:
        epoch, position = divmod(place, len(tasks))
        drawn.append(tasks[order(epoch)[position]])
    return drawn


def file_of(kind: Any) -> Path | None:
    """The source file of a class or function. None for forkgym's, Gymnasium's and Python's own."""
    module = getattr(kind, "__module__", None) or ""
    if module.partition(".")[0] in ("forkgym", "gymnasium", *sys.stdlib_module_names):
        return None
    try:
        file = inspect.getsourcefile(kind)
    except (TypeError, OSError):
        return None
    return Path(file) if file else None


def _seeded(split: str, count: int) -> list[Task]:
    return [Task(id=f"{split}-{number}") for number in range(count)]
