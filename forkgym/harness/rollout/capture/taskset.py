"""A run's tasks, with an agent in the place of an environment."""

import inspect
import os
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.loading import load_object
from forkgym.core.task import Task
from forkgym.envs.env import Env
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.rollout.capture.agent_runners import Command, Function
from forkgym.harness.rollout.capture.branch import Agent
from forkgym.harness.tasksets.taskset import TaskSet, file_of


class AgentTaskSet(TaskSet):
    """The tasks of `data`, played by the user's own `agent` and not in an environment."""

    def __init__(self, config: RunConfig, agent: Any, data: Any) -> None:
        if data is None:
            raise UsageError("An agent has no tasks of its own. Give --data.")
        super().__init__(Env, {}, data, config.columns, encoding=config.encoding)
        self._named = agent
        self._function = load_object(agent) if isinstance(agent, str) else agent
        play: Callable[[Task, str], Awaitable[Any]]
        if isinstance(agent, tuple):
            play = Command(agent)
            self._files = [Path(word) for word in agent[1:] or agent if os.path.isfile(word)]
        else:
            play = Function(self._function)
            self._files = [*filter(None, [file_of(self._function)])]
        self.agent = Agent(play, config.agent_timeout, config.model)

    async def load(self, eval_data: Any = None) -> None:
        await super().load(eval_data)
        self.kind, self.fork_mode = type("The agent", (), {"__module__": __name__}), "none"

    @property
    def makers(self) -> list[Any]:
        return [] if isinstance(self._named, tuple) else [self._named, self._function]

    @property
    def files(self) -> list[Path]:
        return self._files

    @property
    def source(self) -> str | None:
        if isinstance(self._named, str):
            return self._named
        function = self._function
        is_findable = inspect.isfunction(function) and function.__qualname__.isidentifier()
        return f"{self._files[0]}:{function.__name__}" if is_findable and self._files else None
