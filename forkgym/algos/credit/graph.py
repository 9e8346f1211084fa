"""The credit rule `graph`, which credits each turn over a graph of merged states."""

from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.credit.baselines import comparable
from forkgym.algos.credit.state_graph import StateGraph
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn


class Graph(Settings):
    """Compares each turn's reward plus next-state value with other turns from the same state.

    Those other turns are its rivals. A few rivals make a noisy baseline, so the baseline is shrunk
    towards a prior, which comes from the returns of the rivals of the episode's earlier turns.
    Where no states merge and nothing forks, this is RLOO. `StateGraph` computes the values.
    """

    gamma: float = Field(1.0, gt=0, le=1)
    prior_weight: float = Field(3.0, ge=0)
    """How many rivals the prior counts for in a turn's baseline."""
    by_turn: bool = True
    """Merge states only at the same turn, since a key does not know how many turns are left."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = comparable(tree)
            graph = StateGraph(episodes, gamma=self.gamma, by_turn=self.by_turn)
            advantages = self._advantages(graph)
            for episode in episodes:
                own = [advantages[turn] for turn in episode.turns]
                path = Path.per_turn(
                    episode.turns, own, weight=graph.weights[episode.last], group=group
                )
                inherited = _before_hindsight(episode, graph)
                paths.append(path.after(inherited) if inherited else path)
        return paths

    def _advantages(self, graph: StateGraph) -> dict[Turn, float]:
        advantages: dict[Turn, float] = {}
        # The priors use plain returns and not merged values: through a merge, the worth of an
        # earlier turn's rival could include the worth of the very turn that is being judged.
        expected: dict[Turn, float] = {}
        root_returns = [
            graph.returns[turn]
            for turn in graph.turns
            if turn.parent is None and turn not in graph.hindsight
        ]
        for turn in graph.turns:
            # The prior's weight is in units of the turn's own, so forks count as whole rivals.
            pull = self.prior_weight * graph.weights[turn]
            if turn.parent:
                prior = (expected[turn.parent] - turn.parent.reward) / self.gamma
            elif turn in graph.hindsight:
                prior = sum(root_returns) / len(root_returns)
            else:
                prior = pull = 0.0
            rivals = graph.rivals(turn)
            returned = sum(graph.weights[rival] * graph.returns[rival] for rival in rivals)
            weight = sum(graph.weights[rival] for rival in rivals)
            expected[turn] = _shrunk_mean(returned, weight, prior, pull)
            total_worth, total_weight = graph.totals(rivals)
            baseline = _shrunk_mean(total_worth, total_weight, prior, pull)
            # Rounded, or Adam would blow the rounding error of equal values up to a full step.
            advantages[turn] = round(graph.worth(turn) - baseline, 10)
        return advantages


def _shrunk_mean(total: float, weight: float, prior: float, pull: float) -> float:
    """The mean `total / weight`, shrunk towards a `prior` that has the weight `pull`."""
    return (total + pull * prior) / (weight + pull) if weight > 1e-9 else prior


def _before_hindsight(episode: Episode, graph: StateGraph) -> int:
    """How many action tokens precede an episode's last hindsight fork. Another path trains them."""
    forks = [turn for turn in episode.last.lineage() if turn in graph.hindsight]
    return Episode.ending_at(forks[-1]).inherited if forks else 0
