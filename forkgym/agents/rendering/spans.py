"""Which of a reply's tokens spell its reasoning, its tool calls and their arguments."""

import bisect
import json
import re
from collections.abc import Iterable, Iterator, Sequence

from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.messages import ToolCall, ToolSchema
from forkgym.core.tree import Turn


def call_spans(
    renderer: Renderer, turn: Turn, tools: Sequence[ToolSchema]
) -> list[tuple[str, int, int]]:
    """Label the token ranges of a turn's tool calls and of their text arguments.

    The labels are `call:N` for the message's Nth call, and `argument:N:NAME`. A token that reaches
    into a span belongs to it. An argument written with escapes has no span.

    For `TokenBatch.spans` there are also `reasoning`, `name:N` and `value:N`. The last two may
    repeat, and `value:N` covers every argument, whatever its type and its spelling.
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
        spans.append(("reasoning", *tokens(0, _end_of_reasoning(text, closings))))
    for call, start, end in _written(renderer, text, thought, tools):
        wanted = calls[number] if number < len(calls) else None
        if not wanted or (call.name, call.arguments) != (wanted.name, wanted.arguments):
            continue  # it stands where calls are not run
        spans.append((f"call:{number}", *tokens(start, end)))
        for kind, first, last in _choices(call, text, start, end):
            spans.append((f"{kind}:{number}", *tokens(first, last)))
        for name, value in call.arguments.items():
            if not isinstance(value, str) or not value:
                continue
            # The last whole word, since a value may also be an argument's name, or part of a tag.
            found = [*_whole_words([value]).finditer(text, start, end)]
            if found:
                spans.append((f"argument:{number}:{name}", *tokens(*found[-1].span())))
        number += 1
    return spans


def _end_of_reasoning(text: str, closings: Iterable[str]) -> int:
    """Where the marker that closes the reasoning ends. Without one, the reasoning was cut off."""
    ends = [text.find(closing) + len(closing) for closing in closings if closing in text]
    return max(ends, default=len(text))


def _choices(call: ToolCall, text: str, start: int, end: int) -> Iterator[tuple[str, int, int]]:
    """Yield the stretches of a call that the model chose, each as a `name` or a `value`.

    If a value cannot be located, the rest of the call counts as one, so that a choice is never
    taken for fixed syntax. So does all of a malformed call.
    """
    if call.error:
        yield "value", start, end
        return
    yield "name", start, start + 1
    at = start
    if name := _find_word([call.name], text, at, end):
        yield "name", *name.span()
        at = name.end()
    for key, value in call.arguments.items():
        keyword = _find_word([key], text, at, end)
        found = _find_word(_spellings(value), text, keyword.end() if keyword else at, end)
        if not found:
            yield "value", at, end
            return
        yield "value", *found.span()
        at = found.end()


def _spellings(value: object) -> list[str]:
    """The usual ways to write a value in JSON and in Python, without the quotes round a text."""
    quoted = [json.dumps(value, default=str, ensure_ascii=only) for only in (True, False)]
    quoted.append(repr(value))
    if isinstance(value, str) and value:
        return [*(each[1:-1] for each in quoted), value]
    return quoted


def _find_word(words: Sequence[str], text: str, start: int, end: int) -> re.Match[str] | None:
    """The first place where one of the words stands, other than inside a longer word."""
    return _whole_words(words).search(text, start, end)


def _whole_words(words: Sequence[str]) -> re.Pattern[str]:
    choices = "|".join(map(re.escape, dict.fromkeys(words)))
    return re.compile(rf"(?<!\w)(?:{choices})(?!\w)")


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
