"""The prober that a credit rule or a shaper is given in one step."""

import itertools
from collections.abc import Sequence
from types import SimpleNamespace
from typing import cast

import torch

from forkgym.agents.memory import Memory
from forkgym.agents.rendering import encode_reply
from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.errors import UsageError
from forkgym.core.messages import Message
from forkgym.core.probes import Chances, Probe, SpareToken
from forkgym.core.protocols import Loss
from forkgym.core.task import Task
from forkgym.core.tree import Turn, stored
from forkgym.engine.learner import PackedLearner, Scored, entropy
from forkgym.harness.tasksets.reference import reference_answer
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.lengths import Lengths

_WITH_ENTROPY = cast(Loss, SimpleNamespace(old_reductions={"entropy": entropy}))
"""Of a loss, `Learner.score` reads only which reductions of the logits it wants."""


class ModelProber:
    """A `Prober` that writes each probe as a stand-in turn, and has the learner score those.

    A stand-in extends the episode's real turns, but is in no tree. Call this on the model's thread.
    """

    def __init__(
        self, learner: PackedLearner, renderer: Renderer, memory: Memory, taskset: TaskSet
    ) -> None:
        self._learner, self._renderer = learner, renderer
        self._memory, self._taskset = memory, taskset
        self._lengths = Lengths()
        self._metrics: dict[str, float] = {}

    def answer(self, task: Task, field: str | None = None) -> str:
        return reference_answer(self._taskset, task, field)

    def report(self, **metrics: float) -> None:
        self._metrics |= metrics

    def metrics(self) -> dict[str, float]:
        """The reported figures, with how many probes were scored and how many did not fit."""
        return self._metrics

    def chances(self, probes: Sequence[Probe]) -> dict[Probe, Chances]:
        stand_ins = {probe: self._stand_in(probe) for probe in dict.fromkeys(probes)}
        found = self._score([*stand_ins.values()])
        return {probe: found[turn] for probe, turn in stand_ins.items() if turn in found}

    def spare_tokens(
        self, turns: Sequence[Turn], token: str | None = None
    ) -> dict[Turn, SpareToken]:
        id = _spare_id(self._renderer, token)
        stand_ins = {turn: Turn(parent=turn, extends=turn, action_ids=[id]) for turn in turns}
        found = self._score([*stand_ins.values()])
        return {
            turn: SpareToken(stand_in, found[stand_in].logprobs[0])
            for turn, stand_in in stand_ins.items()
            if stand_in in found
        }

    def reply_logprobs(self, turns: Sequence[Turn]) -> dict[Turn, float]:
        if not turns:
            return {}
        scores = self._learner.score(turns)
        totals = torch.stack([scores[turn].sum() for turn in scores]).tolist()
        return dict(zip(scores, totals, strict=True))

    def _score(self, stand_ins: Sequence[Turn]) -> dict[Turn, Chances]:
        limit = self._learner.network.max_context
        turns = [turn for turn in stand_ins if not limit or self._lengths.of(turn) <= limit]
        # Counted only here, since a part that scores replies alone is not short of probes.
        for name, count in (("probes", len(turns)), ("unfit_probes", len(stand_ins) - len(turns))):
            self._metrics[name] = self._metrics.get(name, 0) + count
        if not turns:
            return {}
        scores = self._learner.score(turns, _WITH_ENTROPY)
        assert isinstance(scores, Scored)
        # Read from the device once for the batch, and not once for each probe.
        logprobs = torch.cat([scores[turn] for turn in turns]).tolist()
        entropies = torch.cat([scores.reduced["entropy"][turn] for turn in turns]).tolist()
        ends = itertools.accumulate((turn.action_length for turn in turns), initial=0)
        return {
            turn: Chances(logprobs[start:end], entropies[start:end])
            for turn, (start, end) in zip(turns, itertools.pairwise(ends), strict=True)
        }

    def _stand_in(self, probe: Probe) -> Turn:
        """A turn whose context ends with the probe's lead, and whose action is the probe's text."""
        place = self._next_turn(probe.turn) if probe.where == "after" else probe.turn
        context = list(stored(place, "context_ids"))
        reasoning, lead = "", probe.lead
        if probe.where == "answer" and (reply := probe.turn.message):
            earlier_lines, line_break, _ = reply.content.rstrip().rpartition("\n")
            reasoning, lead = reply.reasoning, earlier_lines + line_break + lead

        def encoded(text: str) -> list[int]:
            message = Message("assistant", text, reasoning=reasoning)
            return encode_reply.written(self._renderer, context, message)

        # The text is encoded together with its lead, since a token may span the two.
        whole = encoded(lead + probe.text)
        start, end = _added_range(encoded(lead), whole)
        return Turn(
            extends=place.extends, context_ids=context + whole[:start], action_ids=whole[start:end]
        )

    def _next_turn(self, turn: Turn) -> Turn:
        """A turn whose context is what the model sees after this turn's observation."""
        for child in turn.children:
            is_plain = child.kind == "action" and not child.prompt
            if is_plain and child.action_length:
                return child
        following = Turn(parent=turn)
        self._memory.recall(following)
        return self._renderer.rendered(following)


def _spare_id(renderer: Renderer, token: str | None) -> int:
    """The id of `token`, or of the last special token for which a conversation has no use."""
    tokenizer = renderer.tokenizer
    if token is not None:
        ids: list[int] = tokenizer.encode(token, add_special_tokens=False)
        if len(ids) != 1:
            raise UsageError(f"The spare token {token!r} is {len(ids)} tokens to this model.")
        return ids[0]
    template = str(tokenizer.chat_template)
    unused: list[int] = [
        id
        for id, added in tokenizer.added_tokens_decoder.items()
        if added.special and added.content not in template and id not in renderer.stop_ids
    ]
    if not unused:
        raise UsageError("The model has no unused special token. Name a rare one in credit.token.")
    return max(unused)


def _added_range(without: list[int], whole: list[int]) -> tuple[int, int]:
    """The range of `whole` that lies between the start and the end that it shares with `without`.

    Both close with the end of a turn, and the range holds at least one token.
    """
    start = min(_shared(without[:-1], whole), len(whole) - 2)
    closing = _shared(without[start:][::-1], whole[start + 1 :][::-1])
    return start, len(whole) - closing


def _shared(first: list[int], second: list[int]) -> int:
    """How many ids two lists share at their start."""
    pairs = zip(first, second, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
