"""Anthropic's Messages API. A reply's provider data is its list of content blocks."""

import json

from forkgym.core.llm_client.apis.base import IS_ERROR, PROVIDER_DATA, Api, Body
from forkgym.core.llm_client.apis.pairing import Step, steps

EMPTY = "[empty]"
"""What stands for a user's message without any text, which the API refuses."""

_TRANSLATED = ("messages", "tools", "stop", "max_tokens", "seed")
_THINKING = ("thinking", "redacted_thinking")
_FINISH_REASONS = {
    "refusal": "content_filter",
    "schema_enforcement_failed": "malformed_function_call",
}
"""The stop reasons that `ChatEndpoint` knows under other names."""
_CACHE_MARK = {"cache_control": {"type": "ephemeral"}}


class AnthropicMessages(Api):
    """The API of the `anthropic` backend. It has no seed."""

    path = "/v1/messages"
    models_path = "/v1/models"

    @property
    def least_budget(self) -> int:
        """A reply's budget must be larger than a fixed budget for thinking."""
        thinking = self.settings.extra_body.get("thinking")
        fixed = thinking.get("budget_tokens") if isinstance(thinking, dict) else None
        return fixed + 1 if isinstance(fixed, int) else 1

    def _translate(self, body: Body) -> Body:
        sent = {key: value for key, value in body.items() if key not in _TRANSLATED}
        if self.is_makers_host:
            # Anthropic's API has neither. Other servers would fill in defaults of their own.
            for name in ("temperature", "top_p"):
                if sent.get(name) == 1:
                    del sent[name]
        if "max_tokens" in body:
            sent["max_tokens"] = max(body["max_tokens"], self.least_budget)
        if "stop" in body:
            sent["stop_sequences"] = body["stop"]
        if "tools" in body:
            sent["tools"] = [_tool(tool) for tool in body["tools"]]

        messages = body["messages"]
        if messages and messages[0]["role"] == "system":
            if system := _text_blocks(messages[0]["content"]):
                sent["system"] = system
            messages = messages[1:]
        sent["messages"] = _conversation(messages)

        effort = self.settings.reasoning_effort
        if effort == "none":
            sent["thinking"] = {"type": "disabled"}
        elif effort:
            sent |= {"thinking": {"type": "adaptive"}, "output_config": {"effort": effort}}
        if self.settings.prompt_cache:
            _mark_for_cache(sent)
        return sent

    def completion(self, reply: Body) -> Body:
        if reply.get("error"):
            return {"error": reply["error"]}
        blocks = list(reply["content"])
        calls = [_call(block) for block in blocks if block["type"] == "tool_use"]
        stop_reason = reply.get("stop_reason")
        if stop_reason == "stop_sequence" and reply.get("stop_sequence") and not calls:
            blocks.append({"type": "text", "text": reply["stop_sequence"]})  # it stays in a reply
        thoughts = [block.get("thinking") for block in blocks if block["type"] == "thinking"]
        message = {
            "content": "".join(block["text"] for block in blocks if block["type"] == "text"),
            "reasoning": "\n".join(filter(None, thoughts)),
            "tool_calls": calls,
            PROVIDER_DATA: [_without_input(block) for block in blocks],
        }
        finish = _FINISH_REASONS.get(stop_reason or "", stop_reason)
        choice = {"message": message, "finish_reason": finish}
        return {"choices": [choice], "usage": _usage(reply.get("usage") or {})}


def _tool(tool: Body) -> Body:
    function = tool.get("function", tool)
    schema = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    kept = {key: function[key] for key in ("name", "description", "strict") if function.get(key)}
    return kept | {"input_schema": schema}


def _text_blocks(text: str) -> list[Body]:
    """A text as a list of one block, or of none if it is blank, since the API refuses that."""
    return [{"type": "text", "text": text}] if text.strip() else []


def _conversation(messages: list[Body]) -> list[Body]:
    """Messages in the API's form: the roles alternate, and the user's come first and last.

    The model would take a last message of its own as the beginning of its reply.
    """
    turns: list[Body] = [{"role": "user", "content": []}]
    for number, step in enumerate(steps(messages)):
        if step.message["role"] != "assistant":
            turns[-1]["content"] += _text_blocks(step.message["content"])
        elif blocks := _reply_blocks(step, number):
            ids = [block["id"] for block in blocks if block["type"] == "tool_use"]
            results = [_result(id, result) for id, result in zip(ids, step.results, strict=True)]
            turns.append({"role": "assistant", "content": blocks})
            turns.append({"role": "user", "content": results})
    for turn in turns:
        turn["content"] = turn["content"] or _text_blocks(EMPTY)
    return turns


def _reply_blocks(step: Step, number: int) -> list[Body]:
    """The blocks of an earlier reply, or none if it has neither text nor calls."""
    given = step.message.get(PROVIDER_DATA) or []
    own_calls = [block for block in given if block["type"] == "tool_use"]
    if given and len(own_calls) == len(step.calls):
        blocks = given
    else:  # another model wrote it, or its calls were found in its text
        blocks = [block for block in given if block["type"] in _THINKING]
        blocks += _text_blocks(step.message["content"])
        blocks += [{"type": "tool_use", "id": id} for id in step.new_ids(number)]

    sent = []
    functions = (call["function"] for call in step.calls)
    for block in blocks:
        if block["type"] == "tool_use":
            # As forkgym read it, which differs only where the API would refuse the model's own.
            function = next(functions)
            block = block | {"name": function["name"], "input": json.loads(function["arguments"])}
        if block["type"] != "text" or block["text"].strip():
            sent.append(block)
    while sent and sent[-1]["type"] in _THINKING:  # a message may not end with its thinking
        sent.pop()
    return sent


def _result(call_id: str, result: Body) -> Body:
    block = {"type": "tool_result", "tool_use_id": call_id, "content": result["content"]}
    if result.get(IS_ERROR):  # an error must have some text
        return block | {"content": result["content"].strip() or EMPTY, "is_error": True}
    return block


def _mark_for_cache(request: Body) -> None:
    """Ask for the prefixes to be cached that later requests are likely to share.

    Writing to the cache costs extra, so a lone question without tools, such as a judge's, is not.
    """
    if opening := request.get("system") or request.get("tools"):
        opening[-1] |= _CACHE_MARK
    if "tools" in request or len(request["messages"]) > 1:
        request["messages"][-1]["content"][-1] |= _CACHE_MARK


def _without_input(block: Body) -> Body:
    """A block as it is stored. A call's arguments are in the message already."""
    if block["type"] != "tool_use":
        return block
    return {key: value for key, value in block.items() if key != "input"}


def _call(block: Body) -> Body:
    return {"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}}


def _usage(usage: Body) -> Body:
    """The counts of tokens. This API's `input_tokens` leaves out those of the cache."""
    read = usage.get("cache_read_input_tokens") or 0
    written = usage.get("cache_creation_input_tokens") or 0
    thinking = (usage.get("output_tokens_details") or {}).get("thinking_tokens")
    return {
        "prompt_tokens": (usage.get("input_tokens") or 0) + read + written,
        "prompt_tokens_details": {"cached_tokens": read, "cache_write_tokens": written},
        "completion_tokens": usage.get("output_tokens"),
        "completion_tokens_details": {"reasoning_tokens": thinking},
    }
