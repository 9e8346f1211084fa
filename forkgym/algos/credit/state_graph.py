"""A task's turns as edges between states, with values backed up over them.

A hindsight fork is one that may have been made because of how an episode went on. It is no fair
sample from its state: retry only the failures of a fair coin three times, and the leaves average
0.69. So such forks, with all turns below them, form a layer of their own, which shares no state
with the episode that they leave.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from forkgym.core.tree import Episode, Turn

State = Hashable


class StateGraph:
    """The states and values of one task's episodes, where turns with equal keys share a state.

    A state's value is the weighted mean `worth` of the turns that were taken from it.
    """

    def __init__(
        self, episodes: Sequence[Episode], *, gamma: float = 1.0, by_turn: bool = True
    ) -> None:
        """With `by_turn` a turn's index is part of its state, which unrolls every cycle."""
        self.gamma, self._by_turn = gamma, by_turn
        # A state key does not say how many tokens are left. So if an episode ran out of tokens, no
        # states merge, and a wordy turn gets the blame.
        self._merges = not any(e.last.reason in ("context", "episode_tokens") for e in episodes)
        self.turns = [*dict.fromkeys(turn for e in episodes for turn in e.last.lineage())]
        self.hindsight = _hindsight(self.turns)
        """The hindsight forks, each of which starts a layer. See the module's docstring."""
        self.weights: dict[Turn, float] = {}
        """How many episodes each turn stands for: siblings share the weight of their parent."""
        self.returns: dict[Turn, float] = {}
        """Each turn's mean return by its own descendants alone, with nothing merged."""
        self.values: dict[State, float] = {}
        self._depths: dict[State, int] = {}
        self._sources: dict[Turn, State] = {}
        self._targets: dict[Turn, State] = {}
        self._edges: defaultdict[State, list[Turn]] = defaultdict(list)
        self._cycles: dict[State, tuple[dict[State, int], Any]] = {}
        self._link()
        self._weigh()
        self._back_up()

    def worth(self, turn: Turn) -> float:
        """A turn's reward plus the discounted value of the state that it led to."""
        return turn.reward + (0.0 if turn.done else self.gamma * self.values[self._targets[turn]])

    def rivals(self, turn: Turn) -> list[Turn]:
        """The turns that other episodes took from the same state as this turn."""
        state = self._sources[turn]
        rivals = [rival for rival in self._edges[state] if rival is not turn]
        if state not in self._cycles:
            return rivals
        own = set(turn.lineage())
        return [rival for rival in rivals if rival not in own and turn not in rival.lineage()]

    def totals(self, rivals: list[Turn]) -> tuple[float, float]:
        """The rivals' weighted sum of worth, and their total weight.

        The quotient of the two is the value of their state, as estimated from these rivals alone.
        """
        earned, weight = self._totals(rivals)
        if not rivals:
            return earned, weight
        state = self._sources[rivals[0]]
        if state not in self._cycles:
            return earned, weight
        # In a cycle, a rival that comes back to this state would be worth a share of every turn
        # from here. So count only what it earns until it comes back, and weigh it by the chance
        # that it stays away.
        back = sum(self.weights[rival] * self._chance_back(rival) for rival in rivals)
        return earned - back * self.values[state], weight - back

    def spread(self, turn: Turn) -> float:
        """The highest minus the lowest worth of this graph's turns from the state of `turn`.

        `turn` must belong to an episode without hindsight forks, and need not be in the graph.
        """
        state = self._state(turn, None, len(turn.lineage()))
        worths = [self.worth(each) for each in self._edges.get(state, ())]
        return max(worths) - min(worths) if worths else 0.0

    def _state(self, turn: Turn, layer: Hashable, depth: int) -> State:
        index = depth if self._by_turn else 0
        if self._merges and turn.state_key:
            return layer, turn.state_key, index
        # Without a key, a state is identified only by the turn that led to it.
        return layer, turn.parent, index

    def _link(self) -> None:
        layers: dict[Turn | None, Hashable] = {None: None}
        depths: dict[Turn | None, int] = {None: 0}
        for turn in self.turns:
            depths[turn] = depths[turn.parent] + 1
            starts_layer = turn in self.hindsight
            if starts_layer:
                layers[turn] = (turn.parent, turn.reuses, turn.reused)
            else:
                layers[turn] = layers[turn.parent]
            state = self._state(turn, layers[turn], depths[turn])
            if starts_layer and turn.reuses:
                # The middle of an action is no state that a later turn could come back to.
                state = (state, "inside")
            self._sources[turn] = state
            self._edges[state].append(turn)
            self._depths[state] = depths[turn]
            if turn.parent and not starts_layer:
                self._targets[turn.parent] = state

    def _weigh(self) -> None:
        every = Counter(turn.parent for turn in self.turns)
        fair = Counter(turn.parent for turn in self.turns if turn not in self.hindsight)
        for turn in self.turns:
            if turn.parent:
                siblings = every if turn in self.hindsight else fair
                self.weights[turn] = self.weights[turn.parent] / siblings[turn.parent]
            else:
                self.weights[turn] = 1
            self.returns[turn] = turn.reward
        for turn in reversed(self.turns):
            if turn.parent and turn not in self.hindsight:
                self.returns[turn.parent] += self.gamma * self.returns[turn] / fair[turn.parent]

    def _back_up(self) -> None:
        if self._by_turn:  # there are no cycles, and the latest turns' states come first
            for state in sorted(self._edges, key=self._depths.__getitem__, reverse=True):
                earned, weight = self._totals(self._edges[state])
                self.values[state] = earned / weight
        else:
            self._back_up_through_cycles()

    def _back_up_through_cycles(self) -> None:
        import networkx as nx

        graph: nx.DiGraph[Any] = nx.DiGraph()
        graph.add_nodes_from(self._edges)
        graph.add_edges_from((self._sources[turn], state) for turn, state in self._targets.items())
        acyclic = nx.condensation(graph)
        for number in reversed([*nx.topological_sort(acyclic)]):
            component = acyclic.nodes[number]["members"]
            state, *others = component
            if others or graph.has_edge(state, state):
                self._solve([each for each in self._edges if each in component])
            else:
                earned, weight = self._totals(self._edges[state])
                self.values[state] = earned / weight

    def _solve(self, states: list[State]) -> None:
        """Find the values of states that form cycles, by solving a linear system.

        Every episode ends, so there is a way out of each cycle, and the system is not singular.
        """
        places = {state: place for place, state in enumerate(states)}
        moves, earned = np.zeros((len(states), len(states))), np.zeros(len(states))
        for state, place in places.items():
            total = sum(self.weights[turn] for turn in self._edges[state])
            for turn in self._edges[state]:
                share = self.weights[turn] / total
                stays = not turn.done and self._targets[turn] in places
                earned[place] += share * (turn.reward if stays else self.worth(turn))
                if stays:
                    moves[place, places[self._targets[turn]]] += share * self.gamma
        visits = np.linalg.inv(np.eye(len(states)) - moves)
        self.values.update(zip(states, (visits @ earned).tolist(), strict=True))
        self._cycles.update(dict.fromkeys(states, (places, visits)))

    def _chance_back(self, turn: Turn) -> float:
        """The discounted chance of returning, after this turn, to the state it was taken from."""
        places, visits = self._cycles[self._sources[turn]]
        if turn.done or self._targets[turn] not in places:
            return 0.0
        here = places[self._sources[turn]]
        return float(self.gamma * visits[places[self._targets[turn]], here] / visits[here, here])

    def _totals(self, turns: list[Turn]) -> tuple[float, float]:
        earned = sum(self.weights[turn] * self.worth(turn) for turn in turns)
        return earned, sum(self.weights[turn] for turn in turns)


def _hindsight(turns: list[Turn]) -> set[Turn]:
    """The forks that may depend on how the episode that they left went on: those not `blind`.

    A fork inside an action is never blind, since where it forks depends on what that action was.
    Forks are not counted if no other kind of turn is left after their parent.
    """
    forks = {turn for turn in turns if turn.is_fork and (turn.reuses or not turn.blind)}
    continued = {turn.parent for turn in turns if turn not in forks}
    return {turn for turn in forks if turn.parent in continued}
