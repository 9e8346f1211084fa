"""MRT's growth rule, which finds out after each turn what stopping there would earn."""

import statistics

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder, without_errors
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Node

STOPPING_REWARD = "stopping_reward"
"""The key of the mean reward for stopping after a turn, in `Turn.marks`. In `Tree.meta`, the key
of the reward for answering before any turn."""


class MRTGrowth(PerTask):
    """MRT (arXiv 2503.07572) plays flat episodes, and has forks answer at once after each turn."""

    episodes: int = Field(8, ge=2)
    conclusions: int = Field(2, ge=1)
    """How many forks answer at each point. Each is one reply."""
    instruction: str = Field(
        "Stop here, and give your final answer now, from what you know so far.", min_length=1
    )

    async def grow(self, builder: TreeBuilder) -> None:
        # Episodes come first, so that a token budget is not spent on conclusions alone.
        episodes = without_errors(await builder.start(self.episodes))
        turns = [turn for episode in episodes for turn in episode.turns[:-1]]
        if not turns:
            return  # an episode of one turn has no progress but its outcome
        # Every episode's first turn is compared with the root, so the root gets more conclusions.
        at_root = self._stopping_reward(builder, builder.root, len(episodes))
        after_turns = [self._stopping_reward(builder, builder.nodes[turn], 1) for turn in turns]
        rewards = await gather([at_root, *after_turns])
        places = [builder.tree.meta, *(turn.marks for turn in turns)]
        for place, reward in zip(places, rewards, strict=True):
            if reward is not None:
                place[STOPPING_REWARD] = reward

    async def _stopping_reward(self, builder: TreeBuilder, node: Node, times: int) -> float | None:
        rewards = await gather(
            builder.rollouts.conclude(node, self.instruction, number=number)
            for number in range(times * self.conclusions)
        )
        graded = [reward for reward in rewards if reward is not None]
        return statistics.fmean(graded) if graded else None
