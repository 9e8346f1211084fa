"""Means with 95% intervals, where the task is the unit: its episodes are not independent."""

import math
from dataclasses import dataclass
from statistics import fmean

Interval = tuple[float, float]
_Z = 1.959963984540054
_FEW_DEGREES = (12.7062, 4.3027, 3.1824, 2.7764, 2.5706)
_NOISE = 1e-12
_DIGITS = 12
"""Rewards are equal if they agree to this many decimals, since parts may add up to nearly 1."""


def pass_at(k: int, successes: int, episodes: int) -> float:
    """The chance that any of k episodes succeeds, without bias (Chen et al., 2021)."""
    return 1 - math.comb(episodes - successes, k) / math.comb(episodes, k)


def pass_hat(k: int, successes: int, episodes: int) -> float:
    """The chance that all of k episodes succeed, without bias (Yao et al., 2024)."""
    return math.comb(successes, k) / math.comb(episodes, k)


def t_quantile(degrees: int) -> float:
    """The 97.5% quantile of Student's t. Beyond the table, Fisher's expansion is within 0.001."""
    if degrees <= len(_FEW_DEGREES):
        return _FEW_DEGREES[degrees - 1]
    z = _Z
    terms = (
        (z**3 + z) / 4,
        (5 * z**5 + 16 * z**3 + 3 * z) / 96,
        (3 * z**7 + 19 * z**5 + 17 * z**3 - 15 * z) / 384,
        (79 * z**9 + 776 * z**7 + 1482 * z**5 - 1920 * z**3 - 945 * z) / 92160,
    )
    return z + sum(term / degrees**power for power, term in enumerate(terms, 1))


@dataclass
class Mean:
    """A running mean of values that come task by task, with its interval. It keeps only sums."""

    tasks: int = 0
    count: int = 0
    total: float = 0.0
    _shifted: float = 0.0
    least: float = math.inf
    most: float = -math.inf
    _squares: tuple[float, float, float] = (0.0, 0.0, 0.0)
    _origin: float = 0.0
    """Subtracted before squaring, so that large values lose no digits."""

    def add(self, *values: float) -> None:
        """Add all the values of one task."""
        if not values:
            return
        if not self.tasks:
            self._origin = values[0]
        n, y = len(values), math.fsum(round(value - self._origin, _DIGITS) for value in values)
        yy, yn, nn = self._squares
        self._squares = (yy + y * y, yn + y * n, nn + n * n)
        self.tasks, self.count = self.tasks + 1, self.count + n
        self.total, self._shifted = self.total + math.fsum(values), self._shifted + y
        self.least, self.most = min(self.least, *values), max(self.most, *values)

    @property
    def value(self) -> float | None:
        if not self.count:
            return None
        return min(self.most, max(self.least, self.total / self.count))

    @property
    def variance(self) -> float:
        """The variance of the mean, by the cluster-robust formula with each task as a cluster."""
        mean, (yy, yn, nn) = self._shifted / self.count, self._squares
        spread = yy - 2 * mean * yn + mean * mean * nn
        if self.tasks < 2 or spread <= _NOISE * yy:
            return 0.0
        return spread * self.tasks / (self.tasks - 1) / self.count**2

    def interval(self) -> Interval | None:
        """Student's 95% interval, or None where the tasks show no spread to judge by."""
        if (mean := self.value) is None or not self.variance:
            return None
        half = t_quantile(self.tasks - 1) * math.sqrt(self.variance)
        return mean - half, mean + half

    def rate_interval(self) -> Interval | None:
        """Wilson's 95% interval, for values from 0 to 1.

        Its sample size is the number of coin tosses whose mean would have this variance.
        """
        if self.value is None:
            return None
        p = round(self.value, _DIGITS)
        if 0 < p < 1 and self.variance:
            # Fewer, by as much as Student's quantile exceeds the normal one (Korn and Graubard).
            tosses = p * (1 - p) / self.variance * (_Z / t_quantile(self.tasks - 1)) ** 2
        else:
            tosses = self.tasks
        shrink = _Z**2 / tosses
        half = math.sqrt(shrink * p * (1 - p) + shrink**2 / 4)
        low = (p + shrink / 2 - half) / (1 + shrink)
        high = (p + shrink / 2 + half) / (1 + shrink)
        low = max(0.0, low) if p else 0.0
        high = min(1.0, high) if p < 1 else 1.0
        return low, high

    def fitting_interval(self) -> Interval | None:
        """Wilson's interval if all values lie from 0 to 1, and otherwise Student's."""
        is_rate = round(self.least, _DIGITS) >= 0 and round(self.most, _DIGITS) <= 1
        return self.rate_interval() if is_rate else self.interval()


def flip_size(tasks: list[list[float]]) -> float:
    """How much a task's score changes when an outcome flips, given each task's 0 or 1 outcomes.

    It is one episode's share of the score if episodes are independent, and grows to 1 as far as a
    task's episodes succeed or fail together.
    """
    several = [values for values in tasks if len(values) > 1]
    rate = fmean(map(fmean, tasks))
    if not several or rate in (0, 1):
        return 1.0
    within = fmean(fmean(v) * (1 - fmean(v)) * len(v) / (len(v) - 1) for v in several)
    alike = max(0.0, 1 - within / (rate * (1 - rate)))
    return alike + (1 - alike) / fmean(map(len, tasks))


def paired(differences: list[float], flip: float | None = None) -> tuple[float, Interval | None]:
    """The mean of the tasks' differences between two runs, and its 95% interval.

    With the size of a `flip`, the interval counts one more flip each way, as Bonett and Price's
    does, so that a lack of flips is not taken for certainty.
    """
    mean = Mean()
    for difference in differences:
        mean.add(difference)
    value = mean.value
    assert value is not None
    if flip is None:
        return value, mean.interval()
    mean.add(flip)
    mean.add(-flip)
    low, high = mean.interval() or (-1, 1)
    return value, (max(-1.0, min(low, value)), min(1.0, max(high, value)))
