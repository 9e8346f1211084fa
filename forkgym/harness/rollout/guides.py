"""A run's guide: a second policy, which shows the way where the model fails alone."""

from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import replace

from forkgym.agents.scripted import ScriptedPolicy
from forkgym.agents.settings import Chat
from forkgym.core.errors import ContextError, UsageError
from forkgym.core.messages import Message
from forkgym.core.protocols import Policy
from forkgym.core.sampling import Request, Sampling
from forkgym.core.task import ENV, Task
from forkgym.envs.chat_model import ChatModel
from forkgym.harness.config.schema import Guiding
from forkgym.harness.rollout.stored_guide import StoredGuide
from forkgym.harness.tasksets.taskset import TaskSet

Guide = Callable[[Request], Awaitable[Message | None]]
"""Gives the next reply of an episode, or None if it has none. It may raise `PolicyError`."""


def has_oracle(taskset: TaskSet, tasks: list[Task]) -> bool:
    """Whether the environment, or some member of a mix, has an oracle."""
    one_of_each = {task.get(ENV): task for task in tasks}.values()
    return any(_oracle_of(taskset, task) for task in one_of_each)


async def open_guide(settings: Guiding, taskset: TaskSet, stack: AsyncExitStack) -> Guide | None:
    """Make the guide that the settings name. `stack` closes an endpoint's client again."""
    if settings.endpoint:
        return await _endpoint(settings.endpoint, stack)
    if settings.source in ("none", "auto"):  # a run that has a use for `auto` has replaced it
        return None
    if settings.source != "oracle":
        return StoredGuide(settings.source)

    async def oracle(request: Request) -> Message | None:
        script = _oracle_of(taskset, request.task)
        return await _reply(ScriptedPolicy(script), request) if script else None

    return oracle


def _oracle_of(taskset: TaskSet, task: Task) -> Callable[..., str] | None:
    try:
        script: Callable[..., str] = taskset.script("oracle", task)
    except UsageError:
        return None
    return script


async def _endpoint(model: ChatModel, stack: AsyncExitStack) -> Guide:
    from forkgym.agents.chat_policy import ChatPolicy
    from forkgym.core.llm_client.client import Client

    client = Client(model.base_url, model, model.backend)
    stack.push_async_callback(client.close)
    policy = await ChatPolicy.connect(client, model.model, Chat())
    sampling = Sampling(temperature=model.temperature, max_tokens=model.max_tokens)
    return lambda request: _reply(policy, replace(request, sampling=sampling, max_context=None))


async def _reply(policy: Policy, request: Request) -> Message | None:
    try:
        turn = await policy.act(request)
    except ContextError:
        return None
    return None if turn.truncated else turn.message
