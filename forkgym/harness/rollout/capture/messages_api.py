"""Anthropic's Messages API, from the server's side."""

import json
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from pydantic import BaseModel, Field

from forkgym.core.messages import Message, ToolSchema
from forkgym.core.task import digest
from forkgym.harness.rollout.capture import anthropic_blocks
from forkgym.harness.rollout.capture.bodies import (
    Json,
    NonEmpty,
    RequestBody,
    ResponseBody,
    named_events,
    reading,
)
from forkgym.harness.rollout.capture.model_call import (
    Answer,
    BadRequest,
    ModelCall,
    Reply,
    merge_replies,
)

_STOP_REASONS = {"context": "model_context_window_exceeded", "filtered": "refusal"}


class _ToolChoice(BaseModel):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Format(BaseModel):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(BaseModel):
    format: _Format | None = None
    effort: str | None = None


class _Thinking(BaseModel):
    type: str


class _ThreadChoice(BaseModel):
    type: Literal["create", "continue"]
    previous_message_id: str | None = None


class _Request(RequestBody):
    unsupported = ("mcp_servers", "container", "compaction")

    messages: list[Json]
    max_tokens: int = Field(ge=1)
    system: str | list[Json] = ""
    tools: list[Json] = Field(default_factory=list)
    tool_choice: _ToolChoice = _ToolChoice(type="auto")
    stop_sequences: tuple[NonEmpty, ...] = ()
    thinking: _Thinking | None = None
    thread: _ThreadChoice | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    """Where SDKs that follow the beta of structured outputs put `output_config.format`."""


class _Thread(NamedTuple):
    """A conversation that the server keeps, so that the agent need send only what is new."""

    messages: Sequence[Message] = ()
    tools: Sequence[ToolSchema] = ()


class MessagesApi:
    """Answers one episode's requests to `/messages`, and keeps the threads that they start."""

    def __init__(self) -> None:
        self._threads: dict[str | None, _Thread] = {}
        """Each thread as it stood after a response, by that response's id."""

    async def respond(self, body: bytes, answer: Answer) -> ResponseBody:
        """Answer a request to `/messages`."""
        request = _Request.read(body)
        call = _model_call(request, self._thread_before(request))
        (reply,) = await answer(call)
        response = _response(request, reply)
        if request.thread:
            self._threads[response["id"]] = _Thread([*call.messages, reply.message], call.tools)
        return named_events(_events(response)) if request.stream else response

    def _thread_before(self, request: _Request) -> _Thread:
        """The thread that a request continues, or an empty one."""
        if request.thread is None or request.thread.type == "create":
            return _Thread()
        previous = request.thread.previous_message_id
        if previous not in self._threads:
            raise BadRequest(f"thread: this episode has none with the message {previous!r:.60}")
        if request.system or request.tools:
            raise BadRequest("thread: system and tools can be given only when it is created")
        return self._threads[previous]


def _model_call(request: _Request, earlier: _Thread) -> ModelCall:
    tools = list(earlier.tools)
    for place, tool in enumerate(request.tools):
        with reading(f"tools.{place}"):
            tools.append(anthropic_blocks.read_tool(tool))
    choice = request.tool_choice
    if choice.type == "tool" and not choice.name:
        raise BadRequest("tool_choice: 'name' is missing")
    messages = _messages(request, earlier.messages)
    answer_format = request.output_config.format or request.output_format
    reasoning = {"thinking": request.thinking, "effort": request.output_config.effort}
    return ModelCall(
        messages=messages,
        tools=tools,
        tool_choice=choice.type if choice.type in ("auto", "none") else "required",
        required_tool=choice.name if choice.type == "tool" else None,
        parallel_calls=not choice.disable_parallel_tool_use,
        json_schema=answer_format.json_schema if answer_format else None,
        max_tokens=request.max_tokens,
        stop=request.stop_sequences,
        is_prefilled=messages[-1].role == "assistant",
        other_fields=(request.model_extra or {}) | reasoning,
    )


def _messages(request: _Request, earlier: Sequence[Message]) -> list[Message]:
    if not (request.messages or earlier):
        raise BadRequest("messages is empty")
    messages = list(earlier)
    if request.system:
        with reading("system"):
            messages += anthropic_blocks.read_message("system", request.system)
    for place, given in enumerate(request.messages):
        with reading(f"messages.{place}"):
            if given.get("clear_at") not in (None, "never"):
                raise ValueError("clear_at is not supported")
            read = anthropic_blocks.read_message(given["role"], given["content"])
        if messages and messages[-1].role == read[0].role == "assistant":
            messages[-1] = merge_replies(messages[-1], read[0])
        else:
            messages += read
    return messages


def _response(request: _Request, reply: Reply) -> Json:
    said, blocks = reply.message, list[Json]()
    # An agent that did not ask for thinking may well take the first block for the answer.
    if said.reasoning and request.thinking and request.thinking.type != "disabled":
        signature = digest(said.reasoning)
        blocks.append({"type": "thinking", "thinking": said.reasoning, "signature": signature})
    if said.content or not said.tool_calls:
        blocks.append({"type": "text", "text": said.content})
    for call in said.tool_calls:
        blocks.append(
            {"type": "tool_use", "id": call.id, "name": call.name, "input": call.arguments}
        )
    stop_reason = _stop_reason(reply)
    return {
        "id": f"msg_{reply.id}",
        "type": "message",
        "role": "assistant",
        "model": request.model,
        "content": blocks,
        "stop_reason": stop_reason,
        "stop_sequence": reply.stop_string if stop_reason == "stop_sequence" else None,
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "output_tokens": reply.sampled_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": 0,
        },
    }


def _stop_reason(reply: Reply) -> str:
    if reply.message.tool_calls:
        return "tool_use"
    if reply.cut_off_by:
        return _STOP_REASONS.get(reply.cut_off_by, "max_tokens")
    return "stop_sequence" if reply.stop_string else "end_turn"


def _events(message: Json) -> Iterator[Json]:
    """A finished message as the events of a stream."""
    ending = {key: message[key] for key in ("stop_reason", "stop_sequence")}
    unwritten = {"content": [], "usage": message["usage"] | {"output_tokens": 0}}
    yield {"type": "message_start", "message": message | dict.fromkeys(ending) | unwritten}
    for index, block in enumerate(message["content"]):
        empty, deltas = _in_pieces(block)
        yield {"type": "content_block_start", "index": index, "content_block": empty}
        for delta in deltas:
            yield {"type": "content_block_delta", "index": index, "delta": delta}
        yield {"type": "content_block_stop", "index": index}
    yield {"type": "message_delta", "delta": ending, "usage": message["usage"]}
    yield {"type": "message_stop"}


def _in_pieces(block: Json) -> tuple[Json, list[Json]]:
    """A block as a stream opens it, and the deltas that fill it."""
    if block["type"] == "text":
        return block | {"text": ""}, [{"type": "text_delta", "text": block["text"]}]
    if block["type"] == "tool_use":
        arguments = json.dumps(block["input"])
        return block | {"input": {}}, [{"type": "input_json_delta", "partial_json": arguments}]
    return block | {"thinking": "", "signature": ""}, [
        {"type": "thinking_delta", "thinking": block["thinking"]},
        {"type": "signature_delta", "signature": block["signature"]},
    ]
