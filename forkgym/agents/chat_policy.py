"""A policy over a chat endpoint, in any of its APIs. It has no token ids, so it only evaluates."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any

from forkgym.agents.rendering import chat_dicts
from forkgym.agents.settings import Chat
from forkgym.core.errors import ContextError, UsageError, suggest
from forkgym.core.llm_client.apis.base import IS_ERROR, PROVIDER_DATA
from forkgym.core.llm_client.chat import ChatEndpoint
from forkgym.core.llm_client.client import Client, UnreadableCall
from forkgym.core.llm_client.provider_data import provider_data_of, with_provider_data
from forkgym.core.llm_client.tool_names import ToolNames
from forkgym.core.messages import Message, ToolCall
from forkgym.core.sampling import Request, Sampling
from forkgym.core.syntax.named import syntax_named
from forkgym.core.syntax.unparsed import read_content, syntax_left_in
from forkgym.core.task import digest
from forkgym.core.tree import Turn

log = logging.getLogger(__name__)

_NOT_OPENAI = ("top_k", "min_p", "repetition_penalty")


class ChatPolicy:
    """A policy that sends the conversation to a chat endpoint, and reads its reply as a turn."""

    def __init__(self, client: Client, model: str, chat: Chat, *, vllm: bool = False) -> None:
        self.client = client
        self.model = model
        self.chat = chat
        self.vllm = vllm
        self._endpoint = ChatEndpoint(client, vllm=vllm)
        self._warned = False
        self._syntax = syntax_named(chat.syntax)
        self._provider = digest(client.backend, client.url, model)
        # Calls that are text may have any name. So may vLLM's, whose prompt stays as in training.
        self._renames_tools = not (vllm or self._syntax)

    @classmethod
    async def connect(cls, client: Client, model: str, chat: Chat) -> "ChatPolicy":
        """Make a policy after asking the server whether it is vLLM, and then if it has `model`."""
        if chat.template:
            raise UsageError("chat.template has no effect on a chat endpoint, which has its own.")
        model = client.settings.model or model
        served = await client.models()
        vllm = any(entry.get("owned_by") == "vllm" for entry in served)
        names = [entry["id"] for entry in served]
        if vllm and model not in names:
            same = [e["id"] for e in served if e.get("root") == model and not e.get("parent")]
            if not same:
                raise UsageError(f"{client.url} has no model {model!r}. {suggest(model, names)}")
            model = same[0]
        # What is known about vLLM's fields and finish reasons holds for its chat completions.
        return cls(client, model, chat, vllm=vllm and client.backend == "openai")

    async def act(self, request: Request) -> Turn:
        if request.prefix:
            raise UsageError("A chat endpoint cannot fork inside a turn. Use local or vllm.")
        try:
            reply = await self._endpoint.reply(self._body(request))
        except UnreadableCall as error:  # the model's mistake, which must be scored
            call = ToolCall("", error="it could not be read", text=error.written)
            return Turn(message=Message("assistant", tool_calls=(call,)))
        asked, sampled = reply.prompt_tokens, reply.sampled_tokens
        if reply.ending == "filtered":
            message = Message("assistant")
        else:
            with self.client.reading():
                message = self._read(reply.choice, request)
            if self._renames_tools:
                message = ToolNames(request.tools).with_real_names(message)
            data = reply.choice["message"].get(PROVIDER_DATA)
            # A reply that was cut off may lack its signature. vLLM gets all reasoning anyway.
            if data and reply.ending == "whole" and not self.vllm:
                message = with_provider_data(message, self._provider, data)
        if not (asked or sampled or self._warned):
            self._warned = True
            log.warning("The server counts no tokens, so only a turn's own budget can be kept.")
        turn = Turn(message=message, sampled_tokens=sampled, prompt_tokens=asked)
        if limit := request.max_context:
            if asked >= limit:
                raise ContextError(f"The prompt has {asked} tokens, and the context holds {limit}.")
            if asked + sampled > limit:
                turn.truncated, turn.reason = True, "context"
        if reply.ending != "whole":
            turn.truncated = True
            turn.reason = turn.reason or reply.ending
        return turn

    def _body(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        body: dict[str, Any] = {
            "model": self.model,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "max_tokens": sampling.max_tokens,
            "seed": request.seed % 2**31,
        }
        # Hosted endpoints reject these, but vLLM would fill them from the model's own defaults.
        for key in _NOT_OPENAI:
            if self.vllm or getattr(sampling, key) != Sampling.model_fields[key].default:
                body[key] = getattr(sampling, key)
        if self.vllm:
            body |= {"presence_penalty": 0, "frequency_penalty": 0}
        if sampling.stop:
            body["stop"] = list(sampling.stop)
        if self.chat.template_args:
            body["chat_template_kwargs"] = self.chat.template_args
        messages, tools = request.messages(), list(request.tools)
        if self._syntax:
            described = chat_dicts.with_tools_described(messages, tools, self._syntax)
            wires, tools = chat_dicts.with_text_calls(described, self._syntax), []
        else:
            shown = messages
            if self._renames_tools:
                names = ToolNames(tools)
                tools = [names.tool_for_server(tool) for tool in tools]
                shown = [names.message_for_server(message) for message in shown]
            if not self.vllm:  # a provider gets only its own reasoning back, in its own form
                shown = [dataclasses.replace(message, reasoning="") for message in shown]
            wires = chat_dicts.with_native_calls(shown, json_arguments=True)
        self._annotate(wires, messages)
        body["messages"] = wires
        if tools:
            body["tools"] = tools
        return dict(chat_dicts.encodable(body))

    def _annotate(self, wires: list[chat_dicts.Wire], messages: Sequence[Message]) -> None:
        """Add to the dicts of `messages` this provider's data, and which results are errors."""
        replies = (message for message in messages if message.role == "assistant")
        results = (message for message in messages if message.role == "tool")
        for wire in wires:
            if wire["role"] == "assistant":
                wire[PROVIDER_DATA] = provider_data_of(next(replies), self._provider)
            elif wire["role"] == "tool":
                wire[IS_ERROR] = next(results).is_error

    def _read(self, choice: dict[str, Any], request: Request) -> Message:
        reply = choice["message"]
        given = Message.from_dict(reply | {"role": "assistant"})
        text = given.content or reply.get("refusal") or ""
        stop = choice.get("stop_reason")
        if stop in request.sampling.stop and not given.tool_calls:
            text += str(stop)  # if vLLM were asked to keep it, it might keep the end token too
        syntax = self._syntax
        if syntax is None and not given.tool_calls:
            syntax = syntax_left_in(text, request.tools)
        read = read_content(text, syntax, request.tools)
        return dataclasses.replace(
            read,
            tool_calls=given.tool_calls or read.tool_calls,
            reasoning=given.reasoning or read.reasoning,
        )
