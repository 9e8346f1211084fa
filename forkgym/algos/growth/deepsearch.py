"""DeepSearch's growth rule: Monte Carlo tree search, with a turn as a node."""

import math
from statistics import fmean

from pydantic import Field

from forkgym.algos.credit.deepsearch import Tallies
from forkgym.algos.growth.builder import PerTask, TreeBuilder, first_best
from forkgym.core.concurrency import gather
from forkgym.core.tree import Episode, Turn

_DEPTH_SCALE = 64


class DeepSearchGrowth(PerTask):
    """DeepSearch (arXiv 2509.25454) runs a tree search until it has kept `leaves` episodes.

    A search's episodes are no fair sample of the policy. So one plain episode is also played, which
    counts in the run's metrics and is not trained on.
    """

    width: int = Field(8, ge=2)
    """The most children that a node keeps. Expanding a node samples the missing ones."""
    leaves: int = Field(8, ge=1)
    exploration: float = Field(2.0, ge=0)
    """The weight of the exploration term in the UCT score, which picks the child to descend to."""
    quality_weight: float = 0.4
    """After a descent, the search goes on from the best-scored node that has room for children.
    This is the weight in that score of the tanh of the parent's mean value."""
    entropy_weight: float = 0.0
    """The weight in that score of the turn's mean negative log-probability."""
    depth_weight: float = 0.01
    """The weight in that score of sqrt(depth / 64)."""

    async def grow(self, builder: TreeBuilder) -> None:
        for episode in await builder.start(1, save=False):
            episode.last.dropped = "only reported"
        tallies = Tallies()
        children: dict[Turn | None, list[Turn]] = {None: []}
        """The kept children of each node whose episode has not ended. `None` is the root."""
        node, found = None, 0
        while found < self.leaves:
            steps = await gather(
                _step(builder, node) for _ in range(self.width - len(children[node]))
            )
            if not any(steps):
                return  # the budget is spent
            ended = [turn for turn in steps if turn and turn.done and turn.error is None]
            going = [turn for turn in steps if turn and not turn.done]
            children[node] += going
            children.update((turn, []) for turn in going)
            if ended:
                children[node].append(self._keep_one(ended, found, tallies))
                found += 1
            elif going:
                node = max(going, key=lambda turn: self._uct_score(turn, tallies))
                continue
            else:
                del children[node]  # nothing but errors comes of it
            with_room = [turn for turn, kept in children.items() if len(kept) < self.width]
            if not with_room:
                return
            node = first_best({turn: self._frontier_score(turn, tallies) for turn in with_room})

    def _keep_one(self, ended: list[Turn], number: int, tallies: Tallies) -> Turn:
        """Keep and back up the most confident ended sibling, a successful one if there is any."""
        solved = [turn for turn in ended if Episode.ending_at(turn).solved]
        best = first_best({turn: -_surprise(turn) for turn in solved or ended})
        for turn in ended:
            turn.dropped = None if turn is best else "a sibling was kept"
        best.marks["order"] = number
        tallies.back_up(Episode.ending_at(best))
        return best

    def _uct_score(self, turn: Turn, tallies: Tallies) -> float:
        doubt = math.sqrt(math.log(tallies.visits(turn.parent)) / tallies.visits(turn))
        return tallies.mean(turn) + self.exploration * doubt

    def _frontier_score(self, turn: Turn | None, tallies: Tallies) -> float:
        if turn is None:
            return 0.0
        return (
            self.quality_weight * math.tanh(tallies.mean(turn.parent))
            + self.entropy_weight * _surprise(turn)
            + self.depth_weight * math.sqrt(len(turn.lineage()) / _DEPTH_SCALE)
        )


async def _step(builder: TreeBuilder, node: Turn | None) -> Turn | None:
    async with builder.rollouts.branch(builder.nodes[node], "search") as branch:
        if not branch.done:
            await branch.commit(await branch.sample())
        if not branch.done:
            builder.nodes[branch.last] = await branch.save()
        return None if branch.last is node else branch.last


def _surprise(turn: Turn) -> float:
    """A turn's mean negative log-probability, or infinity if the sampler gave none."""
    logprobs = [logprob for logprob in turn.logprobs if logprob is not None]
    return -fmean(logprobs) if logprobs else math.inf
