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
from forkgym.core.redaction import remember_secrets
from forkgym.core.task import Task, derive_seed
from forkgym.envs.adapters.suites.env import SuiteEnv
from forkgym.envs.data.rows import Columns
from forkgym.envs.data.splits import is_held_out, role_of, with_role
from forkgym.envs.data.tasks import in_split, load_tasks
from forkgym.envs.driver import Driver
from forkgym.envs.env import Env, prepare
from forkgym.envs.forking.copying import AnyEnv
from forkgym.envs.forking.saving import fork_mode
from forkgym.envs.maker import Maker
from forkgym.envs.registry import env_factory, installed, registered
from forkgym.envs.wrappers.named import wrapped
from forkgym.harness.config.schema import Budgets, Holdout, TrainConfig
from forkgym.harness.tasksets.division import Division, apart_from, divide, set_aside, to_score
from forkgym.harness.tasksets.seeded import seeded_tasks

log = logging.getLogger(__name__)

C = TypeVar("C", bound=Budgets)
T = TypeVar("T")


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
        remember_secrets({"env_args": arguments, "wrappers": wrappers})
        self.make = wrapped(env_factory(env, arguments), wrappers)
        self._maker = Maker()
        self._make_timeout = Env.load_timeout
        """The constructor's deadline. The first call may fill caches, and so gets longer."""
        self._env = env
        self._data = data
        self._columns = columns
        self._encoding = encoding
        self._given: list[Task] | None = None
        self._code_files: list[str] = []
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
        if isinstance(env.unwrapped, SuiteEnv):
            self._code_files = sorted(env.unwrapped.code_files)
        self._max_turns, self.exclusive = base.max_turns, base.exclusive
        self._make_timeout = None if base is Env else base.timeout

    def forks_cheaply(self, *, has_agent: bool) -> bool:
        """Whether a search may fork freely: by a copy, and with no effect outside the copy.

        An agent that runs its own loop holds state of its own, which no copy has.
        """
        return self.fork_mode == "copy" and not self.exclusive and not has_agent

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
        """The `oracle`, `privileged` or `answer` function of the task's environment."""
        if (found := getattr(self.kind, name, None)) is None:
            raise UsageError(f"{self.kind.__name__} has no `{name}` function.")
        return found

    def prepared(self, rows: list[Task]) -> list[Task]:
        """The loaded tasks that match rows stored by an earlier run, ready for episodes again."""
        if not self.tasks:
            return rows
        known = {task.fingerprint: task for task in (*self.tasks, *self.eval_data)}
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
        read = env._read_source if isinstance(env, Env) else load_tasks
        rows = None if data is None else read(data, self._columns, self._encoding)
        if data is None and self._encoding and isinstance(env, Env) and env._family.source:
            # The file that `register` or `env_args.data` names.
            env._family.source = load_tasks(env._family.source, encoding=self._encoding)
        if rows == []:
            raise UsageError("The data holds no tasks.")
        return prepare(env, rows) if isinstance(env, Env) else rows or []

    @property
    def eval_data(self) -> list[Task]:
        """The tasks of the `eval_data` that was given to `load`, if any was."""
        return self._given or []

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
    def makers(self) -> list[Any]:
        """The environment as it was given, its class, and the files of a suite that it plays.

        Their code identifies a run.
        """
        return [self._env, self.kind, *(f"{file}:suite" for file in self._code_files)]

    @property
    def source(self) -> str | None:
        """How another process could make the same environment, if its name here is not enough."""
        if self.file and self._env in list(registered):
            return None if self._env in installed() else f"{self.file}:{self._env}"
        findable = self.file and self._env is self.kind and "." not in self.kind.__qualname__
        return f"{self.file}:{self.kind.__qualname__}" if findable else None

    def for_eval(
        self, split: str | None, limit: int | None, holdout: Holdout | None = None
    ) -> list[Task]:
        """The tasks to evaluate on: at most `limit`, and only those of `split` if it is given.

        Without a `split`, these are the held-out tasks, or all tasks if the data holds out none.
        With a `holdout`, the data is that of a training run, which holds out tasks in any case.
        """
        tasks = self.eval_data or self.tasks
        if not tasks:
            role = role_of(split or "test")
            if role is None:
                raise UsageError("Episodes made from a seed are in train, validation or test.")
            return seeded_tasks(role, limit)
        if split is not None:
            return _named_split(tasks, split)[:limit]
        if holdout is not None:
            chosen = divide(self.tasks, self.eval_data, holdout.tasks, holdout.seed).evaluation
            if not chosen:
                raise UsageError(
                    "With validation.tasks = 0 and no test split, all tasks are trained on. Give "
                    "others with --data, or play these with --split train."
                )
            return chosen[:limit]
        chosen = to_score(tasks)
        if self._data is not None and len(chosen) < len(tasks):
            log.warning(
                "Of the data's %d tasks, the %d of the split %s are taken. For others, give "
                "--split NAME or --split all.",
                len(tasks),
                len(chosen),
                " and ".join(sorted({str(task.split) for task in chosen})),
            )
        return chosen[:limit]

    def reserved(self) -> list[Task]:
        """The tasks that the data itself sets aside."""
        return set_aside(self.tasks, self.eval_data)

    def for_training(self, count: int, seed: int) -> Division:
        """Tasks to train on, at most `count` to validate on, and those to evaluate on later."""
        if not self.tasks:
            if self.eval_data:
                raise UsageError("There is eval_data but nothing to train on. Give --data.")
            validation = seeded_tasks("validation", count)
            return Division(seeded_tasks("train"), validation, seeded_tasks("test"))
        offered = with_role(self.tasks, "train")
        if not offered:
            raise UsageError("No task is for training: its `split` must be 'train' or absent.")
        unused = {task.split for task in self.tasks if not is_held_out(task)}
        unused -= {task.split for task in offered}
        if unused:
            log.warning("Tasks of the splits %s are not used.", sorted(map(str, unused)))
        if repeats := len(offered) - len(apart_from(offered, self.reserved())):
            log.warning(
                "%d training tasks have the content or the `_group` of a held-out one, and are "
                "not trained on.",
                repeats,
            )
        division = divide(self.tasks, self.eval_data, count, seed)
        if not division.train:
            raise UsageError(
                "No task is left to train on once the validation tasks are held out. Add tasks, "
                "give other --eval-data, or set validation.tasks=0."
            )
        return division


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

    def for_training(self, count: int, seed: int) -> Division:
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


def _named_split(tasks: list[Task], split: str) -> list[Task]:
    """The tasks of a split. Where none has that name, `train` also finds `training`, and so on."""
    name = split.strip().lower()
    if not any(task.split == name for task in tasks):
        if name == "all":
            return tasks
        role = role_of(name)
        if role is not None and role == name and (found := with_role(tasks, role)):
            return found
    return in_split(tasks, name)
