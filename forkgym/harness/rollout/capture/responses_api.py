"""OpenAI's Responses API, from the server's side."""

import time
from collections.abc import Sequence
from typing import Any, Literal

from pydantic import BaseModel, Field

from forkgym.core.messages import Message, ToolSchema
from forkgym.harness.rollout.capture.bodies import (
    Json,
    NonEmpty,
    RequestBody,
    ResponseBody,
    named_events,
    reading,
)
from forkgym.harness.rollout.capture.model_call import Answer, BadRequest, ModelCall, Reply
from forkgym.harness.rollout.capture.responses_events import events
from forkgym.harness.rollout.capture.responses_items import Items


class _Tool(BaseModel):
    type: Literal["function"]
    name: NonEmpty
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_schema(self) -> ToolSchema:
        function = self.model_dump(exclude={"type", "strict"}, exclude_none=True)
        return {"type": "function", "function": function}


class _Format(BaseModel):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Json = Field(default_factory=dict, alias="schema")


class _Text(BaseModel):
    format: _Format = _Format(type="text")


class _Request(RequestBody):
    unsupported = ("background", "conversation", "prompt", "top_logprobs")

    input: str | list[Json] = Field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    tools: list[_Tool] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    max_output_tokens: int | None = Field(None, ge=1)
    reasoning: Json | None = None
    include: list[str] = Field(default_factory=list)
    metadata: Json = Field(default_factory=dict)

    @property
    def wants_reasoning(self) -> bool:
        """Whether the agent expects reasoning. If not, it may take the first item as the answer."""
        if "reasoning.encrypted_content" in self.include:
            return True
        return self.reasoning is not None and self.reasoning.get("effort") != "none"


class ResponsesApi:
    """Answers one episode's requests to `/responses`, and keeps what later ones may refer to."""

    def __init__(self) -> None:
        self.stored: dict[str, Json] = {}
        """The responses that were made with `store`, by their ids."""
        self._conversations: dict[str, list[Message]] = {}
        """For each stored response, the messages up to its reply, without the `instructions`."""
        self._items = Items()

    async def respond(self, body: bytes, answer: Answer) -> ResponseBody:
        """Answer a request to `/responses`."""
        request = _Request.read(body)
        conversation = self._conversation(request)
        (reply,) = await answer(_model_call(request, conversation))
        output = self._items.write(
            reply,
            with_reasoning=request.wants_reasoning,
            with_summary=bool((request.reasoning or {}).get("summary")),
        )
        response = _response(request, reply, output)
        if request.store:
            self.stored[response["id"]] = response
            self._conversations[response["id"]] = [*conversation, reply.message]
        return named_events(events(response)) if request.stream else response

    def _conversation(self, request: _Request) -> list[Message]:
        earlier = []
        if previous := request.previous_response_id:
            if previous not in self._conversations:
                raise BadRequest(
                    f"previous_response_id: this episode has stored no response {previous!r:.60}"
                )
            earlier = self._conversations[previous]
        if isinstance(request.input, str):
            return [*earlier, Message("user", request.input)]
        return [*earlier, *self._items.read(request.input)]


def _model_call(request: _Request, conversation: Sequence[Message]) -> ModelCall:
    if not conversation:
        raise BadRequest("input is empty")
    if "message.output_text.logprobs" in request.include:
        raise BadRequest("include: logprobs are not supported")
    tools, required_tool = request.tools, None
    mode: Any = request.tool_choice
    with reading("tool_choice"):
        if isinstance(mode, dict) and mode["type"] == "function":
            required_tool, mode = str(mode["name"]), "required"
        elif isinstance(mode, dict) and mode["type"] == "allowed_tools":
            allowed = [tool["name"] for tool in mode["tools"]]
            tools, mode = [tool for tool in tools if tool.name in allowed], mode["mode"]
        if mode not in ("auto", "none", "required"):
            raise ValueError(f"{mode!r:.80} is not supported")
    answer_format = request.text.format
    return ModelCall(
        messages=_with_instructions(request.instructions, conversation),
        tools=[tool.as_schema() for tool in tools],
        tool_choice=mode,
        required_tool=required_tool,
        parallel_calls=request.parallel_tool_calls,
        json_schema=None if answer_format.type == "text" else answer_format.json_schema,
        max_tokens=request.max_output_tokens,
        other_fields=(request.model_extra or {}) | {"reasoning": request.reasoning},
    )


def _with_instructions(instructions: str | None, conversation: Sequence[Message]) -> list[Message]:
    """Open a conversation with one system prompt: the instructions, then its own."""
    prompts, messages = [instructions] if instructions else [], list(conversation)
    while messages and messages[0].role == "system":
        prompts.append(messages.pop(0).content)
    return [Message("system", "\n".join(prompts)), *messages] if prompts else messages


def _response(request: _Request, reply: Reply, output: list[Json]) -> Json:
    incomplete = None
    if reply.cut_off_by:
        is_filtered = reply.cut_off_by == "filtered"
        incomplete = {"reason": "content_filter" if is_filtered else "max_output_tokens"}
    echoed = {"model", "instructions", "previous_response_id", "store", "metadata", "reasoning"}
    echoed |= {"tools", "tool_choice", "parallel_tool_calls", "max_output_tokens"}
    return request.model_dump(include=echoed) | {
        "id": f"resp_{reply.id}",
        "object": "response",
        "created_at": int(time.time()),
        "status": "incomplete" if incomplete else "completed",
        "incomplete_details": incomplete,
        "error": None,
        "output": output,
        "usage": {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
            "output_tokens": reply.sampled_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": reply.prompt_tokens + reply.sampled_tokens,
        },
    }
