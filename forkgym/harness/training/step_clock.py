"""Divide a run's wall time among the parts of its steps, so that every second is counted once.

Episodes overlap, so their own times cannot be added up. Instead each moment of the wait for a batch
is shared equally among those of its episodes that are running, and an episode's share is divided as
its own time was. A last slow episode thus counts for all the time in which it runs alone.
"""

import math
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, get_args

import numpy as np

from forkgym.core.episode_clock import WAITING_FOR_LOOP, EpisodeTime

LoopPart = Literal["update", "weights", "checkpoint", "validation", "bookkeeping"]
EPISODE_PARTS = ("sampling", "tools", "grading", "waiting_for_slot", WAITING_FOR_LOOP)
PARTS = (*EPISODE_PARTS, *get_args(LoopPart))
STRAGGLERS = 0.1
"""The share of the episodes, the last to end, that count as stragglers."""


@dataclass(frozen=True)
class Wait:
    """The time from asking for a batch until it was there, and the episodes that filled it."""

    began: float
    ended: float
    episodes: Sequence[EpisodeTime]
    later: Sequence[EpisodeTime] | None
    """The episodes of an asynchronous run's later batches, or None if many are still running."""


@dataclass
class Times:
    """Where a stretch of wall time went."""

    seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PARTS, 0.0))
    """By part. They add up to the whole."""
    straggler_seconds: float = 0.0
    """How much of the episodes' parts passed while only the stragglers were left."""

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def __add__(self, other: "Times") -> "Times":
        seconds = {part: self.seconds[part] + other.seconds[part] for part in PARTS}
        return Times(seconds, self.straggler_seconds + other.straggler_seconds)

    def figures(self) -> dict[str, float | dict[str, float]]:
        """The keys that a row of metrics, a summary and a dry run have for these times."""
        return {"seconds_by": dict(self.seconds), "straggler_seconds": self.straggler_seconds}


class _Span(NamedTuple):
    part: LoopPart
    began: float
    ended: float


class StepClock:
    """Times the training loop. Time that belongs to no other part is `bookkeeping`."""

    def __init__(self) -> None:
        self._spans: list[_Span] = []
        self._part: LoopPart = "bookkeeping"
        self._since = time.monotonic()

    @contextmanager
    def part(self, part: LoopPart) -> Iterator[None]:
        """Count the time inside this context as `part`, less that of any part inside it."""
        outer = self._part
        self._switch_to(part)
        try:
            yield
        finally:
            self._switch_to(outer)

    def lap(self, wait: Wait | None = None) -> Times:
        """Where the time since the last lap went, given the wait for a batch within it.

        What the loop does while the batch's episodes run holds nothing up, and is not counted.
        """
        self._switch_to(self._part)
        spans, self._spans = self._spans, []
        times = Times()
        for span in spans:
            times.seconds[span.part] += span.ended - span.began
        if wait is None:
            return times
        running = _Running(wait)
        for span in spans:
            times.seconds[span.part] -= running.seconds_between(span.began, span.ended)
        times.seconds.update(running.by_activity())
        times.straggler_seconds = running.seconds_between(_stragglers_alone_from(wait), wait.ended)
        times.seconds = {part: max(0.0, seconds) for part, seconds in times.seconds.items()}
        return times

    def _switch_to(self, part: LoopPart) -> None:
        now = time.monotonic()
        self._spans.append(_Span(self._part, self._since, now))
        self._part, self._since = part, now


class _Running:
    """How many of a batch's episodes were running at each moment of the wait for it."""

    def __init__(self, wait: Wait) -> None:
        self._episodes = [episode for episode in wait.episodes if any(episode.seconds.values())]
        self._starts = np.clip([each.began for each in self._episodes], wait.began, wait.ended)
        self._ends = np.clip([each.ended for each in self._episodes], wait.began, wait.ended)
        self._edges = np.unique([wait.began, *self._starts, *self._ends, wait.ended])
        started = np.searchsorted(np.sort(self._starts), self._edges[:-1], side="right")
        ended = np.searchsorted(np.sort(self._ends), self._edges[:-1], side="right")
        counts = started - ended
        lengths = np.diff(self._edges) * (counts > 0)
        # Up to each edge: the time in which any episode ran, and one running episode's share of it.
        self._covered = np.cumsum([0.0, *lengths])
        self._shares = np.cumsum([0.0, *(lengths / np.maximum(counts, 1))])

    def seconds_between(self, began: float, ended: float) -> float:
        """The time between two moments in which at least one episode was running."""
        before, after = np.interp([began, ended], self._edges, self._covered)
        return max(0.0, float(after - before))

    def by_activity(self) -> dict[str, float]:
        """Divide the time in which any episode was running among the episodes' activities."""
        at_start = np.interp(self._starts, self._edges, self._shares)
        at_end = np.interp(self._ends, self._edges, self._shares)
        seconds: Counter[str] = Counter()
        for episode, share in zip(self._episodes, (at_end - at_start).tolist(), strict=True):
            whole = sum(episode.seconds.values())
            seconds.update({name: share * own / whole for name, own in episode.seconds.items()})
        return dict(seconds)


def _stragglers_alone_from(wait: Wait) -> float:
    """The moment by which all episodes but the stragglers had ended."""
    if wait.later is None or not wait.episodes:
        return wait.ended
    ends = sorted(episode.ended for episode in (*wait.episodes, *wait.later))
    return ends[-1 - math.floor(STRAGGLERS * len(ends))]
