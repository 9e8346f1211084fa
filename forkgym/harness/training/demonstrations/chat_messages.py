"""Read a chat's messages, in OpenAI's, ShareGPT's or Anthropic's form.

Whatever cannot be learnt as it is meant raises `ValueError`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from forkgym.core.messages import Message, in_call_order
from forkgym.core.syntax.replies import parse_reply
from forkgym.harness.rollout.capture import anthropic_blocks
from forkgym.harness.rollout.capture.model_call import merge_replies
from forkgym.harness.training.demonstrations import loss_flags, sharegpt

Given = Mapping[str, Any]

REASONING_KEYS = ("reasoning", "reasoning_content", "reasoning_text", "thinking", "thought")
MEDIA_KEYS = ("image", "images", "image_url", "audio", "audios", "video", "videos")
_REASONING_LISTS = ("thinking_blocks", "reasoning_details")  # LiteLLM's and OpenRouter's
_REFUSED_KEYS = (*MEDIA_KEYS, "attachments", "refusal", "tools", "functions", "tool_responses")
_BODY_KEYS = ("content", "tool_calls", "function_call", *REASONING_KEYS, *_REASONING_LISTS)
_READ_KEYS = {
    *("role", "id", "type", "tool_call_id", "is_error"),
    *_BODY_KEYS,
    *loss_flags.MESSAGE_FLAGS,
}
_ARGUMENT_KEYS = ("arguments", "parameters", "args", "input")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_ROLES = {"developer": "system", "function": "tool"}


class Said(NamedTuple):
    """A message of a chat, and whether it is trained on."""

    message: Message
    is_learnt: bool


def read_messages(given: Sequence[Given], *, has_tools: bool, unread: set[str]) -> list[Said]:
    """Read a list of messages. The keys that have no effect are added to `unread`."""
    said: list[Said] = []
    follows_a_part = False
    for original in given:
        for each in sharegpt.as_openai(original, has_tools=has_tools):
            _check_keys(each)
            each["role"] = _ROLES.get(each["role"], each["role"])
            unread |= _unread_keys(each)
            is_learnt = loss_flags.is_to_be_learnt(each)
            for message in _messages(each):
                # These formats may spread one reply over several messages.
                is_part = sharegpt.is_call(original) or _has_blocks(each)
                follows_a_reply = bool(said) and said[-1].message.role == "assistant"
                if follows_a_reply and message.role == "assistant" and (is_part or follows_a_part):
                    if said[-1].is_learnt != is_learnt:
                        raise ValueError("the messages that make up one reply differ in weight")
                    message = merge_replies(said.pop().message, message)
                said.append(Said(message, is_learnt))
                follows_a_part = is_part
    for message, _ in said:
        if message.reasoning:
            _agreed({"its text": inline_reasoning(message), "a field": message.reasoning})
    return [said[index] for index in in_call_order([each.message for each in said])]


def with_tool_names(said: Sequence[Said]) -> list[Said]:
    """Give each tool result its tool's name, which some templates need and most formats omit.

    A result without an id answers the first call of the last reply that has no result yet.
    """
    named, names, unanswered = [], dict[str, str](), list[str]()
    for message, is_learnt in said:
        if message.role == "assistant":
            names |= {call.id: call.name for call in message.tool_calls if call.id}
            unanswered = [call.name for call in message.tool_calls]
        elif message.role == "tool":
            next_in_order = unanswered.pop(0) if unanswered else ""
            name = message.name or names.get(message.tool_call_id, next_in_order)
            message = dataclasses.replace(message, name=name)
        named.append(Said(message, is_learnt))
    return named


def inline_reasoning(reply: Message) -> str:
    """The reasoning that stands in a reply's text, between tags."""
    return parse_reply(reply.content, None, ()).reasoning


def _check_keys(given: Given) -> None:
    if key := next(filter(given.get, _REFUSED_KEYS), None):
        raise ValueError(f"a message's `{key}` cannot be learnt from. Only text and calls can")
    if "role" not in given or given.keys().isdisjoint(_BODY_KEYS):
        raise ValueError(
            "a message needs `role` and `content`, or `from` and `value`. "
            f"It has: {', '.join(given)}"
        )
    if given["role"] == "user" and given.get("content") is None:
        raise ValueError("a user's message has no text")
    parts = given["content"] if isinstance(given.get("content"), list) else ()
    if not all(isinstance(part, dict) for part in parts):
        raise ValueError("a message's content must be text, or a list of parts with a `type`")


