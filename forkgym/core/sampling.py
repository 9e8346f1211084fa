"""What is asked of a policy, and what a token sampler gives back."""

from collections.abc import Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import Field, field_validator

from forkgym.core.messages import Message, ToolSchema
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Turn, offered

affinity: ContextVar[int] = ContextVar("affinity", default=0)
"""Equal for the requests of one tree, which share prefixes and so belong on one server."""


class Sampling(Settings):
    """All of these are sent and recorded, so that a model's own defaults never apply unseen."""

    temperature: float = Field(1.0, ge=0)
    """0 takes the likeliest token."""
    max_tokens: int = Field(256, ge=1)
    """The budget of one turn."""
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    """0 is off."""
    min_p: float = Field(0.0, ge=0, le=1)
    repetition_penalty: float = Field(1.0, gt=0)
    stop: tuple[str, ...] = ()
    """Strings that end a turn. They stay in the reply."""
    top_logprobs: int = Field(0, ge=0, le=20)
    """How many of the likeliest candidates to record at each token."""

    @field_validator("stop")
    @classmethod
    def _no_empty_stop(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if "" in stop:
            raise ValueError("an empty stop string would end every turn at once")
        return stop

    @property
    def reshapes(self) -> bool:
        """Whether anything but the temperature changes the model's distribution."""
        return (self.top_p, self.top_k, self.min_p, self.repetition_penalty) != (1, 0, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Request:
    """A policy's view of an episode when its next turn is due."""

    task: Task
    parent: Turn | None = None
    prompt: tuple[Message, ...] = ()
    """Messages that follow the parent's observation, or open the episode."""
    history: tuple[Message, ...] | None = None
    follows: Turn | None = None
    """These two are as in `Turn`."""
    earlier: Sequence[Message] | None = None
    earlier_tools: Sequence[ToolSchema] | None = None
    """The messages before `prompt` and the parent's tools, where they are at hand. Finding them
    takes a walk to the root."""
    tools: Sequence[ToolSchema] = ()
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    max_context: int | None = None
    prefix: tuple[Turn, int] | None = None
    """Start from this many action ids of a sibling."""
    forced: str = ""
    """Text to put in the model's mouth, after the prefix."""
    label_calls: bool = False

    def messages(self) -> list[Message]:
        """What the model is to see."""
        return self.blank().seen() if self.earlier is None else [*self.earlier, *self.prompt]

    def blank(self) -> Turn:
        """The turn that is asked for, before any token."""
        return self.place(Turn())

    def place(self, turn: Turn) -> Turn:
        """Record on a turn where it stands and what it was asked with."""
        turn.parent, turn.prompt = self.parent, self.prompt
        turn.history, turn.follows = self.history, self.follows
        before = offered(self.parent) if self.earlier_tools is None else self.earlier_tools
        turn.tools = None if (tools := list(self.tools)) == before else tools
        return turn


@dataclass
class Completion:
    """Sampled ids, a stop token included, with log-probabilities after the temperature."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    stopped: bool = False
    """False when the token limit ended it."""


class Sampler(Protocol):
    """Token ids in, token ids out. `ids` may change once the call has returned."""

    max_context: int | None

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion: ...
