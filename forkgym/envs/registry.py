"""Environments by name, in Gymnasium's registry."""

import dataclasses
import functools
import inspect
import logging
import os
import sys
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import gymnasium

from forkgym.core.arguments import fit_to_hints
from forkgym.core.errors import ForkgymError, UsageError, suggest
from forkgym.core.loading import load_module, load_object, located
from forkgym.core.plugins import plugins
from forkgym.envs.data.rows import File, is_hub
from forkgym.envs.data.tasks import TaskSource
from forkgym.envs.entry_points import add_entry_point
from forkgym.envs.env import Env
from forkgym.envs.forking.copying import AnyEnv
from forkgym.envs.own_state import copy_arguments, copy_class_state

log = logging.getLogger(__name__)

C = TypeVar("C", bound=type[Env])

registered: dict[str, type[Env]] = {}
"""The classes that `register` added, by id. Gymnasium's registry also holds other environments."""


def register(id: str, *, tasks: TaskSource | None = None, **defaults: Any) -> Callable[[C], C]:
    """Make a class decorator that gives an `Env` an id in forkgym and in `gymnasium.make`.

    Args:
        id: A Gymnasium id, such as `"demo/Stock-v0"`.
        tasks: A path that `read_tasks` takes, a dict of such paths by split, or a list of rows. A
            relative path is looked for beside the class's file, then in the working directory.
        **defaults: Arguments for the class's constructor.

    Returns:
        The decorator, which returns the class itself.

    Raises:
        UsageError: If the id is malformed, or the class is not a subclass of `Env`.

    Example:
        @forkgym.register("demo/Quiz-v0", tasks=[{"question": "2 + 2?", "answer": "4"}])
        class Quiz(forkgym.Env):
            def start(self, task):
                return task["question"]

            def score(self, answer):
                return float(answer == self.task["answer"])
    """
    try:
        gymnasium.envs.registration.parse_env_id(id)
    except (gymnasium.error.Error, TypeError) as error:
        raise UsageError(f"{id!r} is not an environment id such as 'demo/Stock-v0'.") from error

    def add(cls: C) -> C:
        if not (isinstance(cls, type) and issubclass(cls, Env)):
            raise UsageError("forkgym.register takes a subclass of forkgym.Env or ToolEnv.")
        source = cls._source if tasks is None else _anchored(tasks, cls)
        if "_source" not in vars(cls):
            cls._source = source

        def create(**kwargs: Any) -> Env:
            env = cls(**kwargs)
            if env._family.source is cls._source:  # its constructor chose no other
                env._family.source = source  # one class may have several ids
            return env

        earlier = registered.get(id)
        if earlier and earlier.__qualname__ != cls.__qualname__:
            log.warning("Warning: %s was %s, and is now %s.", id, earlier.__name__, cls.__name__)
        gymnasium.registry.pop(id, None)  # running a notebook cell again is no mistake
        entry_point = add_entry_point(id, cls.__module__, create)
        # Without Gymnasium's own wrappers, which would hide the async methods.
        gymnasium.register(
            id, entry_point, order_enforce=False, disable_env_checker=True, kwargs=defaults
        )
        registered[id] = cls
        return cls

    return add


@functools.cache
def installed() -> set[str]:
    """Import the packages that offer environments. Returns their ids."""
    packages = {
        getattr(loaded, "__module__", None) or loaded.__name__
        for _, loaded in plugins("forkgym.envs")
    }
    tops = {name.partition(".")[0] for name in packages}
    return {id for id, cls in registered.items() if cls.__module__.partition(".")[0] in tops}


def _anchored(tasks: TaskSource, cls: type) -> TaskSource:
    """Make a task source's paths absolute, looking beside the class's file first."""
    class_file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    home = Path(class_file).parent if class_file else Path()

    def find(file: File) -> File:
        if is_hub(file):
            return file
        as_given = Path(file).expanduser()
        beside_class = home / as_given
        if as_given.exists() and not beside_class.exists():
            return as_given.absolute()
        return beside_class.absolute()

    if isinstance(tasks, str | os.PathLike):
        return find(tasks)
    if isinstance(tasks, Mapping):
        if not all(isinstance(file, str | os.PathLike) for file in tasks.values()):
            raise UsageError("Tasks by split must be files. In a list, give each row a `split`.")
        return {split: find(file) for split, file in tasks.items()}
    return list(tasks)


