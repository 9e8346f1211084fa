"""Deep-copy an environment and its wrappers, or say which attribute cannot be copied."""

import copy
import dis
import gc
import random
import types
from collections import deque
from collections.abc import Iterable
from typing import Any, TypeVar

import gymnasium

from forkgym.core.errors import ForkError, describe
from forkgym.envs.forking.forkable import Forkable

AnyEnv = gymnasium.Env[Any, Any]

E = TypeVar("E", bound=AnyEnv)

NOT_STATE = ("spec", "_cached_spec", "_saved_kwargs", "_family", "_worker")
"""Attributes that are no part of an episode, and that copies therefore share."""


def layers_of(env: AnyEnv) -> list[AnyEnv]:
    """List an environment's wrappers from the outermost in, and last the environment itself."""
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def copy_stack(env: E, *, without: Iterable[str] = (), base: AnyEnv | None = None) -> E:
    """Deep-copy an environment with all of its wrappers.

    `without` names attributes of the innermost environment to leave out. With `base`, only the
    wrappers are copied, and are put around `base`.

    The copy is made attribute by attribute, since `deepcopy` silently restarts an `EzPickle`
    environment.
    """
    layers = layers_of(env)
    memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers}
    if base is not None:
        memo[id(layers.pop())] = base
    for layer in layers:
        shared = getattr(layer, "shared", ()) if isinstance(layer, Forkable) else ()
        kept = (vars(layer).get(key) for key in (*NOT_STATE, *shared))
        memo.update((id(value), value) for value in kept)
    for layer in layers:
        left_out = set(without) if layer is env.unwrapped else set()
        clone = memo[id(layer)]
        for key, value in vars(layer).items():
            if key in left_out:
                continue
            try:
                # Under the key `id(memo)`, `deepcopy` lists the originals that it has copied.
                copied_before = len(memo.get(id(memo), ()))
                vars(clone)[key] = copy.deepcopy(value, memo)
                just_copied = memo.get(id(memo), ())[copied_before:]
                parts = [value, *gc.get_referents(*just_copied)]
                is_shared = key in (*NOT_STATE, *getattr(layer, "shared", ()))
                if not is_shared and any(_holds_state(part, layers) for part in parts):
                    raise TypeError("a function in it would go on using the original's state")
            except Exception as error:
                raise ForkError(
                    f"{type(layer).__name__}.{key} cannot be copied for a fork "
                    f"({describe(error)}). List it in `shared`, cover it with `snapshot` and "
                    "`restore`, or set fork_mode to 'replay' or 'none'."
                ) from error
    clone_of_env: E = memo[id(env)]
    return clone_of_env


def _holds_state(value: object, layers: list[AnyEnv]) -> bool:
    """Whether a value is a function tied to this episode's state, which `deepcopy` cannot copy."""
    mutable = (dict, list, set, deque)
    if isinstance(value, types.BuiltinMethodType):
        is_global = value.__self__ is random.random.__self__  # type: ignore[attr-defined]
        return isinstance(value.__self__, (*mutable, random.Random)) and not is_global
    if not isinstance(value, types.FunctionType) or not value.__closure__:
        return False
    held = gc.get_referents(*value.__closure__)
    if any(item is layer for item in held for layer in layers):
        return True
    methods = tuple(f"{cls.__qualname__}." for layer in layers for cls in type(layer).__mro__)
    rebinds = any(step.opname == "STORE_DEREF" for step in dis.get_instructions(value))
    made_in_method = value.__qualname__.startswith(methods)
    return made_in_method and (rebinds or any(isinstance(item, mutable) for item in held))
