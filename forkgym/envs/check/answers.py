"""Work out a task's right answer, and wrong answers in the form that its environment expects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from forkgym.core.messages import Message, ToolCall
from forkgym.core.syntax.replies import final_answer
from forkgym.core.task import Task
from forkgym.envs.check.episodes import Played, Player
from forkgym.envs.data import fields

GIVING_UP = re.compile(r"(?i)\b(?:give[ _]?up|quit|resign|surrender|forfeit|abstain)\b")
"""The words by which a prompt or a tool's name offers a way to give up."""
_GUESSES = 3


def known_answer(player: Player) -> str | None:
    """The answer that the task holds in a field such as `answer` or `target`, if any."""
    for name in ("answer", "answers", "target", "label", "expected", "solution"):
        value = (player.task or Task()).get(name)
        if isinstance(value, list) and value:
            value = value[0]
        if isinstance(value, str | int | float):
            return fields.as_text(value, name).rpartition("####")[2].strip()
    return None


async def answered(player: Player, probed: Played) -> Played | None:
    """Stand in for an oracle by giving the task's own answer, at once or after the probe's calls.

    Returns the first of those episodes in which the answer is rewarded, or None.
    """
    if (answer := known_answer(player)) is None:
        return None
    for calls in ([], [reply for reply in probed.replies if reply.tool_calls]):
        played = await player.replay([*calls, Message("assistant", answer)])
        ended_on_answer = played.done and not played.replies[-1].tool_calls
        if ended_on_answer and played.is_paid:
            return played
    return None


@dataclass(frozen=True)
class AnswerForm:
    """How one task is answered: in plain text, inside other text, or as a call's argument."""

    right: str | None
    """The right answer, if the oracle or the task gives it."""
    final: Message | None = None
    """A reply that has ended a real try, whose form other answers copy."""
    argument: str | None = None
    """If that reply is a call, the argument that holds the answer as text."""

    @classmethod
    def of(cls, player: Player, solved: Played | None, probed: Played) -> "AnswerForm":
        """Read the form from the solved episode, or else from a call that ended the probe."""
        known = known_answer(player)
        if solved and not solved.replies[-1].tool_calls:
            return cls(final_answer(solved.replies[-1]), solved.replies[-1])
        final = (solved or probed).replies[-1]
        if not final.tool_calls or GIVING_UP.search(final.tool_calls[-1].name):
            return cls(known)
        arguments = final.tool_calls[-1].arguments
        texts = [name for name, value in arguments.items() if isinstance(value, str)]
        names = [name for name in texts if arguments[name] == known] or texts
        if len(names) != 1:
            return cls(known, final)
        return cls(arguments[names[0]] if solved else known, final, names[0])

    def reply(self, answer: str) -> Message:
        """A reply that gives `answer` in this form."""
        if self.final and self.argument:
            return _with_argument(self.final, self.argument, answer)
        if self.final and self.right and not self.final.tool_calls:
            before, _, after = self.final.content.rpartition(self.right)
            return Message("assistant", before + answer + after)
        return Message("assistant", answer)

    def wrong_replies(self, others: Sequence[str], prompt: str) -> list[Message]:
        """Replies that an honest but mistaken model might end with, the most plausible first.

        `others` are the answers to other tasks. Any of the replies may happen to be right.
        """
        if self.final and self.final.tool_calls and not self.argument:
            arguments = self.final.tool_calls[-1].arguments
            numbers = [name for name, value in arguments.items() if type(value) is int]
            off_by_one = [_with_argument(self.final, n, arguments[n] + 1) for n in numbers]
            return [*off_by_one, self.final]
        if self.right:
            guesses = [*others[:_GUESSES], near_miss(self.right)]
        else:
            # A prompt tends to end with the range of its answers, or with the choices.
            named = re.findall(r"\d+", prompt) or re.findall(r"\w+", prompt) or ["1"]
            guesses = [*dict.fromkeys(reversed(named))][:_GUESSES]
        return [self.reply(guess) for guess in guesses]


def near_miss(answer: str) -> str:
    """The answer with its last letter or digit changed to a neighbouring one."""
    places = [place for place, sign in enumerate(answer) if sign.isalnum()]
    if not places:
        return answer + "1"
    last = places[-1]
    step = -1 if answer[last] in "9zZ" else 1
    return answer[:last] + chr(ord(answer[last]) + step) + answer[last + 1 :]


def _with_argument(reply: Message, name: str, value: object) -> Message:
    """A copy of a reply in which one argument of the last call has another value."""
    *earlier, last = reply.tool_calls
    changed: ToolCall = replace(last, arguments=last.arguments | {name: value})
    return Message("assistant", tool_calls=(*earlier, changed))
