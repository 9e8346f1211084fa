"""What model calls cost. An episode pays for its judge's and its user's calls too."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from forkgym.core.errors import ForkgymError


class CostLimit(ForkgymError):
    """The run may spend no more. The episode is dropped, to be played again on resuming."""


@dataclass
class Account:
    """What a whole run has spent on model calls, and its limit. `record` is told each charge."""

    limit: float | None
    spent: float
    record: Callable[[float], None]

    @property
    def is_empty(self) -> bool:
        return self.limit is not None and self.spent >= self.limit


@dataclass
class Meter:
    """Adds up the cost of one episode's model calls, and passes it on to the run's account."""

    account: Account | None
    cost: float = 0.0
    calls: int = 0
    """How many model calls were answered, with or without a price."""

    def charge(self, amount: float) -> None:
        self.cost += amount
        if self.account and amount:
            self.account.spent += amount
            self.account.record(amount)

    def take(self) -> float:
        """Return the cost since the last `take`, and start again from 0."""
        cost, self.cost = self.cost, 0.0
        return cost


meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
"""The meter of the episode that is being played, to which the client charges its calls."""
