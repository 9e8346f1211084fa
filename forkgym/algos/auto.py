"""The default recipe's growth and credit rules, which choose between a search and flat groups."""

import statistics
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from pydantic import Field, PrivateAttr

from forkgym.algos.credit.expectation import Expectation, found_by_search, imitated
from forkgym.algos.credit.graph import Graph
from forkgym.algos.growth.builder import TreeBuilder
from forkgym.algos.growth.flat import Flat
from forkgym.algos.growth.guided import has_valid_call
from forkgym.algos.growth.planned import PLANNED, Plans
from forkgym.algos.growth.search import SEARCHED, SearchGrowth
from forkgym.core.batch import Path
from forkgym.core.concurrency import gather
from forkgym.core.errors import ForkError
from forkgym.core.protocols import Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import ENV, Task
from forkgym.core.tree import GUIDED, REPLAYED, UNREPEATABLE, Episode, Tree, calls_made, only_fails

_LONG_REPLY = 64
"""From this mean number of tokens on, replies seldom repeat, and imitating them is noisy."""
_RARE = 0.15
"""Under this rate of success, many groups have no success to learn from."""
_COMMON = 0.5
_STEPS_WITHOUT_A_SEARCH = 3
_HELPS = {
    "guide": "the guide",
    "plan": "the planner",
    "schemas": "calls made up from the tools' schemas",
}


@dataclass
class _Seen:
    """What a run's steps have shown so far. Checkpoints store these fields by name."""

    why_groups: str = ""
    """Why the run has changed to flat groups, or "" while it searches."""
    said: str = ""
    """The latest line that told the user of a choice."""
    easy_steps: int = 0
    """How many of the latest steps in a row had no task that needed a search."""
    is_stuck: bool = False
    """Whether the latest step had failures, and its search turned none into a success."""
    plans_succeed: bool | None = None
    """Whether every plan so far has succeeded. It is None until the planner is first needed."""


class AutoGrowth(Settings):
    """Searches for as long as that pays, and otherwise plays flat groups.

    A search needs an environment that forks and does not depend on luck. It stops at a task's first
    success, so it cannot tell better successes from worse ones.
    """

    episodes: int = Field(16, ge=2)
    """The size of a flat group."""
    search: SearchGrowth = Field(default_factory=SearchGrowth)
    planner: bool = True
    """Whether chains of look-ups are planned without the model, until a plan fails."""

    _seen: _Seen = PrivateAttr(default_factory=_Seen)

    @property
    def forks(self) -> bool:
        return False  # it suits any environment, since it forks only where that works

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        if rollouts.forks_cheaply and not self._seen.why_groups:
            builders = [TreeBuilder(task, rollouts) for task in tasks]
            plans = None
            if self.planner and self._seen.plans_succeed is not False:
                plans = Plans(rollouts, has_passed=bool(self._seen.plans_succeed))
            try:
                await gather(self._search(builder, plans) for builder in builders)
                return [builder.tree for builder in builders]
            except ForkError:
                pass  # some attribute cannot be copied, which flat groups never ask for
        return await Flat(episodes=self.episodes)(tasks, rollouts)

    async def _search(self, builder: TreeBuilder, plans: Plans | None) -> None:
        """Search, and then play the best find again from a reset, with no fork.

        If it goes otherwise, it was luck, or the forks share something outside the environment.
        Either way the tree must not be learnt from.
        """
        search = self.search
        if self._seen.is_stuck:
            search = search.model_copy(update={"thorough": True})
        await search.grow(builder, plans)
        found = found_by_search(builder.tree)
        if not found:
            return
        best = max(found, key=lambda episode: (episode.solved, episode.reward, len(episode.turns)))
        is_the_guides = all(turn.marks.get(GUIDED) == "guide" for turn in best.turns)
        if not best.forked or is_the_guides:
            return  # it was played from a reset, and not picked from many tries
        await builder.drop_if_luck(best)

    def observe(self, trees: Sequence[Tree]) -> str | None:
        """Choose for the next step. Returns a line that says what and why, if that has changed."""
        seen = self._seen
        is_easy = all(episode.solved for tree in trees for episode in tree.episodes())
        seen.easy_steps = seen.easy_steps + 1 if is_easy else 0
        seen.is_stuck = not is_easy and not any(map(_was_rescued, trees))
        if planned := [tree.meta[PLANNED] for tree in trees if PLANNED in tree.meta]:
            seen.plans_succeed = all(planned)
        # Each member of a mix by itself, or one member's successes would hide another's needs.
        for member in dict.fromkeys(tree.task.get(ENV) for tree in trees):
            own = [tree for tree in trees if tree.task.get(ENV) == member]
            seen.why_groups = seen.why_groups or _reason_for_groups(own)
        if not seen.why_groups and seen.easy_steps >= _STEPS_WITHOUT_A_SEARCH:
            seen.why_groups = "every task is solved at once, and only groups can find better ways"
        if seen.why_groups:
            line = f"Chose groups of {self.episodes} episodes, because {seen.why_groups}."
        elif seen.said:
            return None
        else:
            line = _line_for_search(trees)
        is_new, seen.said = line != seen.said, line
        return line if is_new else None

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._seen)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._seen = _Seen(**state)