def env_factory(
    env: str | Callable[..., AnyEnv], arguments: Mapping[str, Any]
) -> Callable[[], AnyEnv]:
    """Return a function that makes a new environment with these arguments at each call.

    `env` is an id, `file.py:Class`, `module:Class` or a callable. The arguments are converted to
    its type hints.
    """
    target = _resolve(env) if isinstance(env, str) else env
    if isinstance(target, gymnasium.Env) or not (isinstance(target, str) or callable(target)):
        raise UsageError("env must be an id, a class, or a function that makes a new environment.")
    # A registered class has its id's tasks and defaults.
    ids = [key for key, cls in registered.items() if cls is target]
    if len(ids) > 1:
        raise UsageError(f"The class has several ids. Give one, as ID or FILE.py:ID: {ids}.")
    target = ids[0] if ids else target
    maker = registered.get(target) if isinstance(target, str) else target
    if maker is not None:
        _check_arguments(maker, arguments)
    elif isinstance(target, str) and arguments:
        maker = _gymnasium_creator(target)
    if maker is not None:
        arguments = fit_to_hints(maker, arguments, "env_args.")

    made_so_far: weakref.WeakValueDictionary[int, AnyEnv] = weakref.WeakValueDictionary()

    def make() -> AnyEnv:
        try:
            own = copy_arguments(maker, arguments)
            made = _by_id(target, own) if isinstance(target, str) else target(**own)
        except ForkgymError:
            raise
        except Exception as error:
            raise UsageError(f"Cannot make the environment: {located(error)}") from error
        if not isinstance(made, gymnasium.Env):
            raise UsageError(f"{env} made a {type(made).__name__}, not a Gymnasium environment.")
        base = made.unwrapped
        if id(base) in made_so_far:
            raise UsageError("The env function must make a new environment each time it is called.")
        made_so_far[id(base)] = base
        if not isinstance(base, Env):  # which has done this before its constructor ran
            copy_class_state(base, gymnasium.Env)
        return made

    return make


def _gymnasium_creator(id: str) -> Callable[..., Any] | None:
    """The class or the function behind an id that was registered with Gymnasium alone."""
    entry_point = gymnasium.spec(id).entry_point
    if not isinstance(entry_point, str):
        return entry_point
    try:
        return gymnasium.envs.registration.load_env_creator(entry_point)
    except Exception as error:
        raise UsageError(f"Cannot make the environment: {located(error)}") from error


def _by_id(id: str, arguments: Mapping[str, Any]) -> AnyEnv:
    if id in registered and "max_episode_steps" in arguments:  # `gymnasium.make` would take it
        rest, spec = dict(arguments), gymnasium.spec(id)
        own = {"max_episode_steps": rest.pop("max_episode_steps")}
        return gymnasium.make(dataclasses.replace(spec, kwargs=spec.kwargs | own), **rest)
    return gymnasium.make(id, disable_env_checker=True, **arguments)


def _resolve(name: str) -> str | Callable[..., AnyEnv]:
    if name not in gymnasium.registry and ":" not in name:
        installed()
    if name in gymnasium.registry:
        return name
    if "://" in name:
        raise UsageError("For a server, give --env forkgym/OpenEnv-v0 --set env_args.url=URL.")
    if name.endswith(".py"):
        raise UsageError(f"Name the class too, as in {name}:MyEnv.")
    if ":" not in name:
        raise UsageError(
            f"Unknown environment {name!r}. {suggest(name, registered)} "
            "Give your own as FILE.py:Class."
        )
    source, _, id = name.rpartition(":")
    if not id.isidentifier():  # an id that the file registers
        load_module(source)
        return _resolve(id)
    found: Callable[..., AnyEnv] = load_object(name)
    if not callable(found):
        raise UsageError(f"{name} is not an environment class or a function that makes one.")
    return found


def _check_arguments(maker: Callable[..., Any], arguments: Mapping[str, Any]) -> None:
    parameters = inspect.signature(maker.__init__ if isinstance(maker, type) else maker).parameters  # type: ignore[misc]
    if [*parameters] == ["task", "base_url"]:
        raise UsageError("That function takes a base URL. Give an agent with --agent.")
    if all(p.kind is not p.VAR_KEYWORD for p in parameters.values()):
        known = parameters.keys() - {"self"}
        if refused := sorted(arguments.keys() - known):
            key = refused[0]
            raise UsageError(f"Unknown setting 'env_args.{key}'. {suggest(key, known)}")
