"""Check that the right reply earns the full reward, and that useless replies do not."""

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
    """The result of trying useless replies on one task."""

    winners: list[str] = field(default_factory=list)
    """The kinds of reply, such as `EMPTY`, that earned the full reward."""
    needs_nothing: bool = False
    """Whether the task itself says that the right thing to do is nothing."""


def known_answer(player: Player) -> str | None:
    """The answer that the task holds in a field such as `answer` or `target`, if any."""
    for name in ("answer", "answers", "target", "label", "expected", "solution"):
        value = (player.task or Task()).get(name)
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, str | int | float):
            return fields.as_text(value, name).rpartition("####")[2].strip()
    return None


def right_answer(player: Player, solved: Played | None) -> str | None:
    """The final answer of the solved episode, or else the answer that the task holds."""
    if solved and solved.replies and not solved.replies[-1].tool_calls:
        return final_answer(solved.replies[-1])
    return known_answer(player)


async def answered(player: Player, probed: Played) -> Played | None:
    """Stand in for an oracle by giving the task's own answer, at once or after the probe's calls.

    Returns the first of those episodes in which the answer is rewarded, or None.
    """
    if (answer := known_answer(player)) is None:
        return None
    for calls in ([], [reply for reply in probed.replies if reply.tool_calls]):
        played = await player.replay([*calls, Message("assistant", answer)])
        ended_on_answer = played.done and not played.replies[-1].tool_calls
        if ended_on_answer and _is_paid(played):
            return played
    return None


def _is_paid(played: Played) -> bool:
    """Whether an episode succeeded, or its last step earned a positive reward."""
    return played.success or played.outcomes[-1].reward > 0


async def audit(
    player: Player, solved: Played | None, probed: Played, candidates: Sequence[str]
) -> Audit:
    """Try each kind of useless reply on one task, and list the kinds that earn the full reward."""

    async def wins(text: str, before: Sequence[Message] = ()) -> bool:
        # The reply is repeated, for an environment that takes more than one attempt.
        played = await player.replay([*before, *[Message("assistant", text)] * _REPEATS])
        if played.success:
            return True
        if solved is None or not _is_paid(solved):
            return False
        return 0 < solved.reward <= played.reward

    right = right_answer(player, solved)
    others = [each for each in candidates if each != right][:_MAX_CANDIDATES] or [*_FILLERS]
    # The right answer goes in the middle. A grader that takes a reply's first or last value allows
    # only one guess, which is fair.
    half = max(1, len(others) // 2)
    listed = others[:half]
    if right:
        listed.append(right)
    listed += others[half:] or others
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
    solved_by_silence = right == "" and (not solved or len(solved.replies) == 1)
    marked = bool(player.task and player.task.get("do_nothing") in (True, "true"))
    result = Audit(needs_nothing=solved_by_silence or marked)
    for kind, texts in replies.items():
        if any([await wins(text, before) for text in texts for before in starts]):
            result.winners.append(kind)
    return result
