"""The base class of games that seed and draw from the global random generators."""

import contextlib
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import numpy as np

from forkgym.core.concurrency import Worker
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.envs.adapters.bridge import Bridge

_global_random = threading.Lock()


class Dice:
    """Private Python and NumPy random generators, which can stand in for the global ones."""

    def __init__(self, seed: int) -> None:
        self.python, self.numpy = random.Random(seed), np.random.RandomState(seed)

    @contextlib.contextmanager
    def as_global(self) -> Iterator[None]:
        """Swap these generators' states into the global generators for the length of a block."""
        with _global_random:
            python_state, numpy_state = random.getstate(), np.random.get_state()
            random.setstate(self.python.getstate())
            np.random.set_state(self.numpy.get_state())
            try:
                yield
            finally:
                self.python.setstate(random.getstate())
                self.numpy.set_state(np.random.get_state())
                random.setstate(python_state)
                np.random.set_state(numpy_state)


class Game(Bridge):
    """All games queue for one thread, where the wait does not count against `seconds`."""

    max_turns = 200
    timeout = None
    seconds = 60.0
    _table: ClassVar[Worker] = Worker()

    def _begin(self, seed: int) -> str:
        """Start the game, and return its first observation."""
        raise NotImplementedError

    def _move(self, text: str) -> str:
        """Play the model's reply as a move, and return the next observation."""
        raise NotImplementedError

    async def start(self, task: Task) -> str:
        seed = int(self.np_random.integers(2**31))
        self.dice = Dice(seed)
        return await self._play(self._begin, seed)

    async def respond(self, message: Message) -> str:
        return await self._play(self._move, message.content)

    async def _play(self, method: Callable[[Any], str], argument: Any) -> str:
        def call() -> str:
            with self.dice.as_global():
                return method(argument)

        if Game._table.stuck:
            Game._table = Worker()
        return str(await Game._table.call(call, timeout=self.seconds))
