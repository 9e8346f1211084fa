"""Environments whose methods are the model's tools."""

import functools
from typing import Any, ClassVar

from forkgym.core.concurrency import DeadlineError
from forkgym.core.crashes import is_outage_in_tool
from forkgym.core.errors import EnvError, ForkgymError, UsageError, describe
from forkgym.core.loading import located
from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.envs.env import Env
from forkgym.envs.tool import Tool, result_text


class ToolEnv(Env):
    """An `Env` with `@tool` methods. A reply without a call is the final answer.

    A turn's calls run in order, and each gets a result. An unknown tool, wrong arguments or an
    exception come back as a result that the model can act on; an `EnvError` ends the episode
    unscored.
    """

    system_prompt = ""
    _tools: ClassVar[dict[str, Tool]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        # An override keeps being the tool that it overrides.
        names = {
            attribute: value._tool_name
            for base in reversed(cls.__mro__)
            for attribute, value in vars(base).items()
            if hasattr(value, "_tool_name")
        }
        cls._tools = {}
        for attribute, name in names.items():
            if hasattr(ToolEnv, attribute) or attribute == "task":
                raise UsageError(
                    f"The tool {cls.__name__}.{attribute} would hide Env.{attribute}. "
                    f'Call the method something else and write @tool(name="{attribute}").'
                )
            if name in cls._tools:
                raise UsageError(f"{cls.__name__} has two tools named {name!r}.")
            cls._tools[name] = Tool(name, getattr(cls, attribute))
        super().__init_subclass__(**kwargs)

    def _tool_schemas(self) -> list[ToolSchema]:
        return [tool.schema for tool in self._tools.values()]

    async def _respond(self, message: Message) -> list[Message]:
        if not message.tool_calls:
            return await super()._respond(message)
        results = []
        for call in message.tool_calls:
            text, failed = await self._run(call)
            text = f"Error: {text}" if failed else text
            results.append(
                Message("tool", text, name=call.name, tool_call_id=call.id, is_error=failed)
            )
        return results

    async def _run(self, call: ToolCall) -> tuple[str, bool]:
        progress = self._running()
        if progress.answer is not None or progress.cut:
            return "this call was not run, because the episode had ended.", True
        if call.error:
            return f"this call was not run, because {call.error}.", True
        return await self._invoke(call)

    async def _invoke(self, call: ToolCall) -> tuple[str, bool]:
        """Run one call, and return the result's text and whether it is an error."""
        if call.name not in self._tools:
            return f"there is no tool {call.name!r}. The tools are: {', '.join(self._tools)}.", True
        tool = self._tools[call.name]
        try:
            arguments = tool.check(call.arguments)
        except Exception as error:  # a user's validator may raise anything
            return f"wrong arguments for {call.name}. {error}", True
        try:
            method = functools.partial(tool.method, self, **arguments)
            return result_text(await self._worker.call(method, timeout=self.timeout)), False
        except DeadlineError as error:
            if self._worker.stuck:  # the call may still be changing the state
                self._running().cut = "timeout"
            return f"{call.name} was stopped: {error}.", True
        except ForkgymError:
            raise
        except Exception as error:
            if is_outage_in_tool(error, call.arguments):
                raise EnvError(f"The tool {call.name} failed: {located(error)}") from error
            return describe(error), True
