"""Does the right reply earn the full reward, and do replies that know nothing fail to?"""

from collections.abc import Sequence
from dataclasses import dataclass, field

from forkgym.core.messages import Message
from forkgym.core.replies import final_answer
from forkgym.envs.check.episodes import Played, Player
from forkgym.envs.data import fields

EMPTY, ECHO, LIST = "an empty reply", "an echo of the prompt", "a list of all candidate answers"
NONSENSE = "a meaningless reply"
ADVICE = {
    EMPTY: "Compare whole answers: every text holds the empty one.",
    ECHO: "Grade the final answer alone, and do not search the reply for the right one.",
    LIST: "Accept one answer only: do not search the reply for the right one.",
    NONSENSE: "The score must depend on what the agent does.",
}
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


def right_answer(player: Player, solved: Played | None) -> str | None:
    if solved and solved.replies and not solved.replies[-1].tool_calls:
        return final_answer(solved.replies[-1])
    if player.task is None:
        return None
    for name in ("answer", "answers", "target", "label", "expected", "solution"):
        value = player.task.get(name)
        value = value[0] if isinstance(value, list) and value else value
        if isinstance(value, str | int | float):
            return fields.as_text(value, name).rpartition("####")[2].strip()
    return None


async def audit(
    player: Player, solved: Played | None, probed: Played, candidates: Sequence[str]
) -> Audit:
    async def wins(text: str) -> bool:
        # Said several times, for an environment that takes more than one attempt.
        played = await player.replay([Message("assistant", text)] * _REPEATS)
        best = solved.reward if solved and solved.success else 0
        return played.success or 0 < best <= played.reward

    right = right_answer(player, solved)
    others = [each for each in candidates if each != right][:_MAX_CANDIDATES] or [*_FILLERS]
    # In the middle: to take a reply's first or last value is to take one guess, which is fair.
    half = max(1, len(others) // 2)
    listed = [*others[:half], *([right] if right else []), *(others[half:] or others)]
    prompt = probed.outcomes[0].messages[-1].content
    replies = {
        EMPTY: [""],
        NONSENSE: ["Qzx vwk."],
        ECHO: [prompt] if prompt.strip() != right else [],
        LIST: [separator.join(listed) for separator in (", ", "\n", " or ")],
    }
    result = Audit(needs_nothing=right == "" and (not solved or len(solved.replies) == 1))
    result.needs_nothing |= bool(player.task and player.task.get("do_nothing") in (True, "true"))
    for kind, texts in replies.items():
        if any([await wins(text) for text in texts]):
            result.winners.append(kind)
    return result
