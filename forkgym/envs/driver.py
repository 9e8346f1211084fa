"""One async interface over any Gymnasium text environment, wrapped or not."""

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import gymnasium

from forkgym.core.concurrency import DeadlineError, Worker
from forkgym.core.crashes import error_for
from forkgym.core.criteria import UNMET_CRITERIA, as_texts
from forkgym.core.episode_clock import doing
from forkgym.core.errors import CrashError, EnvError, ForkgymError, UsageError
from forkgym.core.loading import located
from forkgym.core.messages import Message, ToolSchema, observation_text
from forkgym.core.redaction import masked, masked_result
from forkgym.core.rewards import MAX_REWARD
from forkgym.core.task import Task, digest
from forkgym.envs.env import Env
from forkgym.envs.forking.copying import AnyEnv
from forkgym.envs.spaces import Reply

FOREIGN_TIMEOUT = 600.0
"""The deadline in seconds for a call of a plain Gymnasium environment, which sets none itself."""


@dataclass(frozen=True)
class StepResult:
    """The result of a `reset` or a `step`, with defaults for whatever `info` left out."""

    messages: tuple[Message, ...]
    tools: list[ToolSchema]
    state_key: str
    reward: float = 0.0
    rewards: dict[str, float] = field(default_factory=dict)
    terminated: bool = False
    truncated: bool = False
    reason: str | None = None
    success: bool | None = None
    details: dict[str, Any] = field(default_factory=dict)


class Driver:
    """Gives any Gymnasium text environment an async `reset`, `step` and `close`.

    A bare `forkgym.Env` is awaited directly. Wrapped and other environments run on a thread.
    """

    def __init__(self, env: AnyEnv, last: StepResult | None = None) -> None:
        self.env = env
        self.last = last
        kind = type(env)
        self._direct: Env | None = None
        """The environment, if its async methods can be awaited in place of `reset` and `step`."""
        if isinstance(env, Env) and kind.step is Env.step and kind.reset is Env.reset:
            self._direct = env
        self._worker = Worker()
        # A plain Gymnasium environment's observation may differ from its messages with no wrapper.
        self._is_text_binding = isinstance(env.unwrapped, Env) or _rewrites_observations(env)

    async def reset(self, seed: int, task: Task | None) -> StepResult:
        """Start an episode of `task`, or of the environment's own choice if that is None."""
        options = None if task is None else {"task": task}
        if self._direct:
            observation, info = await self._direct.areset(seed=seed, options=options)
        else:
            first = await self._call(lambda: self.env.reset(seed=seed, options=options))
            if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], Mapping)):
                raise UsageError("reset must return an observation and an info dict.")
            observation, info = first
        self.last = StepResult(
            messages=self._messages(observation, info, first=True),
            tools=list(info.get("tools") or []),
            state_key=str(info.get("state_key") or digest(observation)),
        )
        return self.last

    async def step(self, message: Message) -> StepResult:
        """Step the environment with a reply, and check what it returns.

        If the reply crashes or hangs the environment, the result ends the episode as a failure. An
        outage raises `EnvError`.
        """
        assert self.last is not None
        try:
            with doing("tools"):
                self.last = await self._step(message, self.last)
        except CrashError as error:
            self.last = StepResult(
                messages=(),
                tools=self.last.tools,
                state_key=digest(self.last.state_key, "crash"),
                terminated=True,
                reason="crash",
                success=False,
                details={"crash": str(error)},
            )
        return self.last

    async def _step(self, message: Message, last: StepResult) -> StepResult:
        text = message.text or message.content
        if self._direct:
            step = await self._direct.astep(message)
        else:
            step = await self._step_on_thread(message)
        try:
            observation, reward, terminated, truncated, info = step
            reward = float(reward)
            rewards = {str(k): float(v) for k, v in (info.get("rewards") or {}).items()}
        except (TypeError, ValueError, AttributeError, OverflowError) as error:
            raise EnvError(f"step did not return Gymnasium's five values: {error}") from error
        if not all(abs(each) <= MAX_REWARD for each in (reward, *rewards.values())):
            raise CrashError(
                f"step returned a reward that is not finite, or beyond {MAX_REWARD:g}: "
                f"{reward}, {rewards}."
            )
        success = info.get("success", info.get("is_success"))
        if success not in (None, True, False):
            raise EnvError(f"info['success'] must be true or false, not {success!r:.80}.")
        # A plain Gymnasium environment may mean anything by "details".
        details = info.get("details") if isinstance(self.env.unwrapped, Env) else None
        if UNMET_CRITERIA in info:  # from the wrapper `rubric`, which goes round any environment
            own = as_texts((details or {}).get(UNMET_CRITERIA))
            details = {**(details or {}), UNMET_CRITERIA: [*own, *as_texts(info[UNMET_CRITERIA])]}
        return StepResult(
            messages=tuple(map(masked_result, self._messages(observation, info, first=False))),
            tools=list(info.get("tools", last.tools) or []),
            state_key=str(info.get("state_key") or digest(last.state_key, text, observation)),
            reward=reward,
            rewards=rewards,
            terminated=bool(terminated),
            truncated=bool(truncated and not terminated),
            reason=str(info["reason"]) if info.get("reason") else None,
            success=None if success is None else bool(success),
            details=masked(dict(details or {})),
        )

    async def _step_on_thread(self, message: Message) -> Any:
        try:
            return await self._call(self.env.step, Reply.of(message))
        except DeadlineError as error:
            if not self._worker.stuck:  # the deadline was not the driver's own
                raise
            raise CrashError(f"{type(self.env.unwrapped).__name__}.step failed: {error}") from None

    async def close(self) -> None:
        """Close the environment and stop the driver's thread."""
        try:
            if self._direct:
                await self._direct.aclose()
            elif not self._worker.stuck:
                await self._call(self.env.close)
        finally:
            self._worker.stop()

    async def _call(self, method: Callable[..., Any], *args: Any) -> Any:
        timeout = None if isinstance(self.env.unwrapped, Env) else FOREIGN_TIMEOUT
        try:
            return await self._worker.call(method, *args, timeout=timeout)
        except ForkgymError:
            raise
        except Exception as error:
            name = type(self.env.unwrapped).__name__
            raise error_for(error, f"{name} failed: {located(error)}") from error

    def _messages(self, seen: object, info: Mapping[str, Any], first: bool) -> tuple[Message, ...]:
        if not isinstance(seen, str):
            raise UsageError(
                f"{type(self.env.unwrapped).__name__} is not a text environment: "
                f"its observation is a {type(seen).__name__}."
            )
        try:
            messages = [Message.from_dict(message) for message in info.get("messages") or ()]
        except (ValueError, TypeError, AttributeError) as error:
            raise EnvError(f"info['messages'] cannot be read: {error}") from error
        if not messages:
            return (Message("user", seen),) if seen or first else ()
        # After a reset, only the last message is the observation. The system prompt comes before.
        start = len(messages) - 1 if first else 0
        head, said = messages[:start], messages[start:]
        if self._is_text_binding and observation_text(said) != seen:
            # A wrapper rewrote the text, and the model must see what the wrapper meant it to.
            emptied = [dataclasses.replace(message, content="") for message in said[1:]]
            said = [dataclasses.replace(said[0], content=seen), *emptied]
        return (*head, *said)


def _rewrites_observations(env: AnyEnv) -> bool:
    while isinstance(env, gymnasium.Wrapper) and not isinstance(env, gymnasium.ObservationWrapper):
        env = env.env
    return isinstance(env, gymnasium.ObservationWrapper)
