"""PPPO's growth rule, which plays further continuations of each episode's opening."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Self

from pydantic import Field, PrivateAttr, model_validator

from forkgym.algos.growth.builder import (
    PerTask,
    Position,
    TreeBuilder,
    without_errors,
)
from forkgym.core.concurrency import gather
from forkgym.core.tree import Episode

PREFIX_TOKENS = "prefix_tokens"
"""The key in the marks of an episode's leaf that says how many action tokens its prefix has."""
CONTINUES = "continues_prefix"
"""The key in the marks of a continuation's leaf. It holds the rank of the episode's first turn."""


class PPPOGrowth(PerTask):
    """PPPO (arXiv 2512.15274) forks each episode several times where its prefix ends.

    The prefix is a share of the episode's action tokens, which grows whenever validation stalls.
    """

    episodes: int = Field(8, ge=2)
    continuations: int = Field(8, ge=1)
    """The forks at the end of each episode's prefix."""
    share: float = Field(0.15, gt=0, le=1)
    """The prefix's share of an episode at first."""
    share_step: float = Field(0.05, ge=0)
    """What the share gains at each validation whose mean reward is no new best."""
    max_share: float = Field(0.35, gt=0, le=1)

    _stalls: int = PrivateAttr(0)

    @model_validator(mode="after")
    def _share_fits(self) -> Self:
        if self.share > self.max_share:
            raise ValueError("share cannot be more than max_share")
        return self

    def observe_validations(self, rows: Sequence[Mapping[str, Any]]) -> None:
        best, self._stalls = -math.inf, 0
        for row in rows:
            if row["mean_reward"] is None:
                continue
            if row["mean_reward"] <= best:
                self._stalls += 1
            best = max(best, row["mean_reward"])

    @property
    def current_share(self) -> float:
        return min(self.share + self._stalls * self.share_step, self.max_share)

    async def grow(self, builder: TreeBuilder) -> None:
        share = builder.tree.meta["prefix_share"] = round(self.current_share, 9)
        episodes = without_errors(await builder.start(self.episodes))
        await gather(self._continue(builder, episode, share) for episode in episodes)

    async def _continue(self, builder: TreeBuilder, episode: Episode, share: float) -> None:
        positions = [Position(t, k) for t in episode.turns for k in range(t.action_length)]
        length = math.ceil(round(share * len(positions), 9))
        episode.last.marks[PREFIX_TOKENS] = length
        if length == len(positions):
            return  # the prefix is the whole episode
        # These forks are not blind, since where the prefix ends depends on the episode's length.
        for fork in await builder.fork([positions[length]] * self.continuations, "prefix"):
            fork.last.marks[CONTINUES] = episode.turns[0].rank
