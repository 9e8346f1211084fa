"""A policy written in Python: for oracles, baselines and tests."""

import inspect
from collections.abc import Awaitable, Callable

from forkgym.core.errors import ForkgymError, PolicyError, UsageError
from forkgym.core.loading import located
from forkgym.core.messages import Message
from forkgym.core.sampling import Request
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import parse_reply
from forkgym.core.task import Task
from forkgym.core.tree import Turn

Reply = str | Message
Script = Callable[[Task, list[Message]], Reply | Awaitable[Reply]]


class ScriptedPolicy:
    """A policy whose replies come from a Python function.

    Args:
        script: A blocking or async function of the task and the messages so far. It returns a
            `Message`, or text in which tool calls are written as in Python.

    Example:
        oracle = ScriptedPolicy(lambda task, messages: task["answer"])
    """

    def __init__(self, script: Script) -> None:
        self.script = script

    async def act(self, request: Request) -> Turn:
        """Call the script, and return its reply as a turn without tokens.

        Raises:
            PolicyError: If the script raises an exception that is not one of forkgym's.
            UsageError: If it returns neither text nor a `Message`.
        """
        try:
            made = self.script(request.task, request.messages())
            reply = await made if inspect.isawaitable(made) else made
        except ForkgymError:
            raise
        except Exception as error:
            raise PolicyError(f"The script failed: {located(error)}") from error
        if isinstance(reply, str):
            reply = parse_reply(reply, PYTHON_CALLS, request.tools)
        if not isinstance(reply, Message):
            raise UsageError(f"A script must return text or a Message, not {reply!r:.80}.")
        return Turn(message=reply)
