"""What forking asks of an environment. `forkgym.Env` is the class that provides it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import gymnasium

from forkgym.core.concurrency import Worker
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.envs.data.tasks import TaskSource
from forkgym.envs.forking.replay_log import Record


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
    _family: SharedByCopies
    _worker: Worker
    """The thread on which its blocking code runs."""
    _progress: EpisodeState | None = None
    _record: Record | None = None
    """The log of the episode so far, where it forks by replay."""
    _is_set_up = False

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
