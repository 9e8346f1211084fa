"""Copies of turns whose context has a note after the task, for a teacher or a judge."""

import copy

from forkgym.agents.rendering.renderer import Renderer
from forkgym.core.tree import Turn, compact
from forkgym.harness.rollout.branch import cued
from forkgym.harness.training.lengths import Lengths


class Informer:
    """Makes each turn's copy once for each note, so that the copies share their prefixes too."""

    def __init__(self, renderer: Renderer, max_context: int | None) -> None:
        self._renderer, self._max_context = renderer, max_context
        self._copies: dict[tuple[Turn, str], Turn] = {}
        self._lengths = Lengths()

    def informed(self, turn: Turn, note: str) -> Turn | None:
        """A copy of a turn whose context has `note` after the task, or None if it is too long."""
        missing = []
        earlier: Turn | None = turn
        while earlier is not None and (earlier, note) not in self._copies:
            missing.append(earlier)
            earlier = earlier.parent
        for each in reversed(missing):
            self._copies[each, note] = self._copy(each, note)
        informed = self._copies[turn, note]
        if self._max_context and self._lengths.of(informed) > self._max_context:
            return None
        return informed

    def _copy(self, turn: Turn, note: str) -> Turn:
        informed = copy.copy(turn)
        informed.parent = self._copies[turn.parent, note] if turn.parent else None
        informed.follows = self._copies[turn.follows, note] if turn.follows else None
        if not turn.continues:  # where a context starts afresh, the note has to come again
            informed.prompt = cued(turn.prompt, note)
        informed.logprobs = []
        compact(self._renderer.rendered(informed), ["context_ids"])
        return informed
