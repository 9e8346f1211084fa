"""AMPO: where a whole group fails, a guide's solutions are offered in place of some failures."""

from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth import guided
from forkgym.algos.growth.builder import PerTask, TreeBuilder, without_errors
from forkgym.algos.growth.peers import play_peer
from forkgym.core.concurrency import gather
from forkgym.core.tree import GUIDED, NO_HELP, Episode, Turn


class AMPOGrowth(PerTask):
    """AMPO (arXiv 2510.02227) asks for teachers' solutions only where a whole group fails.

    Ours come from the run's one guide: the distinct successes of a stored group, or else several
    tries of the guide. The credit rule `ampo` chooses among them.
    """

    needs: ClassVar[tuple[str, ...]] = ("guide",)
    forks: ClassVar[bool] = False
    steers_turns: ClassVar[bool] = True

    episodes: int = Field(8, ge=2)
    candidates: int = Field(4, ge=1)
    """The most solutions of a task to choose from."""

    async def grow(self, builder: TreeBuilder) -> None:
        group = without_errors(await builder.start(self.episodes, save=False))
        if not group or any(episode.solved for episode in group):
            return
        # Asked turn by turn, a stored run would repeat an episode that has just gone otherwise.
        has_group = builder.rollouts.peer_group(builder.tree.task)
        solutions = await (self._stored(builder) if has_group else self._live(builder))
        if not solutions:
            builder.tree.meta[NO_HELP] = (
                "The guide has solved none of the tasks that the model failed."
            )
        for solution in solutions:
            guided.train_if_it_shows_its_work(solution, builder.tree)

    async def _stored(self, builder: TreeBuilder) -> list[Episode]:
        """Play the distinct successes of the guide's stored group."""
        group = builder.rollouts.peer_group(builder.tree.task)
        distinct = {guided.spelling(peer.replies): peer for peer in group if peer.solved}
        chosen = list(distinct.values())[: self.candidates]
        played = await gather(play_peer(builder, peer) for peer in chosen)
        good = (guided.if_good(each.last, "the guide failed") for each in played if each)
        return [episode for episode in good if episode]

    async def _live(self, builder: TreeBuilder) -> list[Episode]:
        """Have the guide play until it repeats itself, as an oracle does at its second try."""
        solutions = []
        tried = set()
        for _ in range(self.candidates):
            last = await guided.follow_guide(builder, save=False)
            if last is None:
                break
            if (said := _spelling_up_to(last)) in tried:
                last.dropped = GUIDED
                break
            tried.add(said)
            if solution := guided.if_good(last, "the guide failed"):
                solutions.append(solution)
        return solutions


def _spelling_up_to(last: Turn) -> tuple[str, ...]:
    return guided.spelling(turn.message for turn in last.lineage() if turn.message)
