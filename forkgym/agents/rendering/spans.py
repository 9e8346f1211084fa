"""Which of a reply's tokens spell its tool calls and their arguments."""

import bisect
from collections.abc import Iterator, Sequence

from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.messages import ToolCall, ToolSchema
from forkgym.core.tree import Turn


def call_spans(
    renderer: Renderer, turn: Turn, tools: Sequence[ToolSchema]
) -> list[tuple[str, int, int]]:
    """Label the token ranges of a turn's tool calls and of their text arguments.

    The labels are `call:N` for the message's Nth call, and `argument:N:NAME`. A token that reaches
    into a span belongs to it. An argument written with escapes has no span.
    """
    assert turn.message is not None
    ids, calls = turn.action_ids, turn.message.tool_calls
    text = renderer.decode(ids[:-1] if ids[-1] in renderer.stop_ids else ids)

    def tokens(start: int, end: int) -> tuple[int, int]:
        def prefix(count: int) -> str:
            return renderer.decode(ids[:count])

        # A character that is split between tokens decodes as a replacement until it is whole.
        counts = range(len(ids) + 1)
        first = bisect.bisect_right(counts, start, key=lambda n: len(prefix(n))) - 1
        last = bisect.bisect_left(counts, end, key=lambda n: len(prefix(n).rstrip("\ufffd")))
        return first, min(len(ids), last)

    spans = []
    number = 0
    thought = 0
    if turn.message.reasoning:
        closings = renderer.template.layout.closings.values()
        thought = 1 + max(map(text.find, closings))
    for call, start, end in _written(renderer, text, thought, tools):
        wanted = calls[number] if number < len(calls) else None
        if not wanted or (call.name, call.arguments) != (wanted.name, wanted.arguments):
            continue  # it stands where calls are not run
        spans.append((f"call:{number}", *tokens(start, end)))
        for name, value in call.arguments.items():
            if not isinstance(value, str) or not value:
                continue
            # The last occurrence, since a value may be part of the tool's or the argument's name.
            at = text.rfind(value, start, end)
            if at >= 0:
                spans.append((f"argument:{number}:{name}", *tokens(at, at + len(value))))
        number += 1
    return spans


def _written(
    renderer: Renderer, text: str, position: int, tools: Sequence[ToolSchema]
) -> Iterator[tuple[ToolCall, int, int]]:
    """Yield each call with its start and end. Calls in one list are split at their names."""
    while tools and (found := renderer.template.syntax.find(text, position, tools)):
        starts: list[int] = []
        at = found.start
        for call in found.calls:
            named = max(at, text.find(call.name, at, found.end))
            starts.append(named if starts else found.start)
            at = named + len(call.name)
        yield from zip(found.calls, starts, [*starts[1:], found.end], strict=False)
        position = found.end
