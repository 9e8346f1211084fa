"""The base of environments whose rewards and endings are another program's."""

import contextlib
import random
import threading
from collections.abc import Iterator

import numpy as np

from forkgym.envs.env import Action, Env, Step

_global_random = threading.Lock()


class Bridge(Env):
    system_prompt = ""
    _success: bool | None = None

    def end(self, success: bool | None, cut: str | None = None) -> None:
        """`cut` is the reason for a truncation. A success of None is not known."""
        self._success = success
        if cut:
            self._running().cut = cut
        else:
            self.finish()

    async def astep(self, action: Action) -> Step:
        self._success = False  # as it stays if a deadline ends the episode
        step = await super().astep(action)
        if step[4].pop("success", None) is not None and self._success is not None:
            step[4]["success"] = self._success
        return step

    async def _grade(self, answer: str) -> bool:
        return False


class Dice:
    """Private generators for code that seeds and draws from the global ones."""

    def __init__(self, seed: int) -> None:
        self.python, self.numpy = random.Random(seed), np.random.RandomState(seed)

    @contextlib.contextmanager
    def as_global(self) -> Iterator[None]:
        with _global_random:
            outside = random.getstate(), np.random.get_state()
            random.setstate(self.python.getstate())
            np.random.set_state(self.numpy.get_state())
            try:
                yield
            finally:
                self.python.setstate(random.getstate())
                self.numpy.set_state(np.random.get_state())
                random.setstate(outside[0])
                np.random.set_state(outside[1])
