"""MInTRL: a guide reviews some of an episode's turns, corrects a few, and hands back."""

from typing import Any, ClassVar

from pydantic import Field

from forkgym.algos.growth import guided
from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.core.concurrency import gather
from forkgym.core.messages import Message
from forkgym.core.protocols import Branch
from forkgym.core.syntax.replies import final_answer
from forkgym.core.task import Task
from forkgym.core.tree import NO_HELP, Episode, Turn


class MInTRLGrowth(PerTask):
    """MInTRL lets a judge replace short wrong parts of an episode that is otherwise the policy's.

    In ours the judge is the run's guide. At a reviewed turn it replies too, and its reply is played
    if it makes other calls, or gives another answer, than the policy's.
    """

    needs: ClassVar[tuple[str, ...]] = ("guide",)
    forks: ClassVar[bool] = False
    steers_turns: ClassVar[bool] = True

    episodes: int = Field(4, ge=1)
    """The episodes that the policy plays alone. Only these are reported."""
    reviewed: int = Field(4, ge=1)
    """The further episodes that the guide reviews."""
    every: int = Field(2, ge=1)
    """One turn in so many is reviewed. The episodes begin at different turns, to cover them all."""
    corrections: int = Field(2, ge=1)
    """The most turns of an episode that are replaced."""

    async def grow(self, builder: TreeBuilder) -> None:
        start = builder.rng.randrange(self.every)
        plain = [builder.play(None) for _ in range(self.episodes)]
        reviewed = [self._play(builder, (start + n) % self.every) for n in range(self.reviewed)]
        played = [episode for episode in await gather([*plain, *reviewed]) if episode]
        corrected = [episode for episode in played if episode.guided]
        if not corrected and not any(episode.solved for episode in played):
            builder.tree.meta[NO_HELP] = "The guide has corrected no turn of the failed episodes."
        for episode in corrected:
            guided.train_if_it_shows_its_work(episode, builder.tree)

    async def _play(self, builder: TreeBuilder, first: int) -> Episode | None:
        """Play an episode whose reviews begin at the turn with the index `first`."""
        async with builder.rollouts.branch(builder.root, "reviewed", tries=2) as branch:
            index = corrections = 0
            while not branch.done:
                draft = await branch.sample()
                is_due = index % self.every == first and corrections < self.corrections
                if is_due and await _corrects(branch, draft, builder.tree.task):
                    corrections += 1
                else:
                    await branch.commit(draft)
                index += 1
            last = branch.last
        return Episode.ending_at(last) if last else None


async def _corrects(branch: Branch, draft: Turn, task: Task) -> bool:
    """Play the guide's reply in place of a draft that does something else, and say if it was."""
    if draft.message is None:  # an outage or a full context, which is no reply to correct
        return False
    replies = await branch.suggest("guide")
    if not replies or guided.gives_away(replies[0], task, draft):
        return False
    if not draft.truncated and _action(replies[0]) == _action(draft.message):
        return False
    return await branch.take(replies[0], "guide") is not None


def _action(reply: Message) -> list[tuple[str, dict[str, Any]]] | str:
    """What a reply does, whatever its wording: its calls, or else its answer."""
    return [(call.name, call.arguments) for call in reply.tool_calls] or final_answer(reply)
