"""The shaper `frugal`, which favours the successes that needed the fewest calls."""

from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from forkgym.algos.shaping.bonuses.bonus import Bonus, Earnings, Fade
from forkgym.core.tree import Episode, Tree, calls_made


class Frugal(Bonus):
    """After R1-Searcher++ (arXiv 2505.17005), pays a group's successes with the fewest calls.

    They are paid only if another success made more calls. A failure is never paid, so unlike a cost
    on calls this cannot teach giving up. The formula is ours.
    """

    label: ClassVar[str] = "frugal"

    weight: float = Field(0.1, gt=0)
    gate: Literal["successes", "all_succeed"] = "successes"
    fade: Fade = "abrupt"
    """By default it lasts for the whole run, since fewer calls are an aim and not a means."""

    def earnings(self, tree: Tree, episodes: Sequence[Episode]) -> list[Earnings]:
        calls = {
            episode.last: sum(len(calls_made(turn)) for turn in episode.turns)
            for episode in episodes
            if episode.solved
        }
        if len(set(calls.values())) < 2:
            return [{} for _ in episodes]
        fewest = min(calls.values())
        return [{e.last: self.weight} if calls.get(e.last) == fewest else {} for e in episodes]