class AutoCredit(Settings):
    """Credits a searched tree by `expectation`, and a flat group by `graph`."""

    search: Expectation = Field(default_factory=Expectation)
    groups: Graph = Field(default_factory=Graph)

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        new = [tree for tree in trees if REPLAYED not in tree.meta]
        if not any(SEARCHED in tree.meta for tree in new):
            return self.groups(new)  # advantages from earlier weights would need a correction
        return self.search(trees) or _made_up_calls(new)


def _was_rescued(tree: Tree) -> bool:
    """Whether a search found a success for a task that its plain episode had failed."""
    return any(episode.solved and episode.forked for episode in tree.kept())


def _reason_for_groups(trees: Sequence[Tree]) -> str:
    """Why a search does not suit the run that grew these trees, or "" if it does."""
    if not all(SEARCHED in tree.meta for tree in trees):
        return "the environment cannot be copied in the middle of an episode"
    if any(root.dropped == UNREPEATABLE for tree in trees for root in tree.roots):
        return "the same replies led to another outcome, and a search would reward luck"
    episodes = [episode for tree in trees for episode in tree.kept()]
    plain = [episode for episode in episodes if not episode.forked]
    if not plain:
        return ""
    rate = statistics.fmean(episode.solved for episode in plain)
    lengths = [turn.action_length for e in plain if e.solved for turn in e.turns]
    if rate >= _RARE and statistics.fmean(lengths) > _LONG_REPLY:
        return f"replies are long and {rate:.0%} of the episodes succeed, so groups differ enough"
    if rate >= _COMMON and len({round(e.reward, 9) for e in episodes if e.solved}) > 1:
        return f"{rate:.0%} of the episodes succeed, and some successes earn more than others"
    rewards = {round(episode.reward, 9) for episode in episodes}
    if len(rewards) > 1 and max(rewards) <= 0 and not any(e.solved for e in episodes):
        return "the rewards are costs, and there is no success to search for"
    return ""


def _line_for_search(trees: Sequence[Tree]) -> str:
    plain = [episode for tree in trees for episode in tree.unforked()]
    found = sum(any(episode.solved for episode in tree.kept()) for tree in trees)
    guides = {turn.marks.get(GUIDED) for tree in trees for e in tree.kept() for turn in e.turns}
    used = " and ".join(words for name, words in _HELPS.items() if name in guides)
    return (
        f"Chose a search{f' with {used}' if used else ''}, because the environment forks and "
        f"repeats itself. The model solved {sum(e.solved for e in plain)} of {len(trees)} tasks at "
        f"once, and the search {found}."
    )


def _made_up_calls(trees: Sequence[Tree]) -> list[Path]:
    """Teach the form of a call by made-up ones that worked, if most plain episodes have none."""
    plain = [episode for tree in trees for episode in tree.episodes() if not episode.forked]
    with_calls = sum(any(map(has_valid_call, episode.turns)) for episode in plain)
    if 2 * with_calls >= len(plain):
        return []
    paths = []
    for group, tree in enumerate(trees):
        made_up = [turn for turn in tree.roots if turn.marks.get(GUIDED) == "schemas"]
        made_up = [turn for turn in made_up if calls_made(turn)]
        ran = [turn for turn in made_up if not (only_fails(turn) or turn.error or turn.dropped)]
        worked = [turn for turn in ran if turn.reward >= 0]
        # A tool that takes any text works with all of them, and the first is the likeliest.
        firsts = {calls_made(turn)[0].name: turn for turn in reversed(worked)}.values()
        paths += [imitated(Episode.ending_at(turn), 1 / len(firsts), group) for turn in firsts]
    return paths
