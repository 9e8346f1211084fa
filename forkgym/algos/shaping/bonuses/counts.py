"""Bonuses that count a task's visits: the plain count, and E-values."""

import itertools
import math
import statistics
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, Literal

from pydantic import Field, PrivateAttr

from forkgym.algos.shaping.bonuses.novelty import NoveltyBonus, distinct
from forkgym.core.task import digest
from forkgym.core.tree import REPLAYED, Tree, Turn, calls_made


class Tabular(NoveltyBonus):
    """The base of the bonuses that keep a bounded table of numbers, by task and state."""

    state: Literal["key", "observation"] = "key"
    """What tells states apart: the environment's `state_key`, or the text that a turn got back."""
    capacity: int = Field(50_000, ge=1)
    """The most entries over all tasks. Beyond it, the longest unvisited are forgotten."""

    _table: OrderedDict[str, float] = PrivateAttr(default_factory=OrderedDict)

    def state_after(self, turn: Turn) -> str:
        return turn.next_state_key if self.state == "key" else super().state_after(turn)

    def state_before(self, turn: Turn) -> str:
        return turn.state_key if self.state == "key" else super().state_before(turn)

    def remember(self, entries: Mapping[str, float]) -> None:
        """Write entries to the table as its latest, and drop the oldest that no longer fit."""
        table = self._table
        for key, value in entries.items():
            table[key] = value
            table.move_to_end(key)
        while len(table) > self.capacity:
            table.popitem(last=False)

    def state_dict(self) -> dict[str, Any]:
        # As lists, since the order says what is forgotten next.
        return {"keys": [*self._table], "values": [*self._table.values()]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._table = OrderedDict(zip(state["keys"], state["values"], strict=True))


class Count(Tabular):
    """Pays for reaching a state by 1 / sqrt(how often the task's episodes have reached it).

    The count includes the present group, so the order of a group's episodes does not matter.
    """

    label: ClassVar[str] = "count"

    def visit(self, tree: Tree, discoveries: Sequence[Sequence[Turn]]) -> dict[Turn, float]:
        task = tree.task.key
        keys = {turn: digest(task, self.state_after(turn)) for turn in distinct(discoveries)}
        visits = Counter(keys.values())
        if REPLAYED in tree.meta:  # its visits are in the table, unless they were forgotten
            counts = {key: max(self._table.get(key, 0), own) for key, own in visits.items()}
        else:
            counts = {key: self._table.get(key, 0) + own for key, own in visits.items()}
            self.remember(counts)
        return {turn: 1 / math.sqrt(counts[key]) for turn, key in keys.items()}


class EValues(Tabular):
    """E-values (arXiv 1804.04012) are counts by which an action stays new while its sequel is.

    Each state and action has an E, at first 1. A visit moves it by the share `rate` towards `gamma`
    times the E of the episode's next discovery, which is 0 if there is none. The count is then
    log E / log(1 - `rate`). This formula is ours.
    """

    label: ClassVar[str] = "e_values"

    rate: float = Field(0.1, ge=1e-3, lt=1)
    gamma: float = Field(0.9, ge=0, le=0.999)
    """How far novelty spreads back. At 0 this is a plain count of states and actions."""

    def visit(self, tree: Tree, discoveries: Sequence[Sequence[Turn]]) -> dict[Turn, float]:
        task = tree.task.key
        keys = {
            turn: digest(task, self.state_before(turn), _action(turn))
            for turn in distinct(discoveries)
        }
        values = self._after_visits(keys, discoveries)
        if REPLAYED in tree.meta:  # its visits are in the table, unless they were forgotten
            values = {key: self._table.get(key, value) for key, value in values.items()}
        else:
            self.remember(values)
        one_visit = math.log(1 - self.rate)
        return {turn: math.sqrt(one_visit / math.log(values[key])) for turn, key in keys.items()}

    def _after_visits(
        self, keys: Mapping[Turn, str], discoveries: Sequence[Sequence[Turn]]
    ) -> dict[str, float]:
        """The new E of each visited key. All come from the old ones, so order does not matter."""
        before = {turn: self._table.get(key, 1.0) for turn, key in keys.items()}
        sequels: defaultdict[Turn, list[float]] = defaultdict(list)
        for own in discoveries:
            for turn, following in itertools.zip_longest(own, own[1:]):
                sequels[turn].append(before[following] if following else 0.0)
        targets: defaultdict[str, list[float]] = defaultdict(list)
        for turn, key in keys.items():
            targets[key].append(self.gamma * statistics.fmean(sequels[turn]))
        values = {}
        for key, own_targets in targets.items():
            kept = (1 - self.rate) ** len(own_targets)
            value = kept * self._table.get(key, 1.0) + (1 - kept) * statistics.fmean(own_targets)
            values[key] = max(value, sys.float_info.min)  # 0 would have no logarithm
        return values


def _action(turn: Turn) -> object:
    """What a turn did: its calls without the prose round them, or else its text."""
    calls = [(call.name, call.arguments) for call in calls_made(turn)]
    return calls or (turn.message.content if turn.message else "")
