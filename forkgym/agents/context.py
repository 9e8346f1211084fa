"""Context strategies: what a model is shown of a long episode."""

import bisect
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from forkgym.core.messages import Message, ToolSchema, joined
from forkgym.core.settings import Settings
from forkgym.core.tree import Turn

History = tuple[Message, ...]
Fits = Callable[[History | None], bool]
"""Whether the next prompt is short enough with this history; None is the history as it stands."""

ELIDED = "[left out]"
_SUMMARISE = (
    "Stop here, and write a short summary of what you have done and found so far. You will go on "
    "from the task and your summary alone. Call no tool."
)
_USED_BY = {
    "turns": ("window", "elide"),
    "every": ("window", "elide", "summary"),
    "tokens": ("window", "elide", "summary"),
    "summary_tokens": ("summary",),
    "summary_prompt": ("summary",),
}


class Context(Settings):
    """The system prompt and the task always stay. A rewritten history starts a new token list."""

    strategy: Literal["full", "window", "elide", "summary"] = "full"
    turns: int = Field(4, ge=1)
    """How many of the latest turns stay whole."""
    every: int | None = Field(None, ge=1)
    """Turns from one rewriting to the next, between which tokens are only appended. By default 1,
    and for summaries only as often as `tokens` demands."""
    tokens: int | None = Field(None, ge=1)
    """A longer prompt is summarised, or loses its oldest turns. By default it follows the limit."""
    summary_tokens: int = Field(256, ge=1)
    summary_prompt: str = Field(_SUMMARISE, min_length=1)

    @model_validator(mode="after")
    def _all_have_a_use(self) -> Self:
        for name, users in _USED_BY.items():
            is_set = getattr(self, name) != type(self).model_fields[name].default
            if is_set and self.strategy not in users:
                raise ValueError(f"{name} is for the strategy {' or '.join(map(repr, users))}")
        return self

    @property
    def summarises(self) -> bool:
        return self.strategy == "summary"

    def longest(self, limit: int | None, reply: int) -> int | None:
        """The prompt's budget, in a context of `limit` tokens."""
        if self.tokens or not limit:
            return self.tokens
        if self.summarises:
            # A prompt that passes gets a reply and an observation, and must then be summarised.
            return (limit - reply - self.summary_tokens) * 2 // 3
        return limit - reply

    def is_summary_due(self, parent: Turn | None, fits: Fits) -> bool:
        if not self.summarises or parent is None or parent.kind == "summary":
            return False
        return (self.every is not None and _age(parent) >= self.every) or not fits(None)

    def history(self, parent: Turn | None, fits: Fits, *, anew: bool = False) -> History | None:
        """For the turn after `parent`; None where it can go on from that one's."""
        if parent is None or self.strategy == "full":
            return None
        turns = parent.lineage()
        if self.summarises:
            if parent.kind != "summary" or parent.message is None:
                return None
            note = Message("user", f"Your summary of the work so far:\n{parent.message.content}")
            return joined(turns[0].prompt, [note])
        every = self.every or 1
        is_due = len(turns) >= self.turns + every and _age(parent) >= every
        if not (anew or is_due) and fits(None):
            return None
        starts = range(max(0, len(turns) - self.turns) * (self.strategy == "window"), len(turns))
        start = starts[0]
        if not fits(self._from(turns, start)):
            place = bisect.bisect_left(starts, True, key=lambda at: fits(self._from(turns, at)))
            start = starts[min(place, len(starts) - 1)]
        history = self._from(turns, start)
        return None if list(history) == Turn(parent=parent).seen() else history

    def _from(self, turns: Sequence[Turn], start: int) -> History:
        messages = list(turns[0].prompt)
        for place, turn in itertools.islice(enumerate(turns), start, None):
            assert turn.message is not None
            is_old = place < len(turns) - self.turns
            messages += [*(turn.prompt if place else ()), turn.message]
            messages += map(_elided, turn.observation) if is_old else turn.observation
        return tuple(messages)


def estimated_tokens(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> int:
    """For a policy without a tokenizer. It errs on the high side for prose."""
    said = [(m.text or m.content, [(c.name, c.arguments) for c in m.tool_calls]) for m in messages]
    return len(json.dumps([said, tools], ensure_ascii=False).encode("utf-8", "replace")) // 3


def _age(turn: Turn) -> int:
    """How many turns, up to this one, have been taken since the history was last rewritten."""
    age = 1
    while turn.history is None and turn.parent is not None:
        age, turn = age + 1, turn.parent
    return age


def _elided(message: Message) -> Message:
    is_short = len(message.content) <= len(ELIDED)
    return message if is_short else dataclasses.replace(message, content=ELIDED)
