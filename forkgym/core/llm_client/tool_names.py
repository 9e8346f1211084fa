"""Aliases for the tools whose names hosted models refuse, such as MCP's `stock.count`."""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence

from forkgym.core.messages import Message, ToolSchema, parameters
from forkgym.core.task import digest

_LONGEST = 64
_REFUSED_CHARACTER = re.compile(r"[^a-zA-Z0-9_-]")


class ToolNames:
    """Renames tools on the way to a server and back. Environments and trees keep the real names.

    Example:
        names = ToolNames(tools)
        names.alias("stock.count")  # "stock_count"
    """

    def __init__(self, tools: Sequence[ToolSchema]) -> None:
        names = [*parameters(tools)]
        claims = Counter(map(_allowed, names))
        self._aliases = {}
        for name in names:
            alias = _allowed(name)
            if alias != name and claims[alias] > 1:
                suffix = f"_{digest(name)[:8]}"
                alias = alias[: _LONGEST - len(suffix)] + suffix
            self._aliases[name] = alias
        self._real = {alias: name for name, alias in self._aliases.items()}

    def alias(self, name: str) -> str:
        """The name that the server is sent, also for a tool that the model made up."""
        return self._aliases.get(name) or _allowed(name)

    def tool_for_server(self, tool: ToolSchema) -> ToolSchema:
        if "function" in tool:
            return tool | {"function": self.tool_for_server(tool["function"])}
        return tool | {"name": self.alias(tool["name"])}

    def message_for_server(self, message: Message) -> Message:
        calls = (dataclasses.replace(c, name=self.alias(c.name)) for c in message.tool_calls)
        return dataclasses.replace(message, tool_calls=tuple(calls), name=self.alias(message.name))

    def with_real_names(self, reply: Message) -> Message:
        """A reply whose calls name the tools as the environment does."""
        calls = (
            dataclasses.replace(call, name=self._real.get(call.name, call.name))
            for call in reply.tool_calls
        )
        return dataclasses.replace(reply, tool_calls=tuple(calls))


def _allowed(name: str) -> str:
    return _REFUSED_CHARACTER.sub("_", name)[:_LONGEST]
