"""Replies made up from the tools' schemas, for a model that cannot yet write a call."""

import dataclasses
import itertools
import random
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
_COPYING_CALLS = 8
"""For each tool, the most calls whose values are copied from the conversation."""
_VALUE_TOKENS = 24
_DEEPEST = 4
"""How far values may nest, since a schema can refer to itself."""
_LONGEST_ANSWER = 200
# Stand-ins for a value, which show where it begins in a call's text in any syntax.
_TEXT, _NUMBER = "QZXJ", 7351902468
_TEXT_ENDS = ('"', "<", "\n")
_NUMBER_ENDS = (",", ")", "}")


async def made_up_replies(request: Request, ask: Ask, renderer: Renderer) -> list[Message]:
    """Make up calls of each tool and, after a short result, a reply that gives it as the answer.

    The form of a call comes from the schema. In one call the values are the model's own: it is made
    to begin the call up to each value, and `ask` has it go on. A small model seldom copies a name
    even then, so the other calls have words of the task or of the latest results as their values.
    """
    tools = sorted(request.tools, key=lambda tool: derive_seed(request.seed, tool))[:_MOST_TOOLS]
    own = await gather(_call_by_model(tool, request, ask, renderer) for tool in tools)
    seen = request.parent.observation if request.parent else ()
    results = [m.content.strip() for m in seen if m.role == "tool" and not m.is_error]
    asked = [message.content for message in request.messages() if message.role == "user"]
    words = _words([*results, *asked[-1:]])
    rng = random.Random(request.seed)
    copying = [call for tool in tools for call in _calls_by_copying(tool, words, rng)]
    replies = [Message("assistant", tool_calls=(call,)) for call in (*own, *copying) if call]
    if results and 0 < len(results[-1]) <= _LONGEST_ANSWER:
        replies.append(Message("assistant", results[-1]))
    return replies


def _words(texts: list[str]) -> list[str]:
    """The quotations and words of some texts. In each text the longest come first, as names do."""
    found: list[str] = []
    for text in texts:
        pieces = re.findall(r'"([^"\n]{1,80})"|(\w(?:[\w.@/-]*\w)?)', text[:2000])
        found += sorted(("".join(piece) for piece in pieces), key=len, reverse=True)
    return [*dict.fromkeys(found)]


def _calls_by_copying(tool: ToolSchema, words: list[str], rng: random.Random) -> list[ToolCall]:
    """Calls with every required argument, whose values are among these words or the schema's."""
    name, root = tool["function"]["name"], tool["function"].get("parameters") or {}
    fields = [field for _, _, field in _open_values({}, root, root, _DEEPEST)]
    options = [_options(field, root, words)[:_COPYING_CALLS] for field in fields]
    choices: list[Any] = [*itertools.islice(itertools.product(*options), _COPYING_CALLS + 1)]
    if len(choices) > _COPYING_CALLS:
        choices = [[*map(rng.choice, options)] for _ in range(_COPYING_CALLS)]
    calls = []
    for values in choices:
        arguments: dict[str, Any] = {}
        places = _open_values(arguments, root, root, _DEEPEST)
        for (holder, key, _), value in zip(places, values, strict=True):
            holder[key] = value
        calls.append(ToolCall(name, arguments))
    return calls


def _options(field: schemas.Schema, root: schemas.Schema, words: list[str]) -> list[Any]:
    if listed := schemas.listed_values(field, root):
        return [value for value in listed if str(value) in words] or listed
    if "boolean" in schemas.types(field, root):
        return [True, False]
    values = (_value(word, field, root) for word in words)
    return [value for value in values if value is not None]


async def _call_by_model(
    tool: ToolSchema, request: Request, ask: Ask, renderer: Renderer
) -> ToolCall | None:
    """A call with every required argument, or None if the model gave no fitting value for one."""
    name, root = tool["function"]["name"], tool["function"].get("parameters") or {}
    arguments: dict[str, Any] = {}
    for holder, key, field in _open_values(arguments, root, root, _DEEPEST):
        is_text = not schemas.types(field, root) & {"integer", "number", "boolean"}
        holder[key] = stand_in = _TEXT if is_text else _NUMBER
        so_far = renderer.template.syntax.write(ToolCall(name, arguments))
        # A space is left to the value's first token.
        opening = so_far.partition(str(stand_in))[0].rstrip(" ")
        limits = {
            "temperature": 0,
            "stop": _TEXT_ENDS if is_text else _NUMBER_ENDS,
            "max_tokens": len(renderer.tokenizer.encode(opening)) + _VALUE_TOKENS,
        }
        sampling = request.sampling.model_copy(update=limits)
        turn = await ask(dataclasses.replace(request, forced=opening, sampling=sampling))
        forced = max((end for label, _, end in turn.spans if label == "forced"), default=0)
        if (value := _value(renderer.decode(turn.action_ids[forced:]), field, root)) is None:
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
    text = re.split("|".join(_TEXT_ENDS), written.strip().lstrip('"'))[0].strip()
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
