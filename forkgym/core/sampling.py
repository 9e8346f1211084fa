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

DEFAULT_MAX_TOKENS = 8192
"""The default budget of any reply. Reasoning models think for thousands of tokens first."""

affinity: ContextVar[int] = ContextVar("affinity", default=0)
"""A key that is equal for the requests of one tree, which share prefixes and so one server."""


class Sampling(Settings):
    """The settings with which a reply is sampled.

    All of them are sent and recorded, so that a model's own defaults never apply unseen.

    Example:
        sampling = Sampling(temperature=0.7, max_tokens=512, stop=("</answer>",))
    """

    temperature: float = Field(1.0, ge=0)
    """0 takes the likeliest token."""
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)
    """The token budget of one turn. If the context has less room, the turn gets what is left."""
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: int = Field(0, ge=0)
    """How many of the likeliest tokens to sample from. 0 sets no limit."""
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
    """What a policy is given when an episode's next turn is due.

    Example:
        request = Request(task=Task(), prompt=(Message("user", "Hello."),))
        turn = await policy.act(request)
    """

    task: Task
    parent: Turn | None = None
    prompt: tuple[Message, ...] = ()
    """Messages that follow the parent's observation, or open the episode."""
    history: tuple[Message, ...] | None = None
    """The rewritten past that the model sees before `prompt`, as in `Turn.history`."""
    follows: Turn | None = None
    """The earlier call that comes before `history`, as in `Turn.follows`."""
    earlier: Sequence[Message] | None = None
    """The messages before `prompt`, if the caller has them. This saves a walk to the root."""
    earlier_tools: Sequence[ToolSchema] | None = None
    """The tools on offer at `parent`, if the caller has them. This saves a walk to the root."""
    tools: Sequence[ToolSchema] = ()
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    max_context: int | None = None
    prefix: tuple[Turn, int] | None = None
    """A sibling turn, and how many of its action ids the reply starts with."""
    forced: str = ""
    """Text to put in the model's mouth, after the prefix."""
    reply: Message | None = None
    """A whole reply for the policy to write in its own tokens, in place of sampling one."""
    label_calls: bool = False
    """Whether to note in `Turn.spans` which tokens belong to reasoning and to tool calls."""

    def messages(self) -> list[Message]:
        """The whole conversation that the model is to see."""
        return self.blank().seen() if self.earlier is None else [*self.earlier, *self.prompt]

    def blank(self) -> Turn:
        """A turn at the request's place in the tree, with its prompt but no tokens yet."""
        return self.place(Turn())

    def place(self, turn: Turn) -> Turn:
        """Record the request's parent, prompt, history and tools on a turn, and return the turn."""
        turn.parent, turn.prompt = self.parent, self.prompt
        turn.history, turn.follows = self.history, self.follows
        before = offered(self.parent) if self.earlier_tools is None else self.earlier_tools
        tools = list(self.tools)
        turn.tools = None if tools == before else tools
        return turn


@dataclass
class Completion:
    """Sampled ids, a stop token included, with log-probabilities after the temperature."""

    ids: list[int] = field(default_factory=list)
    logprobs: list[float | None] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    top_logprobs: list[list[tuple[int, float]]] = field(default_factory=list)
    stopped: bool = False
    """Whether a stop token or stop string ended the reply. False if the token limit did."""


class Sampler(Protocol):
    """Continues a prompt of token ids. The caller may change `ids` once `complete` has returned."""

    max_context: int | None

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion: ...
