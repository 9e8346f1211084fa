"""What forking asks of an environment. `forkgym.Env` is the class that provides it."""

import contextlib
import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

import gymnasium

from forkgym.core.concurrency import Worker
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.envs.data.tasks import TaskSource
from forkgym.envs.forking.replay_log import Assignment, Record

_BOOKKEEPING = {
    *"spec fork_mode np_random _np_random _np_random_seed _family _worker _progress".split(),
    *"_record _assigned _is_playing _is_set_up _is_closed _is_closing".split(),
}
"""The attributes that forkgym and Gymnasium set, and that a replay therefore sets anew."""


@dataclass
class SharedByCopies:
    """What an environment has in common with its copies."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    """The constructor's arguments, from which a replay makes a new environment."""
    source: TaskSource | None = None
    tasks: list[Task] | None = None
    members: int = 1
    """How many copies and saved points still have a claim on the `shared` attributes."""


@dataclass
class EpisodeState:
    """The state of one episode."""

    history: str
    """A hash of the task and of everything said so far, which is the default state key."""
    rewards: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    answer: str | None = None
    """The final answer, once `finish` has been called."""
    cut: str | None = None
    """Why the episode was cut short, if it was."""
    done: bool = False


class Forkable(gymnasium.Env[str, str]):
    """An environment that can share resources with its copies, and be rebuilt by replay.

    A plain Gymnasium environment can be forked too, but only by deep copy.
    """

    fork_mode: Literal["copy", "replay", "none"]
    shared: Sequence[str]
    timeout: float | None
    _family: SharedByCopies
    _worker: Worker
    """The thread on which its blocking code runs."""
    _progress: EpisodeState | None = None
    _record: Record | None = None
    """The log of the episode so far, where it forks by replay."""
    _is_set_up = False
    _is_playing = False
    _assigned: tuple[str, ...] = ()
    """The attributes that were set from outside, which the constructor's arguments do not give."""

    if not TYPE_CHECKING:  # hidden from mypy, which would then accept any misspelt attribute

        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if not (self._is_playing or name in _BOOKKEEPING or _is_being_made(self)):
                self._note_assignment(name, value)

    def _note_assignment(self, name: str, value: Any) -> None:
        """Remember an attribute that was set from outside, so that a replay can set it too."""
        if name not in self._assigned:
            self._assigned += (name,)
        if self._record is not None:
            self._record.events.append(Assignment.of(name, value))

    def _assignments(self) -> list[Assignment]:
        """The present values of the attributes that were set from outside."""
        names = [name for name in self._assigned if hasattr(self, name)]
        return [Assignment.of(name, getattr(self, name)) for name in names]

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        """Mark the time in which the environment's own methods run. A replay repeats their work."""
        self._is_playing = True
        try:
            yield
        finally:
            self._is_playing = False

    async def areset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[str, dict[str, Any]]:
        raise NotImplementedError

    async def astep(self, action: Message) -> tuple[str, float, bool, bool, dict[str, Any]]:
        raise NotImplementedError

    async def aclose(self) -> None:
        raise NotImplementedError

    @property
    def _has_snapshot(self) -> bool:
        """Whether some of its attributes are saved as plain data, and not deep-copied."""
        raise NotImplementedError

    async def _take_snapshot(self) -> Any:
        raise NotImplementedError

    async def _restore_snapshot(self, snapshot: Mapping[str, Any]) -> None:
        raise NotImplementedError


def _is_being_made(env: Forkable) -> bool:
    """Whether the caller was called, however indirectly, by this environment's constructor."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        is_constructor = code.co_name == "__init__" and code.co_argcount
        if is_constructor and frame.f_locals.get(code.co_varnames[0]) is env:
            return True
        frame = frame.f_back
    return False
