"""Split a model's reply into reasoning, text and tool calls, whatever the call syntax."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol, runtime_checkable

from forkgym.core.messages import Message, ToolCall, ToolSchema

MAX_PARTS = 128
"""The most calls and tags that are read in one reply. Each may cost a pass over all later text."""
_REGION = re.compile(r"<think>|<answer>")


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


def parse_reply(
    text: str, syntax: CallSyntax | None, tools: Sequence[ToolSchema], *, thinking: bool = False
) -> Message:
    """Read a reply. `thinking` says that the prompt had already opened a think block.

    One pass from the left, so a call inside reasoning or an answer is not run, and a tag inside a
    call's argument stays part of the argument.
    """
    if thinking:
        text = "<think>" + text
    reasoning: list[str] = []
    content: list[str] = []
    written: list[str] = []
    calls: list[ToolCall] = []
    position = 0
    for number in itertools.count():
        if position >= len(text):
            break
        found = syntax.find(text, position, tools) if syntax and tools else None
        if number == MAX_PARTS:
            if found:
                problem = f"a reply may hold at most {MAX_PARTS} calls and tags"
                calls.append(ToolCall("", error=problem, text=text[position:]))
            content.append("" if found else text[position:])
            written.append(text[position:])
            break
        next_call = found.start if found else len(text)
        region = _REGION.search(text, position, next_call)
        start = region.start() if region else next_call
        end = start
        kept = text[position:start]
        if region and region[0] == "<think>" and _only_mentioned(text, region):
            end = region.end()
            kept = text[position:end]
        elif region and region[0] == "<think>":
            thought, closing, _ = text[region.end() :].partition("</think>")
            reasoning.append(thought.strip())
            end = region.end() + len(thought) + len(closing)
        elif region:
            close = text.find("</answer>", start)
            end = region.end() if close < 0 else close
            kept = text[position:end]
        content.append(kept)
        written.append(kept)
        if found and not region:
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


def _only_mentioned(text: str, tag: re.Match[str]) -> bool:
    """Whether a `<think>` tag is mid-line and never closed, and so opens no reasoning."""
    line = text[text.rfind("\n", 0, tag.start()) + 1 : tag.start()]
    return bool(line.strip()) and text.find("</think>", tag.end()) < 0


def write_reply(message: Message, syntax: CallSyntax) -> str:
    """Write a reply as text: its content, then a line for each call. A broken call stays as is."""
    calls = [call.text if call.error else syntax.write(call) for call in message.tool_calls]
    return "\n".join(filter(None, [message.content, *calls]))


def final_answer(message: Message) -> str:
    """The text inside the last `<answer>` tags, else the reply without its reasoning."""
    before, closed, _ = message.content.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return (answer if opened and closed else message.content).strip()