def _unread_keys(given: Given) -> set[str]:
    read = _READ_KEYS | {"name"} if given["role"] == "tool" else _READ_KEYS
    return {key for key, value in given.items() if key not in read and value not in (None, "", [])}


def _has_blocks(given: Given) -> bool:
    """Whether a message's content has parts other than plain text, as Anthropic's does."""
    content = given.get("content")
    return isinstance(content, list) and any(p.get("type") not in _TEXT_PARTS for p in content)


def _messages(given: Given) -> list[Message]:
    """Read one message. Anthropic's tool results make several."""
    if _has_blocks(given):
        _check_thinking_is_shown(given["content"])
        if given["role"] == "tool":
            anthropic_blocks.read_text(given["content"])  # which says what is not text
        *results, message = anthropic_blocks.read_message(given["role"], given["content"])
    else:
        fields = {key: given.get(key) for key in ("role", "name", "tool_call_id", "is_error")}
        results, message = [], Message.from_dict(fields | {"content": _text(given.get("content"))})
    calls = [*(given.get("tool_calls") or ()), *filter(None, [given.get("function_call")])]
    if calls:
        listed = Message.from_dict({"role": "assistant", "tool_calls": [*map(_call, calls)]})
        if message.tool_calls:
            raise ValueError("a message has calls both in its content and in `tool_calls`")
        message = dataclasses.replace(message, tool_calls=listed.tool_calls)
    if reasoning := _reasoning(given, message):
        message = dataclasses.replace(message, reasoning=reasoning)
    if message.role != "assistant" and (message.reasoning or message.tool_calls):
        raise ValueError(f"a {message.role}'s message cannot have reasoning or calls")
    return [*results, message]


def _text(content: object) -> object:
    if isinstance(content, list):
        if not all(isinstance(part.get("text"), str) for part in content):
            raise ValueError("a part of a message has no `text`")
        return "".join(part["text"] for part in content)
    is_number = isinstance(content, int | float) and not isinstance(content, bool)
    return getattr(content, "text", str(content)) if is_number else content  # as the file spells it


def _call(given: object) -> Given:
    """A tool call with its arguments under `arguments`, whichever key the file has for them."""
    function = (given.get("function") or given) if isinstance(given, dict) else None
    if not (isinstance(given, dict) and isinstance(function, dict)):
        raise ValueError(f"a call must be an object with a name and arguments, not {given!r:.60}")
    if given.get("error"):  # a broken call, as forkgym stores it
        return given
    found = [function[key] for key in _ARGUMENT_KEYS if function.get(key) is not None]
    unknown = function.keys() - {"name", "id", "type", "index", *_ARGUMENT_KEYS}
    if unknown and not found:
        raise ValueError(f"a call needs `arguments`. It has: {', '.join(function)}")
    arguments = found[0] if found else None
    return {"id": given.get("id"), "name": function.get("name"), "arguments": arguments}


def _reasoning(given: Given, message: Message) -> str:
    """A message's reasoning, from any of its keys or from its thinking blocks."""
    found = {key: given[key] for key in REASONING_KEYS if given.get(key)}
    for key, text in found.items():
        if not isinstance(text, str):
            raise ValueError(f"a message's `{key}` must be text, not {text!r:.60}")
    if found.get("thought", "") in message.content:  # SWE-agent repeats a part of the content there
        found.pop("thought", None)
    for key in filter(given.get, _REASONING_LISTS):
        _check_thinking_is_shown(given[key])
        texts = (b.get("thinking") or b.get("text") or b.get("summary") or "" for b in given[key])
        found[key] = "\n".join(filter(None, texts))
    return _agreed(found | {"content": message.reasoning})


def _agreed(places: Mapping[str, str]) -> str:
    """The one reasoning that these places of a message hold, or "" if they hold none."""
    found = {place: text for place, text in places.items() if text.strip()}
    if len({"".join(text.split()) for text in found.values()}) > 1:
        raise ValueError(f"a message has different reasoning in {' and '.join(found)}. Keep one")
    return next(iter(found.values()), "")


def _check_thinking_is_shown(blocks: Sequence[Given]) -> None:
    """Refuse reasoning that a provider withheld: the reply would teach answering without any."""
    for block in blocks:
        is_omitted = block.get("type") == "thinking" and not block.get("thinking")
        is_encrypted = block.get("type") in ("redacted_thinking", "reasoning.encrypted")
        if is_encrypted or (is_omitted and block.get("signature")):
            raise ValueError(
                "a reply's reasoning is encrypted or omitted. To learn the reply without it, "
                f"remove its {block['type']} block"
            )
