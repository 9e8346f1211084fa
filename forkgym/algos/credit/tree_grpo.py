"""Tree-GRPO's credit rule, which compares an episode within its chain's tree and its task."""

from collections import defaultdict
from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree, Turn


class TreeGRPO(Settings):
    """Tree-GRPO (arXiv 2509.21240) sums an episode's intra-tree and inter-tree advantages.

    The first is its reward standardised among one chain and that chain's forks. The second is its
    reward standardised among all of the task's episodes.
    """

    eps: float = Field(1e-6, gt=0)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = comparable(tree)
            advantages = standardized([episode.reward for episode in episodes], eps=self.eps)
            chains = defaultdict(list)
            for i, episode in enumerate(episodes):
                chains[_chain(episode)].append(i)
            # As in the authors' code, a chain's only episode keeps its raw reward. That applies
            # only where the growth rule meant the chain to have one, and no error or budget cut it
            # down.
            is_meant = all("chain" in e.last.marks for e in episodes) and not _had_mishaps(tree)
            for members in chains.values():
                if len(members) == 1 and not is_meant:
                    continue
                within = standardized([episodes[i].reward for i in members], eps=self.eps)
                for i, advantage in zip(members, within, strict=True):
                    advantages[i] += advantage
            pairs = zip(episodes, advantages, strict=True)
            paths += [Path.per_episode(episode, a, group=group) for episode, a in pairs]
        return paths


def _had_mishaps(tree: Tree) -> bool:
    return "unplayed" in tree.meta or any(turn.error for turn in tree.turns())


def _chain(episode: Episode) -> object:
    """Identify the chain that an episode belongs to, by its `chain` mark or else its first turn.

    The mark is needed since a fork at the very start is a root of its own.
    """
    root: Turn = episode.last.lineage()[0]
    while root.reuses:
        root = root.reuses
    return episode.last.marks.get("chain", root)
