"""Tell the user where a run's time goes, without a line for every short step."""

from collections.abc import Mapping

from forkgym.core.episode_clock import WAITING_FOR_LOOP
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.training.step_clock import Times
from forkgym.harness.training.time_advice import Advisor

WORTH_ADVICE_SECONDS = 60
"""A run says where its time went once in this time, and a shorter run prints no advice."""
_NAMES = {"waiting_for_slot": "waiting for a slot", WAITING_FOR_LOOP: "waiting for the event loop"}
_LEAST_SHOWN = 0.01


def time_line(seconds_by: Mapping[str, float]) -> str:
    """The parts that took at least 1% of the time, largest first, as in `update 60%  tools 40%`."""
    total = sum(seconds_by.values())
    shown = [part for part, seconds in seconds_by.items() if seconds > _LEAST_SHOWN * total]
    shown.sort(key=seconds_by.__getitem__, reverse=True)
    return "  ".join(f"{_NAMES.get(part, part)} {seconds_by[part] / total:.0%}" for part in shown)


class TimeReport:
    """Adds up the times of one command's steps."""

    def __init__(self, config: TrainConfig, is_on_gpu: bool) -> None:
        self.whole = Times()
        """All time since the model was loaded."""
        self._advisor = Advisor(config, is_on_gpu)
        self._unshown = Times()
        self._warm: Times | None = None
        """The steps but the first, which also pays for starting workers and for warming up."""
        self._last_advice: str | None = None

    def add_step(self, times: Times) -> None:
        self.whole += times
        self._unshown += times
        self._warm = Times() if self._warm is None else self._warm + times

    def add_rest(self, times: Times) -> None:
        """Count time that belongs to no step, and so has no say in the advice."""
        self.whole += times

    def advice(self) -> str | None:
        """What would shorten the steps most, or None before the second step."""
        if self._warm is None or not self._warm.total:
            return None
        advice = self._advisor.advice(self._warm)
        if _largest_part(self._warm) != _largest_part(self.whole):  # or it would seem mistaken
            return f"After the first step: {advice}"
        return advice

    def lines_if_due(self) -> list[str]:
        """Once a minute at most, where the time since has gone, and any advice that is new."""
        if self._unshown.total < WORTH_ADVICE_SECONDS:
            return []
        lines = [f"time: {time_line(self._unshown.seconds)}"]
        self._unshown = Times()
        advice = self.advice()
        if advice and advice != self._last_advice:
            lines.append(advice)
            self._last_advice = advice
        return lines


def _largest_part(times: Times) -> str:
    return max(times.seconds, key=times.seconds.__getitem__)
