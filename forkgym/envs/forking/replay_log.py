"""What an environment remembers of its episode, to replay it."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from forkgym.core.errors import EnvError
from forkgym.core.messages import Message


@dataclass
class Record:
    """An episode's log: the random state at `reset`, each action and outcome, and each reseed."""

    rng_state: Any
    task: Any
    first: str = ""
    events: list[int | tuple[Message, tuple[Any, ...]]] = field(default_factory=list)
    replies: list[Any] = field(default_factory=list)
    """What users and judges answered, in order."""
    replaying: bool = False
    position: int = 0

    def copy(self) -> "Record":
        return Record(self.rng_state, self.task, self.first, [*self.events], [*self.replies])

    def ask(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call a function and log its reply or, during a replay, return the next logged reply."""
        if self.replaying:
            if self.position == len(self.replies):
                raise EnvError("The replay diverged: it asked for more replies than were recorded.")
            awaited, reply = self.replies[self.position]
            self.position += 1
            return _ready(copy.deepcopy(reply)) if awaited else copy.deepcopy(reply)
        # The place is taken now, since calls that overlap may answer in another order.
        index = len(self.replies)
        self.replies.append((False, None))
        result = function(*args)
        if inspect.isawaitable(result):
            return self._keep(index, result)
        self.replies[index] = (False, copy.deepcopy(result))
        return result

    async def _keep(self, index: int, pending: Any) -> Any:
        result = await pending
        self.replies[index] = (True, copy.deepcopy(result))
        return result


async def _ready(value: Any) -> Any:
    return value
