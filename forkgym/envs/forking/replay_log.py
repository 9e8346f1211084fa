"""What an environment remembers of its episode, to replay it."""

import copy
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from forkgym.core.errors import EnvError, describe
from forkgym.core.messages import Message


@dataclass(frozen=True)
class Assignment:
    """A value that outside code gave to an attribute, as in `env.strict = True`."""

    name: str
    value: Any = None
    problem: str | None = None
    """Why the value could not be copied. That matters only if the episode is forked."""

    @classmethod
    def of(cls, name: str, value: Any) -> "Assignment":
        """Record a copy of the value, since the episode may change the value itself."""
        try:
            return cls(name, copy.deepcopy(value))
        except Exception as error:
            return cls(name, problem=describe(error))


@dataclass
class Record:
    """An episode's log: the state at `reset`, and each step, reseed and assignment since."""

    rng_state: Any
    task: Any
    first: str = ""
    settings: list[Assignment] = field(default_factory=list)
    """The attributes that outside code had set before `reset`."""
    events: list[int | Assignment | tuple[Message, tuple[Any, ...]]] = field(default_factory=list)
    replies: list[Any] = field(default_factory=list)
    """What users and judges answered, in order."""
    replaying: bool = False
    position: int = 0

    def copy(self) -> "Record":
        events, replies = [*self.events], [*self.replies]
        return Record(self.rng_state, self.task, self.first, self.settings, events, replies)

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
