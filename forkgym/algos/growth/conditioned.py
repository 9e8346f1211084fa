"""RC-GRPO (arXiv 2602.03025): the prompt ends with a cue that asks for a good or a bad episode."""

import random
from collections.abc import Sequence
from typing import ClassVar, Self

from pydantic import Field, model_validator

from forkgym.core.concurrency import gather
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree


class _Cued(Settings):
    """The settings that RC-GRPO's supervised stage and its RL stage share."""

    forks: ClassVar[bool] = False

    cue: str = Field("<|high_reward|>", min_length=1)
    """The text that asks for a good episode. Validation and evaluations of the run use it too."""
    low_cue: str = Field("<|low_reward|>", min_length=1)
    """The text that asks for a bad episode."""
    high_share: float = Field(0.5, gt=0, lt=1)
    """The expected share of episodes that get `cue`. The others get `low_cue`."""

    @model_validator(mode="after")
    def _cues_differ(self) -> Self:
        if self.cue == self.low_cue:
            raise ValueError("the two cues must differ")
        return self


class Labelled(_Cued):
    """RC-GRPO's warm start gives successful and failed demonstrations, each under its cue."""

    needs: ClassVar[tuple[str, ...]] = ("demonstrations", "failures")

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        rng = random.Random(rollouts.plant(tasks[0]).seed)
        # Rounded up or down at random, so that the expected share is exactly `high_share`.
        good = int(len(tasks) * self.high_share + rng.random())
        return [
            *await rollouts.demonstrations(good, cue=self.cue),
            *await rollouts.demonstrations(len(tasks) - good, failed=True, cue=self.low_cue),
        ]


class RewardConditioned(_Cued):
    """RC-GRPO plays each episode of a group under a random cue, so that their rewards differ."""

    steers_turns: ClassVar[bool] = True

    episodes: int = Field(8, ge=2)

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        roots = [rollouts.plant(task) for task in tasks]
        await gather(self._play(rollouts, root, cue) for root in roots for cue in self._cues(root))
        return [root.tree for root in roots]

    def _cues(self, root: Node) -> list[str]:
        weights = (self.high_share, 1 - self.high_share)
        return random.Random(root.seed).choices((self.cue, self.low_cue), weights, k=self.episodes)

    async def _play(self, rollouts: Rollouts, root: Node, cue: str) -> None:
        async with rollouts.branch(root) as branch:
            if not branch.done:
                await branch.commit(await branch.sample(cue=cue))
            await branch.finish()
