"""What model calls cost. An episode pays for its judge's and its user's calls too."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass

from forkgym.core.errors import ForkgymError


class CostLimit(ForkgymError):
    """The run may spend no more. The episode is dropped, to be played again on resuming."""


@dataclass
class Account:
    """A run's."""

    limit: float | None
    spent: float
    record: Callable[[float], None]

    @property
    def is_empty(self) -> bool:
        return self.limit is not None and self.spent >= self.limit


@dataclass
class Meter:
    """An episode's."""

    account: Account | None
    cost: float = 0.0

    def charge(self, amount: float) -> None:
        self.cost += amount
        if self.account and amount:
            self.account.spent += amount
            self.account.record(amount)

    def take(self) -> float:
        """The cost since it was last taken."""
        cost, self.cost = self.cost, 0.0
        return cost


meter: ContextVar[Meter | None] = ContextVar("meter", default=None)
