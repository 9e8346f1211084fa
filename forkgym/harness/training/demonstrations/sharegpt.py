"""ShareGPT's messages, of `from` and `value`, rewritten as OpenAI's."""

import json
import re
from collections.abc import Mapping
from typing import Any

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("observation", "function_response", "tool_response", "ipython"), "tool"),
}
_CALL_ROLES = ("function_call", "tool_call")
_THOUGHT = re.compile(r"\s*<think>.*?</think>", re.DOTALL)
_OPENS_CALL = re.compile(r"<tool_call>\s*")
_CLOSES_CALL = re.compile(r"\s*</tool_call>")
_RESULT = re.compile(r"<tool_response>(.*?)</tool_response>", re.DOTALL)


def is_call(message: Mapping[str, Any]) -> bool:
    """Whether a message has one of the roles whose text is a tool call as JSON."""
    return _role(message) in _CALL_ROLES


def as_openai(message: Mapping[str, Any], *, has_tools: bool) -> list[dict[str, Any]]:
    """Rewrite a message in OpenAI's form, and keep its other keys, such as a weight.

    A message that has that form already stays as it is. One that holds several tool results becomes
    several messages.

    Args:
        message: A message with `from` and `value`, or with `role` and `content`.
        has_tools: Whether the row lists tools. If not, a call in a reply's text stays text.
    """
    rewritten, role = dict(message), _role(message)
    is_sharegpt = "from" in message and "role" not in message
    if is_sharegpt:
        del rewritten["from"]
        if "value" in message:
            rewritten["content"] = rewritten.pop("value")
    if not role:
        return [rewritten]
    rewritten["role"] = _ROLES.get(role, role)
    content = rewritten.get("content")
    if role in _CALL_ROLES:
        return [rewritten | {"role": "assistant"} | _call_fields(content)]
    if rewritten["role"] == "tool" and isinstance(content, dict):
        return [rewritten | {"content": json.dumps(content, ensure_ascii=False)}]
    if not (is_sharegpt and isinstance(content, str)):
        return [rewritten]
    if rewritten["role"] == "assistant" and has_tools and not rewritten.get("tool_calls"):
        return [rewritten | _tagged_calls(content)]
    if rewritten["role"] == "tool" and content.strip() and not _RESULT.sub("", content).strip():
        # The model's template adds its own tags.
        return [rewritten | {"content": text.strip()} for text in _RESULT.findall(content)]
    return [rewritten]


def _role(message: Mapping[str, Any]) -> str:
    return str(message.get("role") or message.get("from") or "").strip().lower()


def _call_fields(value: object) -> dict[str, Any]:
    """Read the value of a `function_call`: one call or a list, perhaps after some reasoning."""
    thought = ""
    if isinstance(value, str):
        if (tagged := _tagged_calls(value))["tool_calls"]:
            return tagged
        thought, text = _split_thought(value)
        try:
            value = json.loads(text, strict=False)
        except ValueError:
            raise ValueError(f"a function_call must be JSON, not {text!r:.60}") from None
    return {"content": thought, "tool_calls": value if isinstance(value, list) else [value]}


def _tagged_calls(value: str) -> dict[str, Any]:
    """Take the calls in `<tool_call>` tags out of a text, to be written in the model's syntax."""
    prose, text = _split_thought(value)
    calls: list[object] = []
    if text.lstrip().startswith(("{", "[")):  # a tag in there is part of a JSON string
        return {"content": value, "tool_calls": calls}
    while opening := _OPENS_CALL.search(text):
        try:
            call, end = json.JSONDecoder(strict=False).raw_decode(text, opening.end())
        except ValueError:
            found = text[opening.end() :]
            raise ValueError(f"a <tool_call> must hold JSON, not {found!r:.60}") from None
        calls.append(call)
        closing = _CLOSES_CALL.match(text, end)
        prose += text[: opening.start()]
        text = text[closing.end() if closing else end :]
    return {"content": (prose + text).strip() if calls else value, "tool_calls": calls}


def _split_thought(value: str) -> tuple[str, str]:
    """A text's opening `<think>` block with its tags, if it has one, and what follows."""
    thought = _THOUGHT.match(value)
    end = thought.end() if thought else 0
    return value[:end], value[end:]
