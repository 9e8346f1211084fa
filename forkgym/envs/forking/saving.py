"""Freeze an episode at one point, and open any number of live environments from there."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic

from forkgym.core.concurrency import Worker, run_sync
from forkgym.core.errors import EnvError, ForkError
from forkgym.envs.forking.copying import NOT_STATE, AnyEnv, E, copy_stack, layers_of
from forkgym.envs.forking.forkable import Forkable
from forkgym.envs.forking.replay import replay
from forkgym.envs.forking.replay_log import Record
from forkgym.envs.forking.seeds import reseed


def fork(env: E, seed: int | None = None) -> E:
    """Make an independent copy of an environment and its wrappers, in the middle of an episode.

    Args:
        env: A `forkgym.Env`, or any Gymnasium environment that can be deep-copied.
        seed: A seed for the copy's future randomness. Without it, the copy goes on exactly as the
            original would.

    Returns:
        The copy. Close it when you are done.

    Raises:
        ForkError: If the environment forbids forks, or an attribute cannot be copied.
        EnvError: If a replay diverges, or a call that timed out may still be running.

    Example:
        trial = forkgym.fork(env)
        _, reward, *_ = trial.step("7")  # `env` has not moved
        trial.close()
    """
    return run_sync(afork(env, seed))


async def afork(env: E, seed: int | None = None) -> E:
    """The async form of `fork`."""
    saved = await save(env)
    try:
        return await saved.open(seed)
    finally:
        await saved.release()


def fork_mode(env: AnyEnv) -> str:
    """How an environment forks: `copy`, `replay` or `none`. Any wrapper can forbid forks."""
    if any(getattr(layer, "fork_mode", None) == "none" for layer in layers_of(env)):
        return "none"
    return str(getattr(env.unwrapped, "fork_mode", "copy"))


@dataclass
class Saved(Generic[E]):
    """An episode frozen at one point. It holds no thread and no resource of its own."""

    stack: E
    snapshot: Mapping[str, Any]
    record: Record | None = None
    """The episode's log, if the innermost environment is rebuilt by replay."""

    async def open(self, seed: int | None = None) -> E:
        """Make a live environment at the saved point. A `seed` gives it new randomness."""
        base = self.stack.unwrapped
        if self.record is not None:
            assert isinstance(base, Forkable)
            env = copy_stack(self.stack, base=await replay(base, self.record))
        else:
            env = copy_stack(self.stack)
            if isinstance(live := env.unwrapped, Forkable):
                await self._revive(live)
        if seed is not None:
            reseed(env, seed)
        return env

    async def _revive(self, env: Forkable) -> None:
        if not env.shared:  # a shared connection may be tied to its thread
            env._worker = Worker()
        env._family.members += 1
        try:
            if self.snapshot:
                await env._restore_snapshot(copy.deepcopy(self.snapshot))
        except BaseException:
            env._is_set_up = False
            await env.aclose()
            raise

    async def release(self) -> None:
        """Give up the claim on shared attributes, and close them if it was the last."""
        base = self.stack.unwrapped
        if isinstance(base, Forkable) and self.record is None and base.shared:
            base._family.members -= 1
            if base._family.members == 0:
                last = await self.open()
                await last.unwrapped.aclose()  # type: ignore[attr-defined]


async def save(env: E) -> Saved[E]:
    """Freeze an environment and its wrappers at this point. Call `release` on the result later."""
    base = env.unwrapped
    name = type(base).__name__
    mode = fork_mode(env)
    if mode == "none":
        raise ForkError(f"{name} cannot be forked: it declares fork_mode = 'none'.")
    if not isinstance(base, Forkable):
        if mode != "copy":
            raise ForkError(f"{name} must subclass forkgym.Env to fork by {mode}.")
        return Saved(copy_stack(env), {})
    if base._worker.stuck:
        raise EnvError(f"{name} cannot be forked while a call that timed out may be running.")
    if mode == "replay":
        if base._record is None:
            raise ForkError(f"{name} forks by replay, so reset it first.")
        blank = [key for key in vars(base) if key not in NOT_STATE]
        return Saved(copy_stack(env, without=blank), {}, base._record.copy())
    snapshot = {}
    if base._has_snapshot and base._progress is not None:
        snapshot = await base._take_snapshot()
        if not isinstance(snapshot, Mapping):
            raise ForkError(f"{name}.snapshot must return a dict of attribute names and data.")
    # On its own thread, since an attribute's `__deepcopy__` may be tied to it, or slow.
    stack, snapshot = await base._worker.call(
        lambda: (copy_stack(env, without=snapshot), copy.deepcopy(snapshot))
    )
    if base.shared:
        base._family.members += 1
    return Saved(stack, snapshot)
