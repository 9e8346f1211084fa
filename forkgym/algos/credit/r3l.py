"""R3L's credit rule, which amplifies positive advantages among attempts and their retries."""

from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.credit.baselines import comparable, standardized
from forkgym.core.batch import Path
from forkgym.core.settings import Settings
from forkgym.core.tree import Episode, Tree


class R3L(Settings):
    """R3L (shiweijiezero/R3L) gives a success 1, and any other episode its reward minus the mean.

    That difference is multiplied by `amplification` if it is positive. Turns before the pivot,
    where a retry left its attempt, are not trained on. A reflection or retry that the growth rule
    marked for imitation gets a further path, with an advantage of 1.
    """

    amplification: float = Field(3.0, ge=0)
    success_reward: float | None = None
    """The least total reward of a success. By default the environment says what is one."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = []
        for group, tree in enumerate(trees):
            episodes = comparable(tree)
            gaps = standardized([episode.reward for episode in episodes], divide=False)
            for episode, gap in zip(episodes, gaps, strict=True):
                path = Path.per_episode(episode, self._advantage(episode, gap), group=group)
                before = episode.turns[: episode.last.marks.get("pivot", 0)]
                paths.append(path.after(sum(len(turn.action_ids) for turn in before)))
            for episode in tree.episodes():
                if episode.last.marks.get("imitate"):
                    paths.append(
                        Path.per_episode(episode, 1.0, group=group).after(episode.inherited)
                    )
        return paths

    def _advantage(self, episode: Episode, gap: float) -> float:
        if self.success_reward is None:
            is_success = episode.solved
        else:
            is_success = episode.reward >= self.success_reward
        if is_success:
            return 1.0
        return gap * self.amplification if gap >= 0 else gap
