"""An agent's call to the model and the model's reply, whichever API carries them."""

import dataclasses
import json
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from forkgym.agents.rendering import chat_dicts
from forkgym.core.messages import Message, ToolSchema, in_call_order, parameters
from forkgym.core.redaction import masked_result
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.task import digest
from forkgym.core.tree import Turn


class BadRequest(Exception):
    """The agent's request is malformed, or asks for something that is not supported."""


@dataclass(frozen=True, kw_only=True)
class ModelCall:
    """What one request asks of the model."""

    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    tool_choice: Literal["auto", "none", "required"] = "auto"
    required_tool: str | None = None
    """The name of the tool that the reply must call, if the agent chose one."""
    parallel_calls: bool = True
    json_schema: Mapping[str, Any] | None = None
    """The schema that the final answer must follow. An empty one asks for any JSON object."""
    max_tokens: int | None = None
    stop: tuple[str, ...] = ()
    samples: int = 1
    is_prefilled: bool = False
    """Whether the agent wants the last message, which is the assistant's, to be continued."""
    other_fields: Mapping[str, Any] = field(default_factory=dict)
    """The request's fields that have no effect, such as its temperature, to warn about."""

    def __post_init__(self) -> None:
        if self.required_tool and self.required_tool not in parameters(self.tools):
            raise BadRequest(f"tool_choice: {self.required_tool!r} is not among the tools")

    def offered(self) -> list[ToolSchema]:
        """The schemas of the tools that the model is shown."""
        return [] if self.tool_choice == "none" else list(self.tools)

    def conversation(self) -> list[Message]:
        """The messages as the model is shown them, with the `demands` in the system prompt.

        They are asked for in words, since constrained decoding would not be the model's own policy.
        """
        messages, tool_names = [], dict[str, str]()
        for index in in_call_order(self.messages):
            message = self.messages[index]
            tool_names |= {call.id: call.name for call in message.tool_calls}
            name = ""
            if message.role == "tool":
                name = tool_names.get(message.tool_call_id, message.name)
                message = masked_result(message)
            messages.append(dataclasses.replace(message, name=name))
        if not (demands := [*self.demands()]):
            return messages
        own = [m.content for m in messages[:1] if m.role == "system"]
        return [Message("system", "\n".join(own + demands)), *messages[len(own) :]]

    def demands(self) -> Iterator[str]:
        """The choice of tool and the answer's format, as instructions to the model."""
        if self.required_tool:
            yield f"Call the tool {self.required_tool}."
        elif self.tool_choice == "required":
            yield "Call a tool."
        if schema := self.json_schema:
            yield f"Give your final answer as JSON alone, by this schema: {json.dumps(schema)}"
        elif schema is not None:
            yield "Give your final answer as a JSON object alone."


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One reply as the agent receives it."""

    id: str
    """Unique within the episode."""
    message: Message
    cut_off_by: str | None
    """Why the model could not finish, such as "turn_tokens" or "context". None if it finished."""
    stop_string: str | None
    """The agent's stop string at which the text ends, if any."""
    is_verbatim: bool
    """Whether the agent gets all that the model wrote, so a later call can extend its tokens."""
    prompt_tokens: int
    sampled_tokens: int

    @classmethod
    def of(cls, turn: Turn, call: ModelCall, seed: int) -> "Reply":
        """The reply for a sampled turn. As on any server, a broken or cut-off call becomes text."""
        said = turn.message
        assert said is not None
        text, tool_calls = said.content, said.tool_calls
        if turn.truncated or any(each.error for each in tool_calls):
            text, tool_calls = chat_dicts.written(said, PYTHON_CALLS), ()
        kept = tool_calls if call.parallel_calls else tool_calls[:1]
        stop_string = min((s for s in call.stop if s in text), key=text.index, default=None)
        if stop_string:
            text = text[: text.index(stop_string)]
        with_ids = tuple(
            dataclasses.replace(each, id=each.id or digest(seed, place)[:9])
            for place, each in enumerate(kept)
        )
        if (text, kept) == (said.content, said.tool_calls):
            message = dataclasses.replace(said, tool_calls=with_ids)
        else:
            message = dataclasses.replace(said, content=text, tool_calls=with_ids, text="")
        return cls(
            id=digest(seed),
            message=message,
            cut_off_by=(turn.reason or "turn_tokens") if turn.truncated else None,
            stop_string=stop_string,
            is_verbatim=stop_string is None and kept == tool_calls,
            prompt_tokens=turn.prompt_tokens,
            sampled_tokens=turn.sampled_tokens,
        )


Answer = Callable[[ModelCall], Awaitable[list[Reply]]]
"""Samples the replies to a call, one for each of its `samples`."""


def merge_replies(first: Message, second: Message) -> Message:
    """Make one message of two parts of a reply, such as its text and its tool calls."""
    return Message(
        "assistant",
        "\n".join(filter(None, [first.content, second.content])),
        first.tool_calls + second.tool_calls,
        "\n".join(filter(None, [first.reasoning, second.reasoning])),
    )
