"""BFS-Prover's search: always go on from the state that the policy finds likeliest."""

from statistics import fmean

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder, first_best
from forkgym.core.concurrency import gather
from forkgym.core.tree import Episode, Turn, acts


class BestFirst(PerTask):
    """BFS-Prover-V2 (arXiv 2509.06493) expands the best open state until an episode succeeds.

    A search's episodes are no fair sample of the policy. So one plain episode is also played, which
    counts in the run's metrics and is not trained on.
    """

    width: int = Field(4, ge=2)
    """The turns that are sampled at each expanded state."""
    depth_power: float = Field(2.0, ge=0)
    """A state's priority is the sum of its turns' mean log-probabilities, divided by their number
    to this power. At 0 the search is broad, and the higher it is, the sooner it goes deep."""
    expansions: int = Field(64, ge=1)
    """The most states that are expanded for a task."""

    async def grow(self, builder: TreeBuilder) -> None:
        for episode in await builder.start(1, save=False):
            episode.last.dropped = "only reported"
        open_states: dict[Turn | None, float] = {None: 0.0}
        seen: set[str] = set()
        for _ in range(self.expansions):
            node = first_best(open_states)
            del open_states[node]
            steps = await gather(_act(builder, node) for _ in range(self.width))
            turns = [turn for turn in steps if turn and turn.error is None and not turn.dropped]
            ended = [Episode.ending_at(turn) for turn in turns if turn.done]
            if successes := [episode for episode in ended if episode.is_good()]:
                await builder.drop_if_luck(max(successes, key=lambda episode: episode.reward))
                return
            for turn in turns:
                seen.add(turn.state_key)
                if not turn.done and turn.next_state_key not in seen:
                    seen.add(turn.next_state_key)
                    open_states[turn] = self.priority(turn)
            if not open_states or not any(steps):  # without any step, the token budget is spent
                return

    def priority(self, turn: Turn) -> float:
        """The priority of the state that a turn led to."""
        way = acts(turn.lineage())
        return float(sum(map(mean_logprob, way)) / len(way) ** self.depth_power)


def mean_logprob(turn: Turn) -> float:
    """The mean log-probability of a turn's sampled tokens, or 0 if it has none."""
    logprobs = [logprob for logprob in turn.logprobs if logprob is not None]
    return fmean(logprobs) if logprobs else 0.0


async def _act(builder: TreeBuilder, node: Turn | None) -> Turn | None:
    """Play one action from a saved point, after any summary that is due. None if none is played."""
    async with builder.rollouts.branch(builder.nodes[node], "search") as branch:
        while not branch.done:
            turn = await branch.sample()
            await branch.commit(turn)
            if turn.kind != "summary":
                break
        if not branch.done:
            builder.nodes[branch.last] = await branch.save()
        return None if branch.last is node else branch.last
