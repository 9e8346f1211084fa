"""What `Env` keeps for itself, apart from a subclass's attributes."""

from dataclasses import dataclass, field
from typing import Any

from forkgym.core.task import Task
from forkgym.envs.tasks import TaskSource


@dataclass
class Family:
    """What an environment has in common with its copies."""

    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    source: TaskSource | None = None
    tasks: list[Task] | None = None
    members: int = 1


@dataclass
class Progress:
    """The state of one episode."""

    history: str
    rewards: dict[str, float] = field(default_factory=dict)
    details: dict[str, Any] = field(default_factory=dict)
    answer: str | None = None
    cut: str | None = None
    done: bool = False
