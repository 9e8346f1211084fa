"""Conversations in the chat formats that trainers share, as episodes without tokens."""

import dataclasses
import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.core.errors import UsageError, describe
from forkgym.core.messages import Message, ToolSchema, parameters
from forkgym.core.task import Task, digest
from forkgym.core.tree import Tree, Turn
from forkgym.envs.data.rows import is_arrow, read_rows
from forkgym.envs.data.splits import role_of

log = logging.getLogger(__name__)

_ROLES = {"developer": "system", "function": "tool"}
_LOSS_FLAGS = ("weight", "loss", "loss_mask", "step_loss_mask", "train", "training")
"""The keys by which trainers mark a message as one to learn, or not."""
_UNREAD = ("function_call", "refusal", "audio")


def read_chats(source: str, columns: Mapping[str, str]) -> Iterator[Task]:
    """Yield a file's rows to learn from, without rows that are held out or labelled as bad."""
    is_filled, left_out = is_arrow(source), 0
    for row in read_rows(source, columns):
        if role_of(row.split) != "train" or str(row.get("label")).lower() in ("false", "0"):
            left_out += 1
        else:
            yield Task.at(row.origin, _without_nulls(dict(row))) if is_filled else row
    if left_out:
        log.warning(
            "%d rows of %s are left out, by their `split` or a false `label`.", left_out, source
        )


def read_chat(row: Task) -> Tree:
    """Turn a chat into a tree of one episode, with a turn for each reply to learn.

    A row has `messages`, or `prompt` and `completion`, and may have `system` and `tools`.
    """
    try:
        said = list(_with_tool_names(_messages(row)))
        tools = _tools(row)
        taught = [place for place, (_, is_taught) in enumerate(said) if is_taught]
        if not taught:
            raise ValueError("it has no assistant's message to learn")
        if not any(message.content.strip() for message, _ in said[: taught[0]]):
            raise ValueError("its first reply follows no prompt. To keep it, give it a weight of 0")
        for place in taught:
            reply, _ = said[place]
            _check(reply, tools)
    except (ValueError, TypeError, AttributeError, LookupError, RecursionError) as error:
        reason = str(error) if type(error) is ValueError else describe(error)
        raise UsageError(f"{row.origin}: {reason}.") from None
    messages = [message for message, _ in said]
    tree, last = Tree(Task(id=str(row.get("id") or digest(row)))), None
    tree.task.origin = row.origin
    unheard: tuple[Message, ...] = ()
    for place, end in zip(taught, [*taught[1:], taught[-1] + 1], strict=True):
        between = messages[place + 1 : end]
        # A reply that is not trained on, and what follows it, is the next turn's prompt.
        cut = next((i for i, m in enumerate(between) if m.role == "assistant"), len(between))
        turn = Turn(
            parent=last, prompt=unheard, message=messages[place], observation=tuple(between[:cut])
        )
        if last is None:
            turn.prompt, turn.tools, turn.origin = tuple(messages[:place]), tools or None, "start"
        unheard = tuple(between[cut:])
        last = tree.add(turn)
    assert last is not None
    last.terminated = True
    return tree


def _check(reply: Message, tools: list[ToolSchema]) -> None:
    if not (reply.content.strip() or reply.reasoning or reply.tool_calls):
        raise ValueError("a reply to learn is empty")
    for call in reply.tool_calls:
        if call.error:
            raise ValueError(f"a call is broken, so give its message a weight of 0: {call.error}")
        if call.name not in parameters(tools):
            raise ValueError(f"a reply calls {call.name!r}, which is not among the row's `tools`")


def _messages(row: Task) -> list[tuple[Message, bool]]:
    """A row's messages, each with whether it is trained on."""
    if row.get("messages") is not None:
        given, learnt = [], _listed(row["messages"], "")
    elif row.get("prompt") is not None and row.get("completion") is not None:
        given, learnt = _listed(row["prompt"], "user"), _listed(row["completion"], "assistant")
    else:
        raise ValueError(
            f"a chat needs `messages`, or `prompt` and `completion`. It has: {', '.join(row)}"
        )
    if row.get("system") and not any(each["role"] == "system" for each in given + learnt):
        given = _listed(row["system"], "system") + given
    found = [(Message.from_dict(each), False) for each in given]
    for each in learnt:
        message = Message.from_dict(each)
        is_wanted = _is_to_be_learnt(each)
        found.append((message, message.role == "assistant" and is_wanted))
    return found


def _is_to_be_learnt(message: Mapping[str, Any]) -> bool:
    """Whether none of a message's flags leaves it out of the loss."""
    flags = {key: message[key] for key in _LOSS_FLAGS if message.get(key) is not None}
    for key, value in flags.items():
        if value not in (0, 1):
            raise ValueError(f"a message's {key} must be 0 or 1, not {value!r:.40}")
    return all(flags.values())


def _listed(value: Any, role: str) -> list[dict[str, Any]]:
    """Read a field as a list of messages. With a `role`, text or a number is one message."""
    if isinstance(value, str) and (not role or re.match(r'\s*\[\s*{\s*"(role|content)"', value)):
        value = json.loads(value)  # as in a table's cell
    if role and isinstance(value, str | int | float):
        value = [{"role": role, "content": str(value)}]
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise ValueError("messages must be a list of objects with a role and a content")
    for each in value:
        if not ("role" in each and each.keys() & {"content", "tool_calls", *_UNREAD}):
            raise ValueError(f"a message needs a role and a content. It has: {', '.join(each)}")
        if refused := list(filter(each.get, _UNREAD)):
            key = refused[0]
            raise ValueError(f"a message's `{key}` is not read. Use `content` or `tool_calls`")
        parts = each["content"] if isinstance(each.get("content"), list) else ()
        if not all(isinstance(part.get("text"), str) for part in parts):
            raise ValueError("a message holds something other than text")
    return [each | {"role": _ROLES.get(each["role"], each["role"])} for each in value]


def _tools(row: Task) -> list[ToolSchema]:
    tools = row.get("tools") or []
    tools = json.loads(tools) if isinstance(tools, str) else tools
    if not isinstance(tools, list):
        raise ValueError("tools must be a list of JSON Schemas")
    whole = [t if "function" in t else {"type": "function", "function": t} for t in tools]
    if not all(isinstance(tool["function"].get("name"), str) for tool in whole):
        raise ValueError("each tool needs a name")
    for schema in parameters(whole).values():
        if not all(isinstance(each, dict) for each in schema.get("properties", {}).values()):
            raise ValueError("each of a tool's properties needs a schema")
    return whole


def _without_nulls(value: Any) -> Any:
    """Drop null fields, which Arrow adds to give all objects in a column the same keys."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    return [*map(_without_nulls, value)] if isinstance(value, list) else value


def _with_tool_names(said: list[tuple[Message, bool]]) -> Iterator[tuple[Message, bool]]:
    """Give each tool result its tool's name, which some templates need and OpenAI omits."""
    names: dict[str, str] = {}
    for message, is_taught in said:
        names |= {call.id: call.name for call in message.tool_calls}
        if message.role == "tool" and not message.name:
            message = dataclasses.replace(message, name=names.get(message.tool_call_id, ""))
        yield message, is_taught
