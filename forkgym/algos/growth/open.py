"""A growth rule that forks at the states whose outcome is still open."""

from pydantic import Field

from forkgym.algos.credit.state_graph import StateGraph
from forkgym.algos.growth.builder import PerTask, Position, TreeBuilder, without_errors
from forkgym.core.tree import Episode


class OpenForks(PerTask):
    """Forks each chain at the states where the other chains' turns led to different outcomes.

    Only the other chains are consulted, so no fork depends on how its own chain went on. If the
    chains share no states, nothing forks and the group stays flat.
    """

    chains: int = Field(8, ge=1)
    """The episodes per task that are played from the start."""
    width: int = Field(1, ge=1)
    """Forks at each open state."""
    points: int = Field(2, ge=1)
    """The most open states of one chain to fork at. The earliest are taken."""

    async def grow(self, builder: TreeBuilder) -> None:
        chains = without_errors(await builder.start(self.chains))
        points = [at for chain in chains for at in self._open(chain, chains)[: self.points]]
        await builder.fork(points * self.width, "open", blind=True)

    def _open(self, chain: Episode, chains: list[Episode]) -> list[Position]:
        others = StateGraph([other for other in chains if other is not chain])
        return [Position(turn) for turn in chain.turns[1:] if others.spread(turn) > 1e-9]
