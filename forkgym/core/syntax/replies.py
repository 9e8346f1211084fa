"""Split a model's reply into reasoning, text and tool calls, whatever the call syntax."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.syntax.layout import THINK_TAGS, Layout

MAX_PARTS = 128
"""The most calls and tags that are read in one reply. Each may cost a pass over all later text."""


class Found(NamedTuple):
    """Tool calls in a reply, and the slice of its text that they take up."""

    start: int
    end: int
    calls: list[ToolCall]


@runtime_checkable
class CallSyntax(Protocol):
    """One way of writing tool calls as text. `chat.syntax` may name a class of your own.

    `examples/own_syntax.py` is a complete example.
    """

    name: str

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        """Find the next tool calls in a reply.

        Args:
            text: The whole reply.
            start: The position from which to search.
            tools: The tools on offer.

        Returns:
            The first calls at or after `start`, or None if there are none. A broken call is
            returned too, with its `error`.
        """

    def write(self, call: ToolCall) -> str:
        """Write a call as text that `find` reads back, for worked examples and demonstrations."""

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        """Prompt text that lists the tools and says how to call them."""


def name_pattern(usual: str, names: Iterable[str]) -> str:
    """A regular expression for the names that the pattern `usual` matches, and for `names` too.

    A schema may name a tool or a parameter anything, so no one pattern fits them all.
    """
    unusual = [name for name in names if name != name.strip() or not re.fullmatch(usual, name)]
    longest_first = sorted(unusual, key=len, reverse=True)
    return "|".join([*map(re.escape, longest_first), usual])


@runtime_checkable
class _WritesBlocks(Protocol):
    """A syntax in which several calls share one pair of outer tags."""

    def write_all(self, calls: Sequence[ToolCall]) -> str: ...


def parse_reply(
    text: str,
    syntax: CallSyntax | None,
    tools: Sequence[ToolSchema],
    *,
    thinking: bool = False,
    layout: Layout = THINK_TAGS,
) -> Message:
    """Read a reply. `thinking` says that the prompt had already opened its reasoning.

    One pass from the left, so a call inside reasoning or an answer is not run, and a tag inside a
    call's argument stays part of the argument.
    """
    text = layout.tidied(layout.opening + text if thinking else text)
    reasoning: list[str] = []
    content: list[str] = []
    written: list[str] = []
    calls: list[ToolCall] = []
    position = 0
    for number in itertools.count():
        if position >= len(text):
            break
        found = syntax.find(text, position, tools) if syntax and tools else None
        if number == MAX_PARTS or len(calls) >= MAX_PARTS:
            if found:
                problem = f"a reply may hold at most {MAX_PARTS} calls and tags"
                calls.append(ToolCall("", error=problem, text=text[position:]))
            content.append("" if found else text[position:])
            written.append(text[position:])
            break
        next_call = found.start if found else len(text)
        landmark = layout.landmarks.search(text, position, next_call)
        if landmark is None:
            kept, end = text[position:next_call], next_call
        elif (end_of_text := _end_as_text(text, landmark, layout)) is not None:
            kept, end = text[position:end_of_text], end_of_text
        else:
            kept, text = text[position : landmark.start()], text[landmark.end() :]
            if closing := layout.closings.get(landmark[0]):
                thought, _, text = text.partition(closing)
                reasoning.append(thought.strip())
            end = 0  # what is left is a text of its own, so that a call may begin its first line
        content.append(kept)
        written.append(kept)
        if found and not landmark:
            calls += found.calls
            written.append(text[found.start : found.end])
            end = found.end
        position = end
    prose = "".join(content)
    with_calls = "".join(written) if calls else ""
    if reasoning:
        prose = prose.lstrip("\n")
        with_calls = with_calls.lstrip("\n")
    return Message(
        "assistant",
        prose.strip() if calls else prose,
        tool_calls=tuple(calls),
        reasoning="\n".join(reasoning),
        text=with_calls,
    )


def _end_as_text(text: str, landmark: re.Match[str], layout: Layout) -> int | None:
    """Where the plain text ends that a landmark is part of, or None if it is no part of the text.

    An answer's tags are text. So is a marker that is only mentioned: mid-line, and never closed.
    """
    if landmark[0] == "<answer>":
        close = text.find("</answer>", landmark.start())
        return landmark.end() if close < 0 else close
    if closing := layout.closings.get(landmark[0]):
        line = text[text.rfind("\n", 0, landmark.start()) + 1 : landmark.start()]
        if line.strip() and text.find(closing, landmark.end()) < 0:
            return landmark.end()
    return None


def write_calls(calls: Sequence[ToolCall], syntax: CallSyntax) -> str:
    """Write a reply's calls as text. A broken call stays as it was written."""
    if calls and isinstance(syntax, _WritesBlocks) and not any(call.error for call in calls):
        return syntax.write_all(calls)
    return "\n".join(filter(None, (c.text if c.error else syntax.write(c) for c in calls)))


def write_reply(message: Message, syntax: CallSyntax) -> str:
    """Write a reply as text: its content, and then its calls."""
    return "\n".join(filter(None, [message.content, write_calls(message.tool_calls, syntax)]))


def final_answer(message: Message) -> str:
    """The text inside the last `<answer>` tags, else the reply without its reasoning."""
    before, closed, _ = message.content.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return (answer if opened and closed else message.content).strip()
