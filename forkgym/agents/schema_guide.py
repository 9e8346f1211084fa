"""Replies made up from the tools' schemas, for a model that cannot yet write a call."""

import dataclasses
import re
from collections.abc import Awaitable, Callable, Iterator
from typing import Any

from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.concurrency import gather
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.sampling import Request
from forkgym.core.syntax import schemas
from forkgym.core.task import derive_seed
from forkgym.core.tree import Turn

Ask = Callable[[Request], Awaitable[Turn]]

_MOST_TOOLS = 6
_VALUE_TOKENS = 24
_DEEPEST = 4
"""How far values may nest, since a schema can refer to itself."""
_LONGEST_ANSWER = 200
# Stand-ins for a value, which show where it begins in a call's text in any syntax.
_TEXT, _NUMBER = "QZXJ", 7351902468
_VALUE_ENDS = ('"', "<", "\n")


async def made_up_replies(request: Request, ask: Ask, renderer: Renderer) -> list[Message]:
    """Make up a call of each tool and, after a short result, a reply that gives it as the answer.

    The form of a call comes from the schema. Each value is the model's own: it is made to begin the
    call up to that value, and `ask` has it go on.
    """
    tools = sorted(request.tools, key=lambda tool: derive_seed(request.seed, tool))[:_MOST_TOOLS]
    calls = await gather(_call(tool, request, ask, renderer) for tool in tools)
    replies = [Message("assistant", tool_calls=(call,)) for call in calls if call]
    seen = request.parent.observation if request.parent else ()
    results = [m.content.strip() for m in seen if m.role == "tool" and not m.is_error]
    if results and 0 < len(results[-1]) <= _LONGEST_ANSWER:
        replies.append(Message("assistant", results[-1]))
    return replies


async def _call(
    tool: ToolSchema, request: Request, ask: Ask, renderer: Renderer
) -> ToolCall | None:
    """A call with every required argument, or None if the model gave no fitting value for one."""
    name, root = tool["function"]["name"], tool["function"].get("parameters") or {}
    arguments: dict[str, Any] = {}
    for number, (holder, key, field) in enumerate(_open_values(arguments, root, root, _DEEPEST)):
        is_text = not schemas.types(field, root) & {"integer", "number", "boolean"}
        holder[key] = stand_in = _TEXT if is_text else _NUMBER
        so_far = renderer.template.syntax.write(ToolCall(name, arguments))
        opening = so_far.partition(str(stand_in))[0]
        ends = _VALUE_ENDS if is_text else (",", ")", "}")
        # A turn's budget includes its forced tokens. A space is left to the value's first token.
        budget = len(renderer.tokenizer.encode(opening)) + _VALUE_TOKENS
        begun = dataclasses.replace(
            request,
            forced=opening.rstrip(" "),
            sampling=request.sampling.model_copy(update={"max_tokens": budget, "stop": ends}),
            seed=derive_seed(request.seed, name, number),
        )
        turn = await ask(begun)
        forced = max((end for label, _, end in turn.spans if label == "forced"), default=0)
        written = renderer.decode(turn.action_ids[forced:])
        if (value := _value(written, field, root)) is None:
            return None
        holder[key] = value
    return ToolCall(name, arguments)


def _open_values(
    filled: dict[str, Any], schema: schemas.Schema, root: schemas.Schema, depth: int
) -> Iterator[tuple[Any, Any, schemas.Schema]]:
    """Build an object's required parts in `filled`, and yield each place that needs a plain value.

    A place is a dict or a list, a key or an index, and the value's schema. A list gets one item.
    """
    described = [*schemas.parts(schema, root)]
    fields = {k: v for part in described for k, v in (part.get("properties") or {}).items()}
    for name in dict.fromkeys(name for part in described for name in part.get("required") or ()):
        holder: Any = filled
        key: Any = name
        field = fields.get(name, True)
        if "array" in schemas.types(field, root):
            holder = filled[name] = [None]
            key = 0
            field = next((p["items"] for p in schemas.parts(field, root) if "items" in p), True)
        if "object" not in schemas.types(field, root):
            yield holder, key, field
            continue
        holder[key] = {}
        if depth:
            yield from _open_values(holder[key], field, root, depth - 1)


def _value(written: str, field: schemas.Schema, root: schemas.Schema) -> Any:
    """The value at the start of the model's text, or None if it has none of the schema's type."""
    text = re.split("|".join(_VALUE_ENDS), written.strip().lstrip('"'))[0].strip()
    if listed := schemas.listed_values(field, root):
        named = (value for value in listed if text.lower().startswith(str(value).lower()))
        return next(named, listed[0])
    types = schemas.types(field, root)
    if "boolean" in types:
        return not text.lower().startswith(("f", "0"))
    if "integer" not in types:
        return text or None
    if not (number := re.match(r"-?\d{1,18}(\.\d+)?", text)):
        return None
    return float(number[0]) if number[1] and "number" in types else int(number[0].split(".")[0])
