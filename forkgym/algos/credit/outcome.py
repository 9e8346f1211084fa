"""GRPO and RLOO, which give one advantage to a whole episode, from its total reward."""

from collections.abc import Callable, Sequence
from functools import partial

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, leave_one_out, standardized
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class GRPO(Settings):
    """GRPO (arXiv 2402.03300) standardises each episode's reward among its task's episodes."""

    divide_by_std: bool = True
    """Whether to divide by the group's deviation. Dr. GRPO (arXiv 2503.20783) turns this off."""
    eps: float = Field(1e-6, gt=0)
    train_inherited: bool = True
    """Whether a fork also trains the tokens that it took over from the episode that it left. CURE
    turns this off, so that a fork's prefix counts as its prompt."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        compare = partial(standardized, divide=self.divide_by_std, eps=self.eps)
        return _paths(trees, compare, inherited=self.train_inherited)


class RLOO(Settings):
    """RLOO (arXiv 2402.14740) subtracts from a reward the mean of the task's other episodes."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        return _paths(trees, leave_one_out)


def _paths(
    trees: Sequence[Tree], compare: Callable[[list[float]], list[float]], *, inherited: bool = True
) -> list[Path]:
    paths = []
    for group, tree in enumerate(trees):
        episodes = comparable(tree)
        advantages = compare([episode.reward for episode in episodes])
        for episode, advantage in zip(episodes, advantages, strict=True):
            path = Path.per_episode(episode, advantage, group=group)
            paths.append(path if inherited else path.after(episode.inherited))
    return paths
