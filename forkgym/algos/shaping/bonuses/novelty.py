"""The base of the bonuses that pay a turn for reaching something new."""

from collections.abc import Mapping, Sequence

from pydantic import Field

from forkgym.algos.shaping.bonuses.bonus import Bonus, Earnings, is_payable
from forkgym.core.messages import observation_text
from forkgym.core.task import digest
from forkgym.core.tree import Episode, Tree, Turn


class NoveltyBonus(Bonus):
    """Pays each discovery `weight` times its novelty.

    A discovery is a turn that leads to a state in which its episode has not been before. A turn
    with a failed call is none, since errors are easy to vary. Nor is an episode's last turn, or
    giving up in new words would pay.
    """

    weight: float = Field(0.05, gt=0)
    cap: float = Field(0.25, gt=0)
    """The most that an episode earns. Where one would earn more, its whole group is scaled down, so
    that wandering for many turns never pays as well as a success."""

    def state_after(self, turn: Turn) -> str:
        """A key for the state that a turn led to. By default it stands for the observation."""
        return digest(observation_text(turn.observation))

    def state_before(self, turn: Turn) -> str:
        """A key for the state in which a turn was taken, to compare with `state_after`."""
        return self.state_after(turn.parent) if turn.parent else ""

    def visit(self, tree: Tree, discoveries: Sequence[Sequence[Turn]]) -> Mapping[Turn, float]:
        """Say how new each discovery is, and remember it unless the tree is a replayed one.

        Args:
            tree: The group's tree.
            discoveries: Each episode's discoveries, in order.

        Returns:
            The novelty of each discovery, where about 1 means never seen before.
        """
        raise NotImplementedError

    def earnings(self, tree: Tree, episodes: Sequence[Episode]) -> list[Earnings]:
        discoveries = [self._discoveries(episode) for episode in episodes]
        novelty = self.visit(tree, discoveries)
        most = max((sum(novelty[turn] for turn in own) for own in discoveries), default=0.0)
        scale = min(self.weight, self.cap / most) if most else 0.0
        return [{turn: scale * novelty[turn] for turn in own} for own in discoveries]

    def _discoveries(self, episode: Episode) -> list[Turn]:
        visited = {self.state_before(turn) for turn in episode.turns[:1]}
        found = []
        for turn in episode.turns:
            state = self.state_after(turn)
            if state not in visited and is_payable(turn) and not turn.done:
                found.append(turn)
            visited.add(state)
        return found


def distinct(discoveries: Sequence[Sequence[Turn]]) -> list[Turn]:
    """A group's discoveries, with a turn that several forks share only once."""
    return [*dict.fromkeys(turn for own in discoveries for turn in own)]
