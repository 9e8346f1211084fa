"""Play a peer model's episode again, in this run's environment and in the policy's own tokens."""

from forkgym.algos.growth.builder import TreeBuilder
from forkgym.core.peers import PeerEpisode, observed, posed
from forkgym.core.tree import GUIDED, Episode


async def play_peer(builder: TreeBuilder, peer: PeerEpisode) -> Episode | None:
    """Step a new reset of the task with a peer's replies, which earn their rewards anew.

    It stops where an observation is not the peer's, since the later replies would then answer
    something that was never said. The same goes for a task that is posed otherwise, as when its
    choices are shuffled.

    Returns:
        The episode if it reached its end without an error. Any other is dropped from training.
    """
    async with builder.rollouts.branch(builder.root, GUIDED) as branch:
        for reply, expected in zip(peer.replies, peer.observations, strict=True):
            if branch.done:
                break
            turn = await branch.take(reply, "peer")
            if turn is None or observed(turn) != expected:
                break
        last = branch.last
    if last is None:
        return None
    began_alike = peer.opening in (None, posed(last.lineage()[0]))
    if began_alike and last.done and last.error is None:
        return Episode.ending_at(last)
    last.dropped = "the peer's episode went otherwise"
    return None
