"""Wrappers by name, as a config file lists them."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import gymnasium

from forkgym.core.arguments import fit_to_hints
from forkgym.core.errors import UsageError, describe, suggest
from forkgym.core.loading import load_object
from forkgym.envs.forking.copying import AnyEnv
from forkgym.envs.own_state import copy_arguments, copy_class_state
from forkgym.envs.wrappers.basic import CallCost, ClipObservations, FormatPenalty, TurnLimit
from forkgym.envs.wrappers.compose import Compose
from forkgym.envs.wrappers.rubric import Rubric
from forkgym.envs.wrappers.simulated_user import SimulatedUser

WRAPPERS: dict[str, Callable[..., AnyEnv]] = {
    "call_cost": CallCost,
    "clip_observations": ClipObservations,
    "compose": Compose,
    "format_penalty": FormatPenalty,
    "rubric": Rubric,
    "simulated_user": SimulatedUser,
    "turn_limit": TurnLimit,
}


def wrapped(
    make: Callable[[], AnyEnv], wrappers: Sequence[Mapping[str, Any]]
) -> Callable[[], AnyEnv]:
    """Return a function that makes an environment with `make`, and puts the wrappers around it.

    Each entry of `wrappers` has a `name` and the wrapper's arguments. The first is the innermost.
    """
    layers = [_layer(dict(entry)) for entry in wrappers]

    def make_wrapped() -> AnyEnv:
        env = make()
        for name, kind, arguments in layers:
            try:
                env = kind(env, **copy_arguments(kind, arguments))
                if isinstance(env, gymnasium.Wrapper):
                    copy_class_state(env, gymnasium.Wrapper)
            except Exception as error:
                cause = describe(error).removeprefix("env_args.")
                raise UsageError(f"In the wrapper {name}: {cause}") from None
        return env

    return make_wrapped


def _layer(arguments: dict[str, Any]) -> tuple[str, Callable[..., AnyEnv], dict[str, Any]]:
    name = str(arguments.pop("name", ""))
    kind = load_object(name) if ":" in name else WRAPPERS.get(name)
    if kind is None:
        raise UsageError(f"Unknown wrapper {name!r}. {suggest(name, WRAPPERS)}")
    try:
        inspect.signature(kind).bind(None, **arguments)
    except TypeError as error:
        raise UsageError(f"In the wrapper {name}: {error}.") from None
    try:
        return name, kind, fit_to_hints(kind, arguments)
    except UsageError as error:
        raise UsageError(f"In the wrapper {name}: {error}") from None
