"""GRAFT: a group that all fails is replaced by a peer model's group of the same task."""

from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth import guided
from forkgym.algos.growth.builder import PerTask, TreeBuilder, without_errors
from forkgym.algos.growth.peers import play_peer
from forkgym.core.concurrency import gather
from forkgym.core.tree import GUIDED, NO_HELP, Episode

GRAFTED = "replaced by a peer's group"
"""The `Turn.dropped` of the policy's failures, where a peer's group is trained on instead."""


class GraftGrowth(PerTask):
    """GRAFT replaces a group without a success by a peer's group, with the peer's failures too.

    Ours takes the peer's group from the run that `guide.source` names. It must have both successes
    and failures when it is played again here.
    """

    needs: ClassVar[tuple[str, ...]] = ("guide", "peer")
    forks: ClassVar[bool] = False
    steers_turns: ClassVar[bool] = True

    episodes: int = Field(8, ge=2)

    async def grow(self, builder: TreeBuilder) -> None:
        own = without_errors(await builder.start(self.episodes, save=False))
        own = [episode for episode in own if episode.turns]
        if not own or any(episode.solved for episode in own):
            return
        stored = builder.rollouts.peer_group(builder.tree.task)
        if len({peer.solved for peer in stored}) < 2:
            builder.tree.meta[NO_HELP] = (
                "The peer has no group with both outcomes for the tasks that the model failed."
            )
            return
        played = await gather(play_peer(builder, peer) for peer in stored)
        group = [episode for episode in played if episode]
        if problem := _problem(group, builder):
            builder.tree.meta[NO_HELP] = problem
            guided.drop(group, GUIDED)
            return
        guided.drop(own, GRAFTED)
        for episode in group:
            guided.make_guides_turns_trainable(episode)


def _problem(group: list[Episode], builder: TreeBuilder) -> str | None:
    """Why a peer's group, as it was played here, is not to be trained on; None if it is."""
    successes = [episode for episode in group if episode.solved]
    if not 0 < len(successes) < len(group):
        return "The peer's episodes go otherwise in this environment, or do not fit the budgets."
    if not any(guided.shows_its_work(episode, builder.tree) for episode in successes):
        return guided.SHOWS_NO_WORK
    return None
