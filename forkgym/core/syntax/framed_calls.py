"""A call syntax that is only data: fixed text round each call's name and arguments."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from forkgym.core.messages import ToolCall, ToolSchema, parameters
from forkgym.core.syntax.call_arguments import ArgumentSyntax
from forkgym.core.syntax.fixed_text import ID_SLOT, NAME_SLOT, USUAL_NAME, after_spaces, loosely
from forkgym.core.syntax.json_calls import EXAMPLE, describe_schemas
from forkgym.core.syntax.replies import MAX_PARTS, Found, name_pattern

NAMING_ID = re.compile(r"functions\.[\w.-]+:\d+")
"""The form of an id that also holds the tool's name, which Kimi writes nowhere else."""


@dataclass(frozen=True)
class FramedCalls:
    """Calls written as `first NAME after_name ARGUMENTS between NAME ... ARGUMENTS last`.

    Example:
        mistral = FramedCalls("[TOOL_CALLS]", "[ARGS]", JsonArguments(), "[TOOL_CALLS]", "")
    """

    first: str
    after_name: str
    arguments: ArgumentSyntax
    between: str | None
    """What joins two calls, or None if the template never shows two."""
    last: str
    marks: tuple[str, ...] = ()
    """Tags that occur only in calls. One that stands in no whole call is part of a broken call."""
    name = "template"

    def find(self, text: str, start: int, tools: Sequence[ToolSchema]) -> Found | None:
        return _Reader(self, text, tools).find(start)

    def write(self, call: ToolCall) -> str:
        return self.write_all([call])

    def write_all(self, calls: Sequence[ToolCall]) -> str:
        """Write calls as the one block that the template would make of them."""
        if self.between is None and len(calls) > 1:
            return "\n".join(map(self.write, calls))
        written = [self.first.replace(ID_SLOT, _id(0))]
        for number, call in enumerate(calls):
            is_last = number == len(calls) - 1
            closing = self.last if is_last else self.between or ""
            after_name, closing = (
                fixed.replace(NAME_SLOT, call.name).replace(ID_SLOT, _id(number))
                for fixed in (self.after_name, closing)
            )
            written += [call.name, after_name, self.arguments.write(call.arguments), closing]
        return "".join(written)

    def describe(self, tools: Sequence[ToolSchema]) -> str:
        return describe_schemas(tools, self.write(EXAMPLE))


class _Reader:
    """Reads one reply's blocks of calls. A broken call costs none of the calls beside it."""

    def __init__(self, syntax: FramedCalls, text: str, tools: Sequence[ToolSchema]) -> None:
        self._syntax, self._text = syntax, text
        self._schemas = parameters(tools)
        names = name_pattern(USUAL_NAME, self._schemas)
        after_name = loosely(syntax.after_name, name="(?P=name)")
        head = rf"(?P<name>(?>{names})){after_name}"
        # Where a call begins with its name, the search must not start anew inside each word.
        first = loosely(syntax.first.strip()) + r"\s*+" if syntax.first.strip() else r"(?<![\w.-])"
        between = "(?!)" if syntax.between is None else loosely(syntax.between.strip(), name=names)
        last = loosely(syntax.last.strip(), name=names)
        self._first = re.compile(first + head)
        self._next = re.compile(rf"{between}\s*+{head}")
        self._last = re.compile(last)
        self._follows = f"{between}|{last}"
        self._mark = re.compile("|".join(map(re.escape, syntax.marks)) or "(?!)")

    def find(self, start: int) -> Found | None:
        text = self._text
        head = self._first.search(text, start)
        stray = self._mark.search(text, start, head.start() if head else len(text))
        if stray:
            end, head = self._after_broken(stray.end())
            error = "it does not begin as a call must"
            calls = [ToolCall("", error=error, text=text[stray.start() : end])]
            start = stray.start()
        elif head:
            calls, start, end = [], head.start(), head.end()
        else:
            return None
        while head and len(calls) < MAX_PARTS:
            call, end, head = self._read_call(head)
            calls.append(call)
        return Found(start, end, calls)

    def _read_call(self, head: re.Match[str]) -> tuple[ToolCall, int, re.Match[str] | None]:
        """Return the call that begins with `head`, its end, and the head of the block's next."""
        text, name = self._text, head["name"]
        schema = self._schemas.get(name, {})
        naming_id = NAMING_ID.search(head[0])
        id = naming_id[0] if naming_id else self._id_in(self._syntax.after_name, head.end("name"))
        try:
            arguments, end = self._syntax.arguments.read(text, head.end(), schema, self._follows)
            id = id or self._id_in(self._syntax.last, end)
            end, following = self._after_whole(end)
        except (ValueError, RecursionError) as error:
            end, following = self._after_broken(head.end())
            call = ToolCall(name, id=id, error=str(error), text=text[head.start() : end])
            return call, end, following
        return ToolCall.read(name, arguments, id=id, text=text[head.start() : end]), end, following

    def _id_in(self, fixed: str, start: int) -> str:
        """The id in the fixed text that the reply has at `start`, or "" if that has none."""
        before_id, slot, _ = fixed.partition(ID_SLOT)
        found = re.compile(rf"\s*+{loosely(before_id)}([\w-]+)").match(self._text, start)
        return found[1] if slot and found else ""

    def _after_whole(self, position: int) -> tuple[int, re.Match[str] | None]:
        """Go on from the end of a call's arguments to the next call, or the end of the block."""
        text = self._text
        position = after_spaces(text, position)
        if following := self._next.match(text, position):
            return position, following
        if closing := self._last.match(text, position):
            return closing.end(), None
        # The next call's name is broken, which the marks in front of it will show.
        if self._syntax.between and (joint := re.compile(self._follows).match(text, position)):
            mark = self._mark.search(text, position, joint.end())
            if mark:
                return mark.start(), None
        missing = self._syntax.last.replace(ID_SLOT, "ID").replace(NAME_SLOT, "NAME")
        raise ValueError(f"its arguments must be followed by {missing.strip()}")

    def _after_broken(self, position: int) -> tuple[int, re.Match[str] | None]:
        """Skip a broken call, up to the next call or the end of the block."""
        text = self._text
        following = self._next.search(text, position)
        limit = following.start() if following else len(text)
        if another_block := self._first.search(text, position, limit):
            following, limit = None, another_block.start()
        if self._last.pattern and (closing := self._last.search(text, position, limit)):
            return closing.end(), None
        return limit, following


def _id(number: int) -> str:
    return f"call{number:05}"  # some templates insist on nine letters or digits
