"""What the viewer asks of its child process, and what the child reports."""

from collections.abc import Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer.forking.branches import Divergence


@dataclass(frozen=True, kw_only=True)
class Job:
    """Replay an episode up to a point, and then play a typed reply, or a model to the end."""

    id: int
    run: StoredRun
    config: RunConfig
    """The run's settings, with the chosen model."""
    task: Task
    seed: int
    """The tree's seed."""
    turns: Sequence[str]
    """The packed turns of `ForkPoint.for_replay`."""
    replaces_last: bool
    """Whether the last of `turns` is not played, but shows how the first new turn is asked."""
    is_advised: bool
    """Whether advice follows the task in the first of `turns`."""
    rank: int
    """The first new turn's rank. No other branch has it, so it gives this one its own seeds."""
    reply: Message | None
    """The typed reply. Without one, the config's model samples."""
    label: str
    """Who replies, in words."""
    is_runs_model: bool
    """Whether the model has the run's tokenizer, with which the page spells tokens."""
    ignore: Sequence[str]
    repeat_effects: bool


@dataclass(frozen=True)
class Stop:
    """Cancel the job with this id."""

    id: int


class Report(BaseModel):
    """One piece of news of a job."""

    id: int
    doing: str | None = None
    note: str | None = None
    turn: str | None = None
    """A new turn, packed."""
    has_ended: bool = False
    error: str | None = None
    divergence: Divergence | None = None
