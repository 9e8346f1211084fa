"""Record one episode's model calls as turns, in the order of their arrival (arXiv 2608.29641).

That order says only when a call came. A call's tokens extend those of the earlier call whose
messages and reply are a prefix of its own messages. So sub-agents and rewritten histories need no
special case.
"""

import asyncio
import contextlib
import itertools
import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence

from forkgym.core.concurrency import gather
from forkgym.core.errors import EnvError, PolicyError
from forkgym.core.messages import Message
from forkgym.core.sampling import Request
from forkgym.core.task import Task, derive_seed, digest
from forkgym.core.tree import UNFINISHED, Turn, offered
from forkgym.harness.config.schema import Budgets
from forkgym.harness.rollout.capture.model_call import BadRequest, ModelCall, Reply

log = logging.getLogger(__name__)

_SAMPLING = ("temperature", "top_p", "top_k", "presence_penalty", "frequency_penalty")
_TEMPLATE_FIELDS = ("chat_template_kwargs", "reasoning_effort", "reasoning", "thinking", "effort")


class BudgetSpent(Exception):
    """A call is refused because a budget is used up. The argument is the budget's name."""


class Recording:
    """Answers the model calls of one episode within its budgets, and keeps each call as a turn."""

    def __init__(
        self,
        sample: Callable[[Request], Awaitable[Turn]],
        task: Task,
        budgets: Budgets,
        seed: int,
        warned: set[str],
    ) -> None:
        self.refusal: str | None = None
        """The budget for which a call was refused. "context" is cleared if a later call fits."""
        self._sample, self._task, self._budgets, self._seed = sample, task, budgets, seed
        self._warned = warned
        self._turns: list[Turn | None] = []
        self._replies: dict[str, dict[str, Turn]] = {}
        self._abandoned = 0
        self._asked: Counter[str] = Counter()
        # Under a token budget, calls run one at a time: the tokens left for a call are known only
        # when the calls before it have ended.
        self._order = asyncio.Lock() if budgets.max_episode_tokens else contextlib.nullcontext()

    async def answer(self, ask: ModelCall) -> list[Reply]:
        """Sample the replies to one call."""
        messages = ask.conversation()
        self._warn(ask)
        marks = [*itertools.accumulate(messages, _marked, initial="")]
        end = next((n for n in reversed(range(len(marks))) if marks[n] in self._replies), 0)
        follows = None
        if end:  # equal replies may differ in their reasoning
            alike = self._replies[marks[end]]
            follows = alike.get(messages[end - 1].reasoning) or next(iter(alike.values()))
        if ask.is_prefilled:
            self._check_prefill(follows if end == len(messages) else None)
        calls = []
        for _ in range(ask.samples):
            # A call is seeded by its content, so the timing of concurrent calls changes no draw.
            key = digest(marks[-1], ask.offered())
            self._asked[key] += 1
            seed = derive_seed(self._seed, key, self._asked[key])
            calls.append(self._call(ask, messages[end:], follows, marks[-1], seed))
        return await gather(calls)

    def _check_prefill(self, prefilled: Turn | None) -> None:
        """Refuse to continue a reply. After one that the model finished, a new reply just follows.

        `prefilled` is the turn that sampled the reply, or None if the agent wrote the reply.
        """
        if prefilled is None:
            raise BadRequest("the last message is the assistant's, and a prefill is not supported")
        if UNFINISHED in prefilled.marks:  # the model ran on too long, so this must be scored
            raise self._refused("turn_tokens")

    async def _call(
        self, ask: ModelCall, new: Sequence[Message], follows: Turn | None, mark: str, seed: int
    ) -> Reply:
        budgets = self._budgets
        if self._abandoned > budgets.max_turns:
            raise EnvError("The agent keeps giving up on its calls. Raise its client's timeout.")
        place = len(self._turns)
        if place - self._abandoned >= budgets.max_turns:
            raise self._refused("max_turns")
        self._turns.append(None)
        async with self._order:
            most = room = budgets.sampling.max_tokens
            if budgets.max_episode_tokens:
                used = sum(turn.sampled_tokens for turn in self._turns if turn)
                room = min(most, budgets.max_episode_tokens - used)
                if room <= 0:
                    raise self._refused("episode_tokens")
            own = {
                "max_tokens": min(room, ask.max_tokens or room),
                "stop": tuple(dict.fromkeys(budgets.sampling.stop + ask.stop)),
            }
            request = Request(
                task=self._task,
                prompt=tuple(new),
                history=(),
                follows=follows,
                tools=ask.offered(),
                sampling=budgets.sampling.model_copy(update=own),
                seed=seed,
                max_context=budgets.max_context,
            )
            try:
                turn = await self._sample(request)
            except asyncio.CancelledError:
                self._abandoned += 1
                raise
            if turn.error is not None:
                raise PolicyError(turn.error)
            if turn.message is None:
                raise self._refused("context")
            self._turns[place] = turn
        reply = Reply.of(turn, ask, seed)
        turn.kind, turn.message = "captured", reply.message
        if turn.truncated:
            turn.truncated, turn.marks[UNFINISHED] = False, True
        if turn.reason == "turn_tokens" and own["max_tokens"] != most:
            # Reaching the limit that the agent itself set does not count as truncation.
            turn.reason = "episode_tokens" if own["max_tokens"] != ask.max_tokens else None
        if reply.is_verbatim:
            alike = self._replies.setdefault(_marked(mark, reply.message), {})
            alike.setdefault(reply.message.reasoning, turn)
        if self.refusal == "context":
            self.refusal = None
        return reply

    def turns(self) -> list[Turn]:
        """The recorded turns, linked into an episode. The caller marks how the last one ends."""
        turns = [turn for turn in self._turns if turn]
        tools, key = [offered(turn) for turn in turns], "start"
        for place, (parent, turn) in enumerate(itertools.pairwise([None, *turns])):
            assert turn is not None and turn.message is not None
            turn.parent = parent
            turn.tools = None if tools[place] == offered(parent) else tools[place]
            # The agent's state is hidden, so all of its calls so far stand for it. Episodes start
            # in one state whatever they ask first, so that they can be compared with each other.
            said = [_content(message) for message in turn.prompt]
            follows = turns.index(turn.follows) if turn.follows else None
            turn.state_key = digest(key, follows, said, turn.tools) if parent else key
            key = turn.next_state_key = digest(turn.state_key, said, _content(turn.message))
            if turn.follows is parent:
                turn.history = turn.follows = None
                if parent:
                    parent.observation, turn.prompt = turn.prompt, ()
        return turns

    def _refused(self, budget: str) -> BudgetSpent:
        if self.refusal in (None, "context"):
            self.refusal = budget
        return BudgetSpent(budget)

    def _warn(self, ask: ModelCall) -> None:
        sampling, notes = self._budgets.sampling, {}
        for name in _SAMPLING:
            own = getattr(sampling, name, 0)
            if ask.other_fields.get(name) not in (None, own):
                notes[name] = f"The agent's {name} is not used: the run samples with {own}."
        for name in filter(ask.other_fields.get, _TEMPLATE_FIELDS):
            notes[name] = f"The agent's {name} does not steer the model: set chat.template_args."
        if ask.other_fields.get("context_management") or (
            ask.other_fields.get("truncation") == "auto"
        ):
            notes["shortening"] = (
                "The agent's context_management or truncation is not used: the model is shown the "
                "whole conversation, and a call that does not fit is refused."
            )
        if any(ask.demands()):
            notes["demands"] = (
                "The agent's answer format or tool_choice is put into the prompt, and is not "
                "enforced. A reply that breaks it should get a low reward."
            )
        for name in notes.keys() - self._warned:
            self._warned.add(name)
            log.warning("Warning: %s", notes[name])


def _content(message: Message) -> object:
    calls = [(call.name, call.arguments, call.text) for call in message.tool_calls]
    return message.role, message.content, calls


def _marked(mark: str, message: Message) -> str:
    """Extend the hash `mark` of a conversation by one message.

    A reply's reasoning and outer whitespace are left out, since agents drop them.
    """
    text = message.content.strip() if message.role == "assistant" else message.content
    calls = [(call.id, call.name, call.arguments, call.text) for call in message.tool_calls]
    return digest(mark, message.role, text, calls, message.tool_call_id)
