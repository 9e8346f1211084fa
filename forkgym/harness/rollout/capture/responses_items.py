"""The items in which OpenAI's Responses API holds a conversation, to and from messages."""

import itertools
import json
from collections.abc import Sequence

from forkgym.core.messages import Message, Role, ToolCall
from forkgym.harness.rollout.capture.bodies import Json, reading
from forkgym.harness.rollout.capture.model_call import Reply, merge_replies

_ROLES: dict[str, Role] = {
    "developer": "system",
    "system": "system",
    "user": "user",
    "assistant": "assistant",
}
_TEXT_PARTS = ("input_text", "output_text", "reasoning_text", "summary_text")


class Items:
    """Writes one episode's replies as items, and reads the items that its agent sends."""

    def __init__(self) -> None:
        self._written: dict[str, Json] = {}
        """The items of the replies so far, by their ids."""
        self._adjacent_calls: set[tuple[str, str]] = set()
        """The ids of each two tool calls that stood next to each other in one reply."""

    def write(self, reply: Reply, *, with_reasoning: bool, with_summary: bool) -> list[Json]:
        """A reply's output items: its reasoning, its text and its tool calls."""
        said, items = reply.message, list[Json]()
        if said.reasoning and with_reasoning:
            summary = [{"type": "summary_text", "text": said.reasoning}] if with_summary else []
            items.append(
                {
                    "type": "reasoning",
                    "id": f"rs_{reply.id}",
                    "summary": summary,
                    "content": [{"type": "reasoning_text", "text": said.reasoning}],
                    # Opaque to the agent. If only this comes back, it finds the text again.
                    "encrypted_content": f"rs_{reply.id}",
                }
            )
        if said.content or not said.tool_calls:
            part = {"type": "output_text", "text": said.content, "annotations": [], "logprobs": []}
            items.append(
                {
                    "type": "message",
                    "id": f"msg_{reply.id}",
                    "role": "assistant",
                    "status": "incomplete" if reply.cut_off_by else "completed",
                    "content": [part],
                }
            )
        for place, call in enumerate(said.tool_calls):
            items.append(
                {
                    "type": "function_call",
                    "id": f"fc_{reply.id}_{place}",
                    "call_id": call.id,
                    "name": call.name,
                    "arguments": json.dumps(call.arguments, ensure_ascii=False),
                    "status": "completed",
                }
            )
        self._written |= {item["id"]: item for item in items}
        self._adjacent_calls.update(itertools.pairwise(call.id for call in said.tool_calls))
        return items

    def read(self, items: Sequence[Json]) -> list[Message]:
        """Read a request's input. The items of one reply become one message."""
        messages: list[Message] = []
        for place, item in enumerate(items):
            with reading(f"input.{place}"):
                message = self._message(item)
            reply_place = self._place_of_its_reply(message, messages)
            if reply_place is None:
                messages.append(message)
            else:
                messages[reply_place] = merge_replies(messages[reply_place], message)
        return messages

    def _message(self, item: Json) -> Message:
        """Read one item as a message, which may be only a part of a reply."""
        kind = item.get("type") or ("item_reference" if item.keys() == {"id"} else "message")
        match kind:
            case "message":
                if not (role := _ROLES.get(item["role"])):
                    raise ValueError(f"a message cannot have the role {item['role']!r:.40}")
                between = "" if role == "assistant" else "\n"
                return Message(role, _text(item["content"], between))
            case "function_call":
                call = ToolCall.read(item["name"], item["arguments"], id=str(item["call_id"]))
                return Message("assistant", tool_calls=(call,))
            case "function_call_output":
                return Message("tool", _text(item["output"]), tool_call_id=str(item["call_id"]))
            case "reasoning":
                return Message("assistant", reasoning=self._reasoning(item))
            case "item_reference":
                if item["id"] not in self._written:
                    raise ValueError(f"this episode has no item {item['id']!r:.60}")
                return self._message(self._written[item["id"]])
        raise ValueError(f"only messages, reasoning and function calls are supported, not {kind!r}")

    def _reasoning(self, item: Json) -> str:
        if item.get("content"):
            return _text(item["content"])
        if own := self._written.get(item.get("encrypted_content") or item.get("id", "")):
            return _text(own["content"])
        if item.get("encrypted_content"):
            raise ValueError("encrypted reasoning from another server or episode cannot be read")
        return _text(item.get("summary") or [])

    def _place_of_its_reply(self, part: Message, messages: Sequence[Message]) -> int | None:
        """The place of the reply to which `part` belongs, or None if it starts a new message."""
        place = len(messages) - 1
        while place >= 0 and messages[place].role == "tool":
            place -= 1
        if place < 0 or not (part.role == messages[place].role == "assistant"):
            return None
        reply = messages[place]
        if place == len(messages) - 1:
            is_finished = bool(reply.content) and not reply.tool_calls
            return None if is_finished and not part.tool_calls else place
        # Many agents put each result straight after its call, between the calls of one reply.
        ids = tuple(call.id for call in (*reply.tool_calls[-1:], *part.tool_calls))
        return place if ids in self._adjacent_calls else None


def _text(content: object, between: str = "\n") -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise ValueError(f"expected text or a list of parts, not {content!r:.60}")
    for part in content:
        if part["type"] not in _TEXT_PARTS:
            raise ValueError(f"only text is supported, and not {part['type']!r:.60}")
    return between.join(part["text"] for part in content)
