"""OpenAI's Chat Completions API, from the server's side."""

import json
import time
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, Field

from forkgym.agents.rendering import chat_dicts
from forkgym.core.messages import Message
from forkgym.harness.rollout.capture.bodies import (
    Json,
    NonEmpty,
    RequestBody,
    ResponseBody,
    reading,
)
from forkgym.harness.rollout.capture.model_call import Answer, ModelCall, Reply


def _as_stop_list(stop: Any) -> Any:
    """A request's `stop` may be empty, one string, or a list of strings."""
    if not stop:
        return ()
    return [stop] if isinstance(stop, str) else stop


class _Function(BaseModel):
    name: NonEmpty
    description: str | None = None
    parameters: Json | None = None


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = Field(default_factory=dict)


class _Request(RequestBody):
    unsupported = ("functions", "logit_bias", "logprobs", "audio", "continue_final_message")

    messages: list[Json] = Field(min_length=1)
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: Literal["auto", "none", "required"] | _Tool = "auto"
    parallel_tool_calls: bool = True
    response_format: _Format = _Format(type="text")
    max_tokens: int | None = Field(None, ge=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    stop: Annotated[tuple[NonEmpty, ...], BeforeValidator(_as_stop_list)] = ()
    n: int = Field(1, ge=1, le=128)
    stream_options: Json = Field(default_factory=dict)


async def respond(body: bytes, answer: Answer) -> ResponseBody:
    """Answer a request to `/chat/completions`."""
    request = _Request.read(body)
    completion = _completion(request, await answer(_model_call(request)))
    return _stream(request, completion) if request.stream else completion


def _model_call(request: _Request) -> ModelCall:
    messages = []
    for place, given in enumerate(request.messages):
        with reading(f"messages.{place}"):
            messages.append(_message(given))
    schema = None
    if request.response_format.type != "text":
        schema = request.response_format.json_schema.get("schema") or {}
    choice = request.tool_choice
    return ModelCall(
        messages=messages,
        tools=[tool.model_dump(exclude_none=True) for tool in request.tools],
        tool_choice="required" if isinstance(choice, _Tool) else choice,
        required_tool=choice.function.name if isinstance(choice, _Tool) else None,
        parallel_calls=request.parallel_tool_calls,
        json_schema=schema,
        max_tokens=request.max_completion_tokens or request.max_tokens,
        stop=request.stop,
        samples=request.n,
        other_fields=request.model_extra or {},
    )


def _message(given: Json) -> Message:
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


def _completion(request: _Request, replies: Sequence[Reply]) -> Json:
    asked = replies[0].prompt_tokens
    written = sum(reply.sampled_tokens for reply in replies)
    return {
        "id": f"chatcmpl-{replies[-1].id}",
        "object": "chat.completion",
        "created": int(time.time()),
        "model": request.model,
        "choices": [{"index": n} | _choice(reply) for n, reply in enumerate(replies)],
        "usage": {
            "prompt_tokens": asked,
            "completion_tokens": written,
            "total_tokens": asked + written,
        },
    }


def _choice(reply: Reply) -> Json:
    (message,) = chat_dicts.with_native_calls([reply.message], json_arguments=True)
    finish = "length" if reply.cut_off_by else "stop"
    if reply.message.tool_calls:
        finish = "tool_calls"
        message["content"] = reply.message.content or None
    return {"message": message, "finish_reason": finish, "logprobs": None}


def _stream(request: _Request, completion: Json) -> str:
    """A finished completion as server-sent events."""
    head = {key: completion[key] for key in ("id", "created", "model")}
    head["object"] = "chat.completion.chunk"
    chunks = []
    for choice in completion["choices"]:
        delta = dict(choice["message"])
        if calls := delta.get("tool_calls"):
            delta["tool_calls"] = [{"index": n} | call for n, call in enumerate(calls)]
        for part, finish in ((delta, None), ({}, choice["finish_reason"])):
            own = {"index": choice["index"], "delta": part, "finish_reason": finish}
            chunks.append(head | {"choices": [own]})
    if request.stream_options.get("include_usage"):
        chunks.append(head | {"choices": [], "usage": completion["usage"]})
    return "".join(f"data: {data}\n\n" for data in (*map(json.dumps, chunks), "[DONE]"))
