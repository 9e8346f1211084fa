"""OpenAI's Responses API. A reply's provider data is its list of output items.

The server is asked to store nothing, and is sent the whole conversation each time. So an episode
can fork at any turn, and a stored tree is complete.
"""

from forkgym.core.errors import UsageError
from forkgym.core.llm_client.apis.base import PROVIDER_DATA, Api, Body
from forkgym.core.llm_client.apis.pairing import Step, steps
from forkgym.core.messages import ToolCall

_TRANSLATED = ("messages", "tools", "stop", "max_tokens", "seed")
_FINISH_REASONS = {"max_output_tokens": "length", "cancelled": "abort"}
"""The statuses, and reasons for an incomplete reply, that chat completions name otherwise."""
_STATUS_OF_ERROR = {"server_error": 500, "rate_limit_exceeded": 429}
"""The codes of a failed response that are worth another attempt. Any other counts as a 400."""
_WITHHELD = ("bio_policy", "misalignment_policy_violation")
"""The codes of a response that a filter stopped. That is the model's failure, and no outage."""


class Responses(Api):
    """The API of the `responses` backend. It has no seed and no stop strings."""

    path = "/responses"

    @property
    def least_budget(self) -> int:
        return 16

    def _translate(self, body: Body) -> Body:
        if "stop" in body and "stop" not in self.settings.omit:
            raise UsageError(
                "The Responses API has no stop strings. Unset sampling.stop, or do without them "
                'with server.omit=["stop"].'
            )
        sent = {key: value for key, value in body.items() if key not in _TRANSLATED}
        sent |= {"store": False, "include": ["reasoning.encrypted_content"]}
        sent["input"] = _items(body["messages"])
        if "max_tokens" in body:
            sent["max_output_tokens"] = max(body["max_tokens"], self.least_budget)
        if "tools" in body:
            sent["tools"] = [_tool(tool) for tool in body["tools"]]
        if self.settings.reasoning_effort:
            sent["reasoning"] = {"effort": self.settings.reasoning_effort}
        return sent

    def completion(self, reply: Body) -> Body:
        usage = _usage(reply.get("usage") or {})
        if error := reply.get("error"):
            if isinstance(error, dict) and error.get("code") in _WITHHELD:
                return {"choices": [{"finish_reason": "content_filter"}], "usage": usage}
            return {"error": _with_status(error)}
        items = reply["output"]
        calls = [_call(item) for item in items if item["type"] == "function_call"]
        said = [item for item in items if item["type"] == "message"]
        thoughts = [_reasoning(item) for item in items if item["type"] == "reasoning"]
        # Remarks on the way to an answer are no part of it, and must not be graded with it.
        if answers := [item for item in said if item.get("phase") != "commentary"]:
            thoughts += [_text(item) for item in said if item not in answers]
            said = answers
        message = {
            "content": "\n".join(map(_text, said)),
            "reasoning": "\n".join(filter(None, thoughts)),
            "tool_calls": calls,
            PROVIDER_DATA: items,
        }
        choice = {"message": message, "finish_reason": _finish_reason(reply)}
        return {"choices": [choice], "usage": usage}


def _tool(tool: Body) -> Body:
    """A tool in the API's flat form. Unless told, it would make every argument required."""
    function: Body = tool.get("function", tool)
    schema = {"type": "object", "properties": {}} | (function.get("parameters") or {})
    strict = bool(function.get("strict"))
    return function | {"type": "function", "parameters": schema, "strict": strict}


def _items(messages: list[Body]) -> list[Body]:
    """A conversation as input items."""
    items = []
    for number, step in enumerate(steps(messages)):
        if step.message["role"] != "assistant":
            items.append({"role": step.message["role"], "content": step.message["content"]})
            continue
        reply = _reply_items(step, number)
        ids = [item["call_id"] for item in reply if item["type"] == "function_call"]
        items += reply
        for id, result in zip(ids, step.results, strict=True):
            output = result["content"]
            items.append({"type": "function_call_output", "call_id": id, "output": output})
    return items


def _reply_items(step: Step, number: int) -> list[Body]:
    """The items of an earlier reply."""
    items = step.message.get(PROVIDER_DATA) or []
    own_calls = [item for item in items if item["type"] == "function_call"]
    if not items or len(own_calls) != len(step.calls):
        # Another model wrote it, or its calls were found in its text.
        text = step.message["content"]
        items = [{"type": "message", "role": "assistant", "content": text}] if text else []
        for id, call in zip(step.new_ids(number), step.calls, strict=True):
            items.append({"type": "function_call", "call_id": id, **call["function"]})

    sent = []
    functions = (call["function"] for call in step.calls)
    for item in items:
        if item["type"] == "function_call":
            # Servers refuse a name or arguments that their own model got wrong.
            function = next(functions)
            is_broken = ToolCall.read(item["name"], item["arguments"]).error
            is_blank = not str(item["arguments"] or "").strip()
            item = item | (function if is_broken or is_blank else {"name": function["name"]})
        sent.append(item)
    while sent and sent[-1]["type"] == "reasoning":  # it is refused without what it led to
        sent.pop()
    return sent


def _call(item: Body) -> Body:
    function = {"name": item["name"], "arguments": item["arguments"]}
    return {"id": item["call_id"], "function": function}


def _text(message: Body) -> str:
    return "".join(part.get("text") or part.get("refusal") or "" for part in message["content"])


def _reasoning(item: Body) -> str:
    """The text of a reasoning item, or its summary where the provider keeps the text to itself."""
    return "\n".join(part["text"] for part in item.get("content") or item.get("summary") or ())


def _finish_reason(reply: Body) -> str | None:
    status = reply.get("status")
    if status == "completed":
        return "stop"
    reason = (reply.get("incomplete_details") or {}).get("reason") or status
    return _FINISH_REASONS.get(reason or "", reason)


def _with_status(error: object) -> object:
    """A failed response's error, with the HTTP status that its code stands for."""
    if not (isinstance(error, dict) and isinstance(code := error.get("code"), str)):
        return error
    return {"code": _STATUS_OF_ERROR.get(code, 400), "message": f"{error.get('message')} ({code})"}


def _usage(usage: Body) -> Body:
    return {
        "prompt_tokens": usage.get("input_tokens"),
        "prompt_tokens_details": usage.get("input_tokens_details"),
        "completion_tokens": usage.get("output_tokens"),
        "completion_tokens_details": usage.get("output_tokens_details"),
        "total_tokens": usage.get("total_tokens"),
    }
