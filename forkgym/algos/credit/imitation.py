"""Credit that compares nothing: episodes are imitated, or left to a teacher."""

from collections.abc import Sequence

from pydantic import Field

from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Tree


class Imitate(Settings):
    """Gives every token of every demonstration an advantage of 1, for supervised learning."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        return _all(trees, 1.0)


class NoCredit(Settings):
    """Gives every token an advantage of 0, for runs whose only signal is a teacher's."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        return _all(trees, 0.0)


class Best(Settings):
    """Expert iteration gives each task's best episodes an advantage of 1, and omits the others."""

    keep: int = Field(1, ge=1)
    """The most episodes of a task to train on."""
    min_reward: float | None = None
    """The least total reward of a kept episode. By default the episode must be a success."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            good = (episode for episode in tree.kept() if episode.is_good(self.min_reward))
            best = sorted(good, key=lambda episode: -episode.reward)[: self.keep]
            paths += [Path.per_episode(episode, 1.0, group=group) for episode in best]
        return paths


def _all(trees: Sequence[Tree], advantage: float) -> list[Path]:
    return [
        Path.per_episode(episode, advantage, group=group)
        for group, tree in enumerate(trees)
        for episode in tree.kept()
    ]
