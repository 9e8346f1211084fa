"""Credit by the expected return under the replies' known probabilities, for a searched tree."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Literal

from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree, Turn

# The keys in `Turn.marks` that a search leaves.
CHANCE = "chance"
"""The probability of a reply, among those that were played at its state."""
STATE = "state"
"""A number that the turns of one depth share if they lead to the same state."""
BOOST = "boost"
"""For how many states like its own a turn stands, where others were left outside the beam."""

_LEAST_SUCCESS = 0.01
"""The chance of success below which a task's weight grows no further."""


class Expectation(Settings):
    """Computes the policy gradient on the tree as if it were the whole environment.

    A reply's advantage is its expected return less that of its state, and its weight is the chance
    that the policy reaches that state and gives that reply. In a tree without a search's marks,
    siblings count as equally likely.
    """

    objective: Literal["return", "log"] = "log"
    """`return` raises the expected return. `log` raises its logarithm, counted from the task's
    worst episode, so that a task which is seldom solved weighs as much as one that often is."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        return [path for group, tree in enumerate(trees) for path in self._paths(tree, group)]

    def _paths(self, tree: Tree, group: int) -> list[Path]:
        model = _Model(tree)
        if None not in model.values:
            return []
        scale = 1.0 if self.objective == "return" else _log_scale(tree, model.values[None])
        paths = []
        for turn, weight in model.weights().items():
            # Rounded, or Adam would blow the rounding error of equal values up to a full step.
            advantage = round(model.worths[turn] - model.values[turn.parent], 10)
            if turn.message is not None:
                paths.append(Path.per_turn([turn], [scale * advantage], weight=weight, group=group))
        return paths


def _log_scale(tree: Tree, value: float) -> float:
    """The slope of the logarithm at a task's expected return, counted from its worst episode."""
    rewards = [episode.reward for episode in tree.kept()]
    spread = max(rewards) - min(rewards)
    if not spread:
        return 1.0  # ways that merged may still differ in what they earned before
    return 1 / max(value - min(rewards), _LEAST_SUCCESS * spread)


class _Model:
    """A tree as a Markov chain, in which a state is named by the turn that it was searched from."""

    def __init__(self, tree: Tree) -> None:
        self.levels = _levels(tree)
        self.worths: dict[Turn, float] = {}
        """Each turn's reward and all that is expected after it."""
        self.values: dict[Turn | None, float] = {}
        """The expected return from the state after a turn, or from the root."""
        self.chances: dict[Turn, float] = {}
        for level in reversed(self.levels):
            self._find_worths(level)
            self._find_values(level)

    def _find_worths(self, level: list[Turn]) -> None:
        followed = {_state_after(turn): turn for turn in level if turn in self.values}
        # A state outside the beam is taken to be like the others, and those in it make up the rest.
        usual = sum(self.values[turn] for turn in followed.values()) / max(1, len(followed))
        for turn in level:
            if turn.done:
                self.worths[turn] = turn.reward
            elif (searched := followed.get(_state_after(turn))) is not None:
                surplus = self.values[searched] - usual
                self.worths[turn] = turn.reward + usual + searched.marks.get(BOOST, 1.0) * surplus
            elif followed and STATE in turn.marks:
                self.worths[turn] = turn.reward + usual

    def _find_values(self, level: list[Turn]) -> None:
        siblings: defaultdict[Turn | None, list[Turn]] = defaultdict(list)
        for turn in level:
            if turn in self.worths:
                siblings[turn.parent].append(turn)
        for parent, turns in siblings.items():
            total = sum(turn.marks.get(CHANCE, 1.0) for turn in turns)
            self.chances |= {turn: turn.marks.get(CHANCE, 1.0) / total for turn in turns}
            self.values[parent] = sum(self.chances[turn] * self.worths[turn] for turn in turns)

    def weights(self) -> dict[Turn, float]:
        """For each turn whose worth is known, the chance that an episode takes it."""
        weights: dict[Turn, float] = {}
        masses: dict[Turn | None, float] = {None: 1.0}
        for level in self.levels:
            arriving: defaultdict[Hashable, float] = defaultdict(float)
            for turn in level:
                if turn in self.chances and masses.get(turn.parent):
                    weights[turn] = masses[turn.parent] * self.chances[turn]
                    arriving[_state_after(turn)] += weights[turn]
            masses = {
                turn: arriving[_state_after(turn)] * turn.marks.get(BOOST, 1.0) for turn in level
            }
        return weights


def _levels(tree: Tree) -> list[list[Turn]]:
    """The turns at each depth, without reflections, errors, and all that was dropped."""
    levels = []
    level = [turn for turn in tree.roots if turn.kind != "reflection"]
    while level := [turn for turn in level if turn.error is None and not turn.dropped]:
        levels.append(level)
        level = [child for turn in level for child in turn.children]
    return levels


def _state_after(turn: Turn) -> Hashable:
    state: Hashable = turn.marks.get(STATE, turn)
    return state
