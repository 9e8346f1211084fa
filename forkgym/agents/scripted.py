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
    """Replies with `script(task, messages)`: a message, or text with calls written as in Python."""

    def __init__(self, script: Script) -> None:
        self.script = script

    async def act(self, request: Request) -> Turn:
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
