"""Fork a whole wrapper stack, by copy or by replay."""

import copy
import dis
import gc
import random
import types
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import gymnasium
import numpy as np

from forkgym.core.concurrency import Worker, run_sync
from forkgym.core.errors import EnvError, ForkError, describe
from forkgym.core.task import derive_seed
from forkgym.envs.env import Env
from forkgym.envs.record import Record

AnyEnv = gymnasium.Env[Any, Any]
E = TypeVar("E", bound=AnyEnv)

# Not part of an episode's state.
_CONSTANT = ("spec", "_cached_spec", "_family", "_worker")


def fork(env: E, seed: int | None = None) -> E:
    """An independent copy of an environment and its wrappers that goes on exactly as it would.

    With a seed, only the copy's future randomness is drawn anew. Close the copy when done.
    """
    return run_sync(afork(env, seed))


async def afork(env: E, seed: int | None = None) -> E:
    saved = await save(env)
    try:
        return await saved.open(seed)
    finally:
        await saved.release()


def fork_mode(env: AnyEnv) -> str:
    """`copy`, `replay` or `none`. Any layer can forbid forks."""
    if any(getattr(layer, "fork_mode", None) == "none" for layer in _layers(env)):
        return "none"
    return str(getattr(env.unwrapped, "fork_mode", "copy"))


@dataclass
class Saved(Generic[E]):
    """An episode frozen at one point. It holds no thread and no resource of its own."""

    stack: E
    snapshot: Mapping[str, Any]
    record: Record | None = None
    """Set where the innermost environment is rebuilt by replay."""

    async def open(self, seed: int | None = None) -> E:
        """A live environment at the saved point."""
        base = self.stack.unwrapped
        if self.record is not None:
            assert isinstance(base, Env)
            env = _copy_stack(self.stack, base=await _replay(base, self.record))
        else:
            env = _copy_stack(self.stack)
            if isinstance(live := env.unwrapped, Env):
                await self._revive(live)
        if seed is not None:
            reseed(env, seed)
        return env

    async def _revive(self, env: Env) -> None:
        if not env.shared:  # a shared connection may be tied to its thread
            env._worker = Worker()
        env._family.members += 1
        try:
            if self.snapshot:
                await env._hook(env.restore, copy.deepcopy(self.snapshot))
        except BaseException:
            env._is_set_up = False
            await env.aclose()
            raise

    async def release(self) -> None:
        """Give up the claim on shared attributes, and close them if it was the last."""
        base = self.stack.unwrapped
        if isinstance(base, Env) and self.record is None and base.shared:
            base._family.members -= 1
            if base._family.members == 0:
                await (await self.open()).unwrapped.aclose()  # type: ignore[attr-defined]


async def save(env: E) -> Saved[E]:
    base = env.unwrapped
    name = type(base).__name__
    mode = fork_mode(env)
    if mode == "none":
        raise ForkError(f"{name} cannot be forked: it declares fork_mode = 'none'.")
    if not isinstance(base, Env):
        if mode != "copy":
            raise ForkError(f"{name} must subclass forkgym.Env to fork by {mode}.")
        return Saved(_copy_stack(env), {})
    if base._worker.stuck:
        raise EnvError(f"{name} cannot be forked while a call that timed out may be running.")
    if mode == "replay":
        if base._record is None:
            raise ForkError(f"{name} forks by replay, so reset it first.")
        blank = [key for key in vars(base) if key not in _CONSTANT]
        return Saved(_copy_stack(env, without=blank), {}, base._record.copy())
    snapshot = {}
    if type(base).snapshot is not Env.snapshot and base._progress is not None:
        snapshot = await base._hook(base.snapshot)
        if not isinstance(snapshot, Mapping):
            raise ForkError(f"{name}.snapshot must return a dict of attribute names and data.")
    # On its own thread, since an attribute's `__deepcopy__` may be tied to it, or slow.
    stack, snapshot = await base._worker.call(
        lambda: (_copy_stack(env, without=snapshot), copy.deepcopy(snapshot))
    )
    if base.shared:
        base._family.members += 1
    return Saved(stack, snapshot)


