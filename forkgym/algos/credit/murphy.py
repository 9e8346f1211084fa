"""MURPHY's credit rule, for attempts that are revised after feedback."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

from pydantic import Field

from forkgym.algos.credit.baselines import standardized
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree, Turn


class MURPHY(Settings):
    """MURPHY (arXiv 2511.07833) credits an attempt with its own reward and its revisions'.

    An attempt is one turn. Its worth is standardised among its siblings. Turns below the deepest
    group of attempts share the advantage of the attempt that they follow.
    """

    rule: Literal["max", "mean"] = "max"
    """How an attempt's worth includes its revisions'. `max` takes the highest of them and its own
    reward. `mean` adds `gamma` times their mean to its reward, and divides by the number of levels
    from it to the deepest group."""
    gamma: float = Field(0.9, ge=0, le=1)
    """The discount on revisions, which only the `mean` rule uses."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        return [path for group, tree in enumerate(trees) for path in self._paths(tree, group)]

    def _paths(self, tree: Tree, group: int) -> list[Path]:
        forks = (len(turn.lineage()) for turn in tree.turns() if turn.is_fork)
        depth = tree.meta.get("depth") or max(forks, default=1)
        worth = attempt_rewards(tree, depth)
        siblings: defaultdict[Turn | None, list[Turn]] = defaultdict(list)
        for turn in worth:
            if not any(each.dropped for each in turn.lineage()):
                siblings[turn.parent].append(turn)
        for parent in sorted(filter(None, siblings), key=lambda turn: -len(turn.lineage())):
            later = [worth[turn] for turn in siblings[parent]]
            if self.rule == "max":
                worth[parent] = max(worth[parent], *later)
            else:
                left = depth - len(parent.lineage()) + 1
                worth[parent] = (worth[parent] + self.gamma * statistics.mean(later)) / left
        # An attempt of the deepest group is trained together with the turns that follow it.
        tails: dict[Turn, list[Turn]] = {}
        for episode in tree.kept():
            if len(episode.turns) > depth:
                tail = episode.turns[depth - 1 :]
                tails[tail[0]] = tail
        paths = []
        for turns in siblings.values():
            scores = standardized([worth[turn] for turn in turns]) if len(turns) > 1 else [0.0]
            for turn, score in zip(turns, scores, strict=True):
                own = tails.get(turn, [turn])
                paths.append(Path.per_turn(own, [score] * len(own), group=group))
        return paths


def attempt_rewards(tree: Tree, depth: int) -> dict[Turn, float]:
    """Each attempt's score: the reward that its episode has earned up to and including it.

    Environments pay an attempt its gain over the one before, so this sum is the attempt's own
    score. An attempt at the last `depth` also gets the rewards of all later turns.
    """
    earned: dict[Turn, list[float]] = {}
    for episode in tree.scored():
        for t, turn in enumerate(episode.turns[:depth], 1):
            counted = episode.turns if t == depth else episode.turns[:t]
            earned.setdefault(turn, []).append(sum(each.reward for each in counted))
    return {turn: statistics.mean(sums) for turn, sums in earned.items()}
