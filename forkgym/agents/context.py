"""Context strategies: what a model is shown of a long episode."""

import bisect
import dataclasses
import itertools
import json
from collections.abc import Callable, Sequence
from typing import Literal, Self

from pydantic import Field, model_validator

from forkgym.core.messages import Message, ToolSchema, clipped, joined
from forkgym.core.sampling import DEFAULT_MAX_TOKENS
from forkgym.core.settings import Settings
from forkgym.core.tree import Turn

History = tuple[Message, ...]
Fits = Callable[[History | None], bool]
"""A test of whether the next prompt is short enough with a history. None means no rewriting."""

ELIDED = "[left out]"
_SUMMARISE = (
    "Stop here, and write a short summary of what you have done and found so far. You will go on "
    "from the task and your summary alone. Call no tool."
)
SHORT_REPLY = 256
"""The tokens of a reply without reasoning, which a context must have room for at the least."""
_SHORTEST_SUMMARY_CHARS = 500
_USED_BY = {
    "turns": ("window", "elide"),
    "every": ("window", "elide", "summary"),
    "tokens": ("window", "elide", "summary"),
    "summary_tokens": ("summary",),
    "summary_prompt": ("summary",),
}


class Context(Settings):
    """The settings that decide what a model is shown of a long episode.

    The system prompt and the task always stay. A rewritten history starts a new token sequence.
    """

    strategy: Literal["full", "window", "elide", "summary"] = "full"
    """How the history is shortened.

    `full` keeps everything, `window` drops old turns, `elide` leaves out their observations, and
    `summary` replaces the history by the model's own summary.
    """
    turns: int = Field(4, ge=1)
    """How many of the latest turns stay whole."""
    every: int | None = Field(None, ge=1)
    """The number of turns between rewrites of the history, during which tokens are only appended.

    By default it is 1, and summaries are written only as often as `tokens` demands.
    """
    tokens: int | None = Field(None, ge=1)
    """The prompt's token budget, beyond which it is summarised or loses its oldest turns.

    By default it is derived from the limit on the context.
    """
    summary_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)
    """The budget of a summary, with the reasoning before it."""
    summary_prompt: str = Field(_SUMMARISE, min_length=1)

    @model_validator(mode="after")
    def _all_have_a_use(self) -> Self:
        for name, users in _USED_BY.items():
            is_set = getattr(self, name) != type(self).model_fields[name].default
            if name == "summary_tokens" and self.summary_tokens == SHORT_REPLY:
                continue  # stored runs hold this former default, whatever their strategy
            if is_set and self.strategy not in users:
                raise ValueError(f"{name} is for the strategy {' or '.join(map(repr, users))}")
        return self

    @property
    def summarises(self) -> bool:
        return self.strategy == "summary"

    def longest(self, limit: int | None, reply: int) -> int | None:
        """The prompt's token budget, given the context's `limit` and the budget of a `reply`."""
        if self.tokens or not limit:
            return self.tokens
        if not self.summarises:
            return limit - _kept_free(reply, limit // 2)
        replies = _kept_free(reply, limit // 4) + _kept_free(self.summary_tokens, limit // 4)
        # A prompt that passes gets a reply and an observation, and must then be summarised.
        return (limit - replies) * 2 // 3

    def least_room(self, limit: int, reply: int) -> int:
        """The fewest of a context's `limit` tokens that a prompt must leave for a turn."""
        short = min(SHORT_REPLY, limit // 4)
        room = _kept_free(reply, short)
        if self.summarises:
            room += _kept_free(self.summary_tokens, short)
        return room

    def is_summary_due(self, parent: Turn | None, fits: Fits) -> bool:
        """Whether the turn after `parent` must be a summary."""
        if not self.summarises or parent is None or parent.kind == "summary":
            return False
        if self.every is not None and _age(parent) >= self.every:
            return True
        return not fits(None)

    def history(self, parent: Turn | None, fits: Fits, *, anew: bool = False) -> History | None:
        """The rewritten history for the turn after `parent`, or None if no rewriting is needed.

        With `anew`, a window or an elided history is rebuilt even if that is not yet due.
        """
        if parent is None or self.strategy == "full":
            return None
        turns = parent.lineage()
        if self.summarises:
            if parent.kind != "summary" or parent.message is None:
                return None
            return self._summarised(turns[0].prompt, parent.message.content, fits)
        every = self.every or 1
        is_due = len(turns) >= self.turns + every and _age(parent) >= every
        if not (anew or is_due) and fits(None):
            return None
        first = max(0, len(turns) - self.turns) if self.strategy == "window" else 0
        starts = range(first, len(turns))
        start = starts[0]
        if not fits(self._from(turns, start)):
            # Find the earliest start that fits. If none does, only the last turn stays.
            place = bisect.bisect_left(starts, True, key=lambda at: fits(self._from(turns, at)))
            start = starts[min(place, len(starts) - 1)]
        history = self._from(turns, start)
        return None if list(history) == Turn(parent=parent).seen() else history

    def _summarised(self, opening: History, summary: str, fits: Fits) -> History:
        """The opening and the summary. The default budget allows one too long to keep whole."""
        length = len(summary)
        while True:
            note = Message("user", f"Your summary of the work so far:\n{clipped(summary, length)}")
            history = joined(opening, [note])
            length //= 2
            may_cut = self.summary_tokens == DEFAULT_MAX_TOKENS
            if not may_cut or length < _SHORTEST_SUMMARY_CHARS or fits(history):
                return history

    def _from(self, turns: Sequence[Turn], start: int) -> History:
        """The opening and the turns from `start` on, with the observations of old turns elided."""
        messages = list(turns[0].prompt)
        for place, turn in itertools.islice(enumerate(turns), start, None):
            assert turn.message is not None
            is_old = place < len(turns) - self.turns
            if place > 0:  # the first turn's prompt is the opening
                messages += turn.prompt
            messages.append(turn.message)
            messages += map(_elided, turn.observation) if is_old else turn.observation
        return tuple(messages)


def estimated_tokens(messages: Sequence[Message], tools: Sequence[ToolSchema]) -> int:
    """Estimate a prompt's tokens, for a policy without a tokenizer. It errs high for prose."""
    said = [(m.text or m.content, [(c.name, c.arguments) for c in m.tool_calls]) for m in messages]
    sent_back = [m.reasoning for m in messages if m.provider_data]
    return (
        len(json.dumps([said, tools, *sent_back], ensure_ascii=False).encode("utf-8", "replace"))
        // 3
    )


def _kept_free(budget: int, share: int) -> int:
    """The tokens of context that are kept free for a reply with this budget.

    A budget that the user chose is kept free in full. The default may be larger than the whole
    context, so it gets at most `share`.
    """
    return min(budget, share) if budget == DEFAULT_MAX_TOKENS else budget


def _age(turn: Turn) -> int:
    """How many turns, up to this one, have been taken since the history was last rewritten."""
    age = 1
    while turn.history is None and turn.parent is not None:
        age, turn = age + 1, turn.parent
    return age


def _elided(message: Message) -> Message:
    is_short = len(message.content) <= len(ELIDED)
    return message if is_short else dataclasses.replace(message, content=ELIDED)
