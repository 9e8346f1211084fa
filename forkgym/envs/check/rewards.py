"""Does the right reply earn the full reward, and do replies that know nothing fail to?"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from forkgym.core.messages import Message
from forkgym.core.syntax.replies import final_answer
from forkgym.core.task import Task
from forkgym.envs.check.episodes import Played, Player
from forkgym.envs.data import fields

EMPTY, ECHO, LIST = "an empty reply", "an echo of the prompt", "a list of all candidate answers"
NONSENSE = "a meaningless reply"
ADVICE = {
    EMPTY: "Compare whole answers: every text holds the empty one.",
    ECHO: "Do not search the reply for the right answer, nor let the prompt end with it.",
    LIST: "Accept one answer only: do not search the reply for the right one.",
    NONSENSE: "The score must depend on what the agent does.",
}
_NONSENSE = "Qzx vwk."
_FILLERS = ("101", "202")
_REPEATS = 4
_MAX_CANDIDATES = 20


@dataclass
class Audit:
    """Of one task."""

    winners: list[str] = field(default_factory=list)
    """The replies that earned the full reward."""
    needs_nothing: bool = False
    """The task itself says that the right thing to do is nothing."""


def known_answer(player: Player) -> str | None:
    for name in ("answer", "answers", "target", "label", "expected", "solution"):
        value = (player.task or Task()).get(name)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str | int | float):
            return fields.as_text(value, name).rpartition("####")[2].strip()
    return None


def right_answer(player: Player, solved: Played | None) -> str | None:
    if solved and solved.replies and not solved.replies[-1].tool_calls:
        return final_answer(solved.replies[-1])
    return known_answer(player)


async def answered(player: Player, probed: Played) -> Played | None:
    """Stands in for an oracle: the task's own answer, at once or after some calls, if that pays."""
    if (answer := known_answer(player)) is None:
        return None
    for calls in ([], [reply for reply in probed.replies if reply.tool_calls]):
        played = await player.replay([*calls, Message("assistant", answer)])
        if (
            played.done
            and not played.replies[-1].tool_calls
            and (played.success or played.outcomes[-1].reward > 0)
        ):
            return played
    return None


async def audit(
    player: Player, solved: Played | None, probed: Played, candidates: Sequence[str]
) -> Audit:
    async def wins(text: str, before: Sequence[Message] = ()) -> bool:
        # Said several times, for an environment that takes more than one attempt.
        played = await player.replay([*before, *[Message("assistant", text)] * _REPEATS])
        paid = solved and (solved.success or solved.outcomes[-1].reward > 0)
        return played.success or bool(solved and paid and 0 < solved.reward <= played.reward)

    right = right_answer(player, solved)
    others = [each for each in candidates if each != right][:_MAX_CANDIDATES] or [*_FILLERS]
    # In the middle: to take a reply's first or last value is to take one guess, which is fair.
    half = max(1, len(others) // 2)
    listed = [*others[:half], *([right] if right else []), *(others[half:] or others)]
    prompt = probed.outcomes[0].messages[-1].content
    replies = {
        EMPTY: [""],
        NONSENSE: [_NONSENSE],
        ECHO: [prompt] if prompt.strip() != right else [],
        LIST: [separator.join(listed) for separator in (", ", "\n", " or ")],
    }
    starts: list[Sequence[Message]] = [()]
    # A grader may pay only after some calls. But one that judges the state is right to take any
    # last reply, so this is tried only where that reply is meant to matter.
    work = solved.replies[:-1] if solved and right else []
    if work and (right == known_answer(player) or not await wins(_NONSENSE, work)):
        starts.append(work)
    result = Audit(needs_nothing=right == "" and (not solved or len(solved.replies) == 1))
    result.needs_nothing |= bool(player.task and player.task.get("do_nothing") in (True, "true"))
    for kind, texts in replies.items():
        if any([await wins(text, before) for text in texts for before in starts]):
            result.winners.append(kind)
    return result
