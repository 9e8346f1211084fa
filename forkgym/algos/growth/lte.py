"""LTE: where a whole group fails, the model tries again with its own wrong answers as a hint."""

from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder, without_errors
from forkgym.core.concurrency import gather
from forkgym.core.messages import Message
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import final_answer, write_reply
from forkgym.core.tree import CUT_OFF, Episode

_LONGEST_ENDING = 200


class LTEGrowth(PerTask):
    """LTE (arXiv 2510.26109) retries a group without a success, hinted with how its episodes ended.

    The hinted successes replace up to half of the failures, as copies without the hint.
    """

    steers_turns: ClassVar[bool] = True

    episodes: int = Field(8, ge=2)

    @property
    def forks(self) -> bool:
        return False

    async def grow(self, builder: TreeBuilder) -> None:
        group = without_errors(await builder.start(self.episodes, save=False))
        group = [episode for episode in group if episode.turns]
        if not group or any(episode.solved for episode in group):
            return
        hint = [Message("user", hint_from(group))]
        tries = await gather(builder.play(None, "hinted", advice=hint) for _ in group)
        failures = sorted(group, key=lambda episode: episode.reward)[: len(group) // 2]
        for episode in filter(None, tries):
            if episode.solved and failures:
                builder.rollouts.add_unadvised(builder.tree, episode, group[0].turns[0])
                failures.pop(0).last.dropped = "replaced by a hinted success"
            else:
                episode.last.dropped = "hinted"


def hint_from(failures: list[Episode]) -> str:
    """A hint that lists the distinct answers, or last calls, of failed episodes."""
    endings = []
    for episode in failures:
        reply = episode.turns[-1].message
        if reply is None or episode.last.reason in CUT_OFF:
            continue
        said = write_reply(reply, PYTHON_CALLS) if reply.tool_calls else final_answer(reply)
        endings.append(f"- {said[-_LONGEST_ENDING:]}")
    lines = []
    if endings:
        lines = ["Earlier tries ended as follows, and were wrong:", *dict.fromkeys(endings)]
    if len(endings) < len(failures):
        lines.append("Earlier tries ran out of room, so be brief.")
    return "\n".join(lines)
