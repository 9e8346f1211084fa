"""Measure what an episode spends its time on. No figure from here enters a tree.

The rollout loop runs each episode inside `timing`. Code that the episode calls, on any thread, says
what it is doing with `doing`, which does nothing outside a timed episode.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, get_args
from weakref import WeakKeyDictionary

Activity = Literal["grading", "sampling", "tools", "waiting_for_slot"]
"""Where several are under way, as when an agent calls the model, the first of these counts."""
WAITING_FOR_LOOP = "waiting_for_loop"
"""The time by which other work on the event loop kept an episode from going on."""
_ACTIVITIES: tuple[Activity, ...] = get_args(Activity)
_PULSE_SECONDS = 0.02


@dataclass(frozen=True)
class EpisodeTime:
    """When an episode ran, on the clock of `time.monotonic`, and its seconds by activity."""

    began: float
    ended: float
    seconds: dict[str, float]

    def __reduce__(self) -> tuple[Any, ...]:
        """Travel as ages, since the machine of a Ray worker has a clock of its own."""
        now = time.monotonic()
        return _from_ages, (now - self.began, now - self.ended, self.seconds)


def _from_ages(began_ago: float, ended_ago: float, seconds: dict[str, float]) -> EpisodeTime:
    now = time.monotonic()
    return EpisodeTime(now - began_ago, now - ended_ago, seconds)


class _Pulse:
    """A timer that repeats while episodes run. If it fires on time, its loop has no backlog."""

    def __init__(self) -> None:
        self._episodes = 0
        self._timer: asyncio.TimerHandle | None = None
        self.busy_since = 0.0
        """The time from which the loop has had a backlog. It is in the future if there is none."""

    def join(self) -> None:
        self._episodes += 1
        if self._episodes == 1:
            self._beat(due=time.monotonic())

    def leave(self) -> None:
        self._episodes -= 1
        if not self._episodes and self._timer:
            self._timer.cancel()
            self._timer = None

    def _beat(self, due: float) -> None:
        now = time.monotonic()
        next_due = now + _PULSE_SECONDS
        if now - due < _PULSE_SECONDS:
            self.busy_since = next_due + _PULSE_SECONDS
        self._timer = asyncio.get_running_loop().call_later(_PULSE_SECONDS, self._beat, next_due)


class _Clock:
    """Adds up one episode's seconds by activity. A moment without an activity is not counted."""

    def __init__(self, pulse: _Pulse) -> None:
        self.seconds: dict[str, float] = {}
        self._pulse = pulse
        self._under_way: Counter[Activity] = Counter()
        self._current: Activity | None = None
        self._since = 0.0

    def change(self, activity: Activity, by: int) -> None:
        """Note that an activity has begun, with `by` = 1, or ended, with -1."""
        now = time.monotonic()
        if self._current == "waiting_for_slot":
            self._add(self._current, now - self._since)
        elif self._current:
            # When the loop last had no backlog, the episode's answer had not come yet. Since then
            # the episode may have been waiting only for its turn on the loop.
            busy_since = min(now, max(self._since, self._pulse.busy_since))
            self._add(self._current, busy_since - self._since)
            self._add(WAITING_FOR_LOOP, now - busy_since)
        self._under_way[activity] += by
        self._current = next((each for each in _ACTIVITIES if self._under_way[each]), None)
        self._since = now

    def _add(self, name: str, seconds: float) -> None:
        self.seconds[name] = self.seconds.get(name, 0.0) + seconds


_clock: ContextVar[_Clock | None] = ContextVar("episode_clock", default=None)
_pulses: WeakKeyDictionary[asyncio.AbstractEventLoop, _Pulse] = WeakKeyDictionary()


@contextmanager
def timing(times: list[EpisodeTime]) -> Iterator[None]:
    """Time the episode that runs inside this context, and at its end add it to `times`."""
    pulse = _pulses.setdefault(asyncio.get_running_loop(), _Pulse())
    clock, outer, began = _Clock(pulse), _clock.get(), time.monotonic()
    _clock.set(clock)
    pulse.join()
    try:
        yield
    finally:
        pulse.leave()
        _clock.set(outer)
        times.append(EpisodeTime(began, time.monotonic(), dict(clock.seconds)))


@contextmanager
def doing(activity: Activity) -> Iterator[None]:
    """Count the time inside this context as an activity of the current episode, if it is timed."""
    clock = _clock.get()
    if clock is None:
        yield
        return
    clock.change(activity, 1)
    try:
        yield
    finally:
        clock.change(activity, -1)
