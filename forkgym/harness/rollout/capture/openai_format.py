"""OpenAI's chat-completions format, from the server's side."""

import dataclasses
import json
import time
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from forkgym.agents.rendering import chat_dicts
from forkgym.core.messages import Message, ToolSchema
from forkgym.core.redaction import masked_result
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.task import digest
from forkgym.core.tree import Turn

_UNSUPPORTED = ("functions", "logit_bias", "logprobs", "audio", "continue_final_message")


def _as_stop_list(stop: Any) -> Any:
    """A request's `stop` may be empty, one string, or a list of strings."""
    if not stop:
        return ()
    return [stop] if isinstance(stop, str) else stop


_Stops = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_as_stop_list)]


class BadRequest(Exception):
    """The agent's request is malformed, or asks for something that is not supported."""


class _Function(BaseModel):
    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: dict[str, Any] = Field(default_factory=dict)


class ChatRequest(BaseModel):
    """A request's body. Fields that are not named here have no effect."""

    model_config = ConfigDict(extra="allow")

    messages: list[dict[str, Any]] = Field(min_length=1)
    model: str = "forkgym"
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format(type="text")
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: _Stops = ()
    n: int = Field(1, ge=1, le=128)
    stream: bool = False
    stream_options: dict[str, Any] = Field(default_factory=dict)

    @classmethod
    def read(cls, body: bytes) -> "ChatRequest":
        """Parse a request's body, or raise `BadRequest`."""
        try:
            data = json.loads(body, parse_constant=_no_constant)
            ask = cls.model_validate({k: v for k, v in data.items() if v is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            raise BadRequest(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}") from None
        except (ValueError, RecursionError, AttributeError):
            raise BadRequest("the body is no JSON object") from None
        for name in _UNSUPPORTED:
            if data.get(name):
                raise BadRequest(f"{name} is not supported")
        return ask

    @property
    def limit(self) -> int | None:
        """The agent's own limit on the reply's tokens, if it set one."""
        return self.max_completion_tokens or self.max_tokens

    def offered(self) -> list[ToolSchema]:
        """The schemas of the tools that the model is shown."""
        tools = [] if self.tool_choice == "none" else self.tools
        return [tool.model_dump(exclude_none=True) for tool in tools]

    def conversation(self) -> list[Message]:
        """The request's messages, with its `demands` added to the system prompt.

        They are asked for in words, since constrained decoding would not be the model's own policy.
        """
        messages, names = [], dict[str, str]()
        for place, given in enumerate(self.messages):
            try:
                message = _message(given)
                names |= {call.id: call.name for call in message.tool_calls}
                name = ""
                if message.role == "tool":
                    name = names.get(message.tool_call_id, message.name)
                    message = masked_result(message)
            except (ValueError, TypeError, AttributeError) as error:
                raise BadRequest(f"messages.{place}: {error}") from None
            messages.append(dataclasses.replace(message, name=name))
        if not (demands := [*self.demands()]):
            return messages
        own = [m.content for m in messages[:1] if m.role == "system"]
        return [Message("system", "\n".join(own + demands)), *messages[len(own) :]]

    def demands(self) -> Iterator[str]:
        """The request's `tool_choice` and `response_format`, as instructions to the model."""
        if isinstance(self.tool_choice, _Tool):
            yield f"Call the tool {self.tool_choice.function.name}."
        elif self.tool_choice == "required":
            yield "Call a tool."
        if schema := self.response_format.json_schema.get("schema"):
            yield f"Give your final answer as JSON alone, by this schema: {json.dumps(schema)}"
        elif self.response_format.type != "text":
            yield "Give your final answer as a JSON object alone."


class Choice(NamedTuple):
    """One reply as the agent receives it, with its finish reason."""

    message: Message
    finish: str
    is_verbatim: bool
    """Whether the agent gets all that the model wrote, so a later call can extend its tokens."""

    @classmethod
    def of(cls, turn: Turn, ask: ChatRequest, seed: int) -> "Choice":
        """The reply for a sampled turn. As on any server, a broken or cut-off call becomes text."""
        said = turn.message
        finish = "length" if turn.truncated else "stop"
        assert said is not None
        text, calls = said.content, said.tool_calls
        if turn.truncated or any(call.error for call in calls):
            text, calls = chat_dicts.written(said, PYTHON_CALLS), ()
        kept = calls if ask.parallel_tool_calls else calls[:1]
        end = min((text.index(stop) for stop in ask.stop if stop in text), default=len(text))
        is_verbatim = end == len(text) and kept == calls
        message = Message(
            "assistant",
            text[:end],
            tuple(
                dataclasses.replace(call, id=call.id or digest(seed, place)[:9])
                for place, call in enumerate(kept)
            ),
            said.reasoning,
            said.text if calls and is_verbatim else "",
        )
        return cls(message, "tool_calls" if calls else finish, is_verbatim)

    def wire(self) -> chat_dicts.Wire:
        """The message as it stands in the response's JSON."""
        (written,) = chat_dicts.with_native_calls([self.message], json_arguments=True)
        if self.calls and not self.message.content:
            return written | {"content": None}
        return written | {"content": self.message.content}

    @property
    def calls(self) -> bool:
        return bool(self.message.tool_calls)


def completion(ask: ChatRequest, answers: Sequence[tuple[Turn, Choice]], id: str) -> dict[str, Any]:
    """The body of the response to a request, with one choice for each answer."""
    first_turn, _ = answers[0]
    asked = first_turn.prompt_tokens
    written = sum(turn.sampled_tokens for turn, _ in answers)
    return {
        "id": f"chatcmpl-{id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": ask.model,
        "choices": [
            {"index": n, "message": each.wire(), "finish_reason": each.finish, "logprobs": None}
            for n, (_, each) in enumerate(answers)
        ],
        "usage": {
            "prompt_tokens": asked,
            "completion_tokens": written,
            "total_tokens": asked + written,
        },
    }


def events(ask: ChatRequest, whole: dict[str, Any]) -> str:
    """A finished completion as server-sent events, for a client that asked for a stream."""
    head = {key: whole[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    chunks = []
    for choice in whole["choices"]:
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": n} | call for n, call in enumerate(calls)]
        for part, finish in ((delta, None), ({}, choice["finish_reason"])):
            own = {"index": choice["index"], "delta": part, "finish_reason": finish}
            chunks.append(head | {"choices": [own]})
    if ask.stream_options.get("include_usage"):
        chunks.append(head | {"choices": [], "usage": whole["usage"]})
    return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))


def _message(given: dict[str, Any]) -> Message:
    parts = given["content"] if isinstance(given.get("content"), list) else []
    if refused := sorted({part.get("type") for part in parts} - {"text"}, key=str):
        kind = refused[0]
        raise ValueError(f"only text is supported, and not {kind!r}")
    fields = {key: given.get(key) for key in ("role", "content", "tool_calls", "reasoning_content")}
    fields |= {key: str(given.get(key) or "") for key in ("name", "tool_call_id")}
    if not isinstance(fields["reasoning_content"], str | None):
        raise ValueError("reasoning_content must be text")
    if fields["role"] == "developer":
        fields["role"] = "system"
    return Message.from_dict(fields)


def _no_constant(name: str) -> None:
    raise ValueError(name)
