"""Wrappers that change any text environment's limits, rewards or observations."""

import functools
import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, SupportsFloat

import gymnasium
from gymnasium.utils import RecordConstructorArgs
from pydantic import NonNegativeFloat, PositiveInt

from forkgym.core.errors import UsageError, suggest
from forkgym.core.messages import Message, ToolSchema, clipped, observation_text, parameters
from forkgym.core.settings import checked_options
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import parse_reply
from forkgym.core.task import digest
from forkgym.envs.spaces import Reply
from forkgym.envs.tool_env import ToolEnv

log = logging.getLogger(__name__)

Info = dict[str, Any]
Step = tuple[str, SupportsFloat, bool, bool, Info]


class TextWrapper(gymnasium.Wrapper[str, str, str, str], RecordConstructorArgs):
    """Knows the tools on offer, and so can read an action as a message."""

    tools: list[ToolSchema]
    needs_every_turn = False
    """Whether the wrapper must see every turn, and so cannot go inside a `SimulatedUser`."""

    def __init__(self, env: gymnasium.Env[str, str], **arguments: Any) -> None:
        """`arguments` are the subclass's own, from which `gymnasium.make(env.spec)` rebuilds it."""
        RecordConstructorArgs.__init__(self, _disable_deepcopy=True, **arguments)
        super().__init__(env)

    def reset(self, *, seed: int | None = None, options: Info | None = None) -> tuple[str, Info]:
        first, info = self.env.reset(seed=seed, options=options)
        self.tools = list(info.get("tools") or ())
        return self._started(first, dict(info))

    def step(self, action: Any) -> Step:
        message = self._read(action)
        seen, reward, terminated, truncated, info = self.env.step(action)
        step = self._stepped(message, (seen, reward, terminated, truncated, dict(info)))
        self.tools = list(info.get("tools", self.tools) or ())
        return step

    def _read(self, action: Any) -> Message:
        if isinstance(action, Reply):
            return action.message
        if isinstance(action, str):
            return parse_reply(action, PYTHON_CALLS, self.tools)
        return Message.from_dict(action)

    def _started(self, first: str, info: Info) -> tuple[str, Info]:
        return first, info

    def _stepped(self, message: Message, step: Step) -> Step:
        return step


def paid(step: Step, name: str, amount: float) -> Step:
    """A copy of a step with `amount` added to its reward, as the part `name`."""
    seen, reward, terminated, truncated, info = step
    parts = dict(info.get("rewards") or {})
    if not parts and reward:
        parts["reward"] = float(reward)
    parts[name] = parts.get(name, 0.0) + amount
    return seen, float(reward) + amount, terminated, truncated, info | {"rewards": parts}


def messages_of(seen: str, info: Info) -> list[Message]:
    """The messages in `info`, or else the observation `seen` as one user message."""
    return [*map(Message.from_dict, info.get("messages") or ())] or [Message("user", seen)]


class TurnLimit(TextWrapper):
    """Truncates an episode after so many turns."""

    needs_every_turn = True

    @checked_options
    def __init__(self, env: Any, *, turns: PositiveInt) -> None:
        """Wrap an environment, as in `TurnLimit(env, turns=10)`.

        Args:
            env: Any text environment.
            turns: The most turns that an episode may take.
        """
        super().__init__(env, turns=turns)
        self.turns = turns

    def _started(self, first: str, info: Info) -> tuple[str, Info]:
        self.taken = 0
        return first, info

    def _stepped(self, message: Message, step: Step) -> Step:
        seen, reward, terminated, truncated, info = step
        self.taken += 1
        if info.get("state_key"):  # the turns that are left are part of the state
            info["state_key"] = digest(info["state_key"], self.taken)
        if self.taken >= self.turns and not (terminated or truncated):
            return seen, reward, False, True, info | {"reason": "turn_limit"}
        return step


class CallCost(TextWrapper):
    """Charges for every tool call: one price, or a price for each tool's name."""

    @checked_options
    def __init__(
        self, env: Any, *, cost: NonNegativeFloat | Mapping[str, NonNegativeFloat]
    ) -> None:
        """Wrap an environment, as in `CallCost(env, cost={"search": 0.05})`.

        Args:
            env: Any text environment.
            cost: The reward taken off for each call, or such amounts by tool name. A tool that is
                not named is free.
        """
        super().__init__(env, cost=cost)
        self.cost = cost

    def _started(self, first: str, info: Info) -> tuple[str, Info]:
        known = parameters(self.tools)
        if not isinstance(self.cost, Mapping):
            return first, info
        for name in sorted(self.cost.keys() - known):
            kind = type(self.unwrapped)
            problem = f"{kind.__name__} has no tool {name!r} to charge for."
            if getattr(kind, "_tool_schemas", None) is ToolEnv._tool_schemas:
                raise UsageError(f"{problem} {suggest(name, known)}")
            _warn_once(f"{problem} That holds for at least one task: is it spelt right?")
        return first, info

    def _stepped(self, message: Message, step: Step) -> Step:
        prices = (
            self.cost.get(call.name, 0.0) if isinstance(self.cost, Mapping) else self.cost
            for call in message.tool_calls
        )
        total = sum(prices)
        return paid(step, "call_cost", -total) if total else step


@functools.cache
def _warn_once(text: str) -> None:
    log.warning("%s", text)


class FormatPenalty(TextWrapper):
    """Charges for each call that cannot be read, names no tool, or does not fit its schema."""

    @checked_options
    def __init__(self, env: Any, *, penalty: NonNegativeFloat = 0.1) -> None:
        """Wrap an environment, as in `FormatPenalty(env, penalty=0.2)`.

        Args:
            env: Any text environment.
            penalty: The reward taken off for each malformed call.
        """
        super().__init__(env, penalty=penalty)
        self.penalty = penalty

    def _stepped(self, message: Message, step: Step) -> Step:
        import jsonschema

        known, count = parameters(self.tools), 0
        for call in message.tool_calls:
            if call.error or call.name not in known:
                count += 1
                continue
            schema = known[call.name]
            schema = {"additionalProperties": "properties" not in schema} | schema
            validator = jsonschema.Draft202012Validator(schema, registry=_nowhere())
            if not validator.is_valid(call.arguments):
                count += 1
        return paid(step, "format", -self.penalty * count) if count else step


def _nowhere() -> Any:
    """An empty schema registry, which keeps `jsonschema` from fetching a `$ref` to a URL."""
    import referencing

    return referencing.Registry()


class ClipObservations(TextWrapper):
    """Cuts the middle out of each result or reply that is too long. The task stays whole."""

    @checked_options
    def __init__(self, env: Any, *, max_chars: PositiveInt) -> None:
        """Wrap an environment, as in `ClipObservations(env, max_chars=2000)`.

        Args:
            env: Any text environment.
            max_chars: The most characters kept of each message. A note of the cut comes on top.
        """
        super().__init__(env, max_chars=max_chars)
        self.max_chars = max_chars

    def _stepped(self, message: Message, step: Step) -> Step:
        seen, reward, terminated, truncated, info = step
        said = [*map(Message.from_dict, info.get("messages") or ())]
        short = [replace(m, content=clipped(m.content, self.max_chars)) for m in said]
        if said:
            info["messages"] = [each.to_dict() for each in short]
        if said and observation_text(said) == seen:
            seen = observation_text(short)
        else:
            seen = clipped(seen, self.max_chars)
        return seen, reward, terminated, truncated, info