def _layers(env: AnyEnv) -> list[AnyEnv]:
    layers = [env]
    while isinstance(layers[-1], gymnasium.Wrapper):
        layers.append(layers[-1].env)
    return layers


def _copy_stack(env: E, *, without: Iterable[str] = (), base: AnyEnv | None = None) -> E:
    """Deep-copy each layer, less some attributes of the innermost, or around another innermost.

    Attribute by attribute: `deepcopy` of an `EzPickle` environment silently restarts it.
    """
    layers = _layers(env)
    memo: dict[int, Any] = {id(layer): object.__new__(type(layer)) for layer in layers}
    if base is not None:
        memo[id(layers.pop())] = base
    for layer in layers:
        shared = getattr(layer, "shared", ()) if isinstance(layer, Env) else ()
        kept = (vars(layer).get(key) for key in (*_CONSTANT, *shared))
        memo.update((id(value), value) for value in kept)
    for layer in layers:
        left_out = set(without) if layer is env.unwrapped else set()
        clone = memo[id(layer)]
        for key, value in vars(layer).items():
            if key in left_out:
                continue
            try:
                copied = len(memo.get(id(memo), ()))
                vars(clone)[key] = copy.deepcopy(value, memo)
                # `deepcopy` lists there the originals that it has copied.
                parts = [value, *gc.get_referents(*memo.get(id(memo), ())[copied:])]
                if key not in (*_CONSTANT, *getattr(layer, "shared", ())) and any(
                    _holds_state(part, layers) for part in parts
                ):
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
    """Whether it is a function tied to this episode's state. `deepcopy` keeps those as they are."""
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
    own = value.__qualname__.startswith(methods)
    return own and (rebinds or any(isinstance(item, mutable) for item in held))


async def _replay(blank: Env, record: Record) -> Env:
    args, kwargs = blank._family.arguments
    env = type(blank)(*args, **kwargs)
    env.spec, env.fork_mode = blank.spec, "replay"
    env._family.source, env._family.tasks = blank._family.source, blank._family.tasks
    env.np_random.bit_generator.state = record.rng_state
    env._record = record.copy()
    env._record.replaying = True
    try:
        first, _ = await env.areset(options={"task": record.task})
        _check_same("the first observation", first, record.first)
        for number, event in enumerate(record.events):
            if isinstance(event, int):
                reseed(env, event)
            else:
                _check_same(f"event {number + 1}", (await env.astep(event[0]))[:4], event[1])
    except BaseException:
        await env.aclose()
        raise
    env._record = record.copy()
    return env


def _check_same(what: str, found: object, recorded: object) -> None:
    if found != recorded:
        raise EnvError(
            f"The replay diverged at {what}: {recorded!r:.200} became {found!r:.200}. Draw "
            "randomness from self.np_random, and pass outside replies through self.recorded."
        )


def reseed(env: AnyEnv, seed: int) -> None:
    """Redraw, in place, the generators among the layers' attributes and their attributes."""

    def redraw(holder: object, *place: object) -> None:
        for key, value in vars(holder).items():
            if isinstance(value, np.random.Generator):
                fresh = type(value.bit_generator)(derive_seed(seed, *place, key))
                value.bit_generator.state = fresh.state
            elif isinstance(value, random.Random | np.random.RandomState):
                value.seed(derive_seed(seed, *place, key) % 2**32)
            elif len(place) < 3 and hasattr(value, "__dict__") and not callable(value):
                apart = isinstance(value, types.ModuleType | gymnasium.Space) or any(
                    value is each for each in layers
                )
                if not apart and key not in (*_CONSTANT, *getattr(holder, "shared", ())):
                    redraw(value, *place, key)

    layers = _layers(env)
    for depth, layer in enumerate(reversed(layers)):
        redraw(layer, depth)
    if isinstance(base := env.unwrapped, Env) and base._record:
        base._record.events.append(seed)
