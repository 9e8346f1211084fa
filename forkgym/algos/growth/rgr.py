"""RGR-GRPO: a rubric gives the reward, and its unmet criteria guide another try."""

from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder, without_errors
from forkgym.core.concurrency import gather
from forkgym.core.criteria import is_judged, unmet_criteria
from forkgym.core.messages import Message
from forkgym.core.tree import NO_HELP

_ADVICE = "An earlier try fell short of these criteria. Meet them too:"


class RGRGrowth(PerTask):
    """RGR-GRPO tries a task again where no episode of its group meets every criterion.

    In ours, the retry starts from a reset, and is advised with what the best episode left unmet.
    If it earns more than that episode, its copy without the advice replaces the group's worst.
    """

    forks: ClassVar[bool] = False
    steers_turns: ClassVar[bool] = True

    episodes: int = Field(8, ge=2)
    retries: int = Field(1, ge=1)
    """The advised episodes of a group. They replace at most half of it."""

    async def grow(self, builder: TreeBuilder) -> None:
        group = without_errors(await builder.start(self.episodes, save=False))
        judged = [episode for episode in group if is_judged(episode)]
        if not judged:
            builder.tree.meta[NO_HELP] = (
                "No episode has been judged by criteria. Add the wrapper `rubric`, and see that "
                "episodes are not cut short."
            )
            return
        if not all(map(unmet_criteria, judged)):
            return
        best = max(judged, key=lambda episode: episode.reward)
        lines = [_ADVICE, *(f"- {criterion}" for criterion in unmet_criteria(best))]
        advice = [Message("user", "\n".join(lines))]
        tries = await gather(
            builder.play(None, "hinted", advice=advice) for _ in range(self.retries)
        )
        worst = sorted(group, key=lambda episode: episode.reward)[: len(group) // 2]
        for episode in filter(None, tries):
            is_graded = episode.last.error is None and is_judged(episode)
            if is_graded and episode.reward > best.reward and worst:
                builder.rollouts.add_unadvised(builder.tree, episode, best.turns[0])
                worst.pop(0).last.dropped = "replaced by a hinted episode"
            else:
                episode.last.dropped = "hinted"
