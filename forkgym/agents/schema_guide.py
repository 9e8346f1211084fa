"""Replies made up from the tools' schemas, for a model that cannot yet write a call."""

import dataclasses
from collections.abc import Awaitable, Callable
from typing import Any

from forkgym.agents.copied_calls import (
    TEXT_ENDS,
    calls_by_copying,
    open_values,
    phrases,
    value_in,
)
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
# Stand-ins for a value, which show where it begins in a call's text in any syntax.
_TEXT, _NUMBER = "QZXJ", 7351902468
_NUMBER_ENDS = (",", ")", "}")


async def made_up_replies(request: Request, ask: Ask, renderer: Renderer) -> list[Message]:
    """Make up calls of each tool.

    The form of a call comes from the schema. In one call the values are the model's own: it is made
    to begin the call up to each value, and `ask` has it go on. A small model seldom copies a name
    even then, so the first turn has further calls, with words of the task as their values.
    """
    tools = sorted(request.tools, key=lambda tool: derive_seed(request.seed, tool))[:_MOST_TOOLS]
    own = await gather(_call_by_model(tool, request, ask, renderer) for tool in tools)
    asked = [message.content for message in request.messages() if message.role == "user"]
    # At later turns, to try value after value until one is paid would find lucky guesses.
    copiers = [] if request.parent else tools
    words = phrases(asked[-1:])
    copying = [
        call for tool in copiers for call in calls_by_copying(tool, words, (), _COPYING_CALLS)
    ]
    return [Message("assistant", tool_calls=(call,)) for call in (*own, *copying) if call]


async def _call_by_model(
    tool: ToolSchema, request: Request, ask: Ask, renderer: Renderer
) -> ToolCall | None:
    """A call with every required argument, or None if the model gave no fitting value for one."""
    name, root = tool["function"]["name"], tool["function"].get("parameters") or {}
    arguments: dict[str, Any] = {}
    for holder, key, field in open_values(arguments, root, root):
        is_text = not schemas.types(field, root) & {"integer", "number", "boolean"}
        holder[key] = stand_in = _TEXT if is_text else _NUMBER
        so_far = renderer.template.syntax.write(ToolCall(name, arguments))
        # A space is left to the value's first token.
        opening = so_far.partition(str(stand_in))[0].rstrip(" ")
        in_single_quotes = opening.endswith("'")  # as a nested text is in Python's syntax
        ends = (*TEXT_ENDS, "'") if in_single_quotes else TEXT_ENDS
        limits = {
            "temperature": 0,
            "stop": ends if is_text else _NUMBER_ENDS,
            "max_tokens": len(renderer.tokenizer.encode(opening)) + _VALUE_TOKENS,
        }
        sampling = request.sampling.model_copy(update=limits)
        turn = await ask(dataclasses.replace(request, forced=opening, sampling=sampling))
        forced = max((end for label, _, end in turn.spans if label == "forced"), default=0)
        written = renderer.decode(turn.action_ids[forced:])
        if in_single_quotes:
            written = written.partition("'")[0]
        if (value := value_in(written, field, root)) is None:
            return None
        holder[key] = value
    return ToolCall(name, arguments)
