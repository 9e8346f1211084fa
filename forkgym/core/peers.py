"""Episodes of another model's run, in a form that this run can play again."""

from dataclasses import dataclass
from typing import Self

from forkgym.core.messages import Message
from forkgym.core.task import digest
from forkgym.core.tree import Episode, Turn, acts


@dataclass(frozen=True)
class PeerEpisode:
    """What a peer model said in one episode. It holds no tokens, so any model can be the peer."""

    replies: tuple[Message, ...]
    observations: tuple[str, ...]
    """A hash of what each reply was answered with, from `observed`."""
    solved: bool
    opening: str | None = None
    """A hash of how its task was posed, from `posed`."""

    @classmethod
    def of(cls, episode: Episode) -> Self:
        turns = acts(episode.turns)
        replies = tuple(turn.message for turn in turns if turn.message)
        opening = posed(turns[0]) if turns else None
        return cls(replies, tuple(map(observed, turns)), episode.solved, opening)


def observed(turn: Turn) -> str:
    """A hash of the texts that answered a turn. It leaves out the ids of calls, which vary."""
    return digest([message.content for message in turn.observation])


def posed(first: Turn) -> str | None:
    """A hash of the message that posed an episode's task, or None if that is not known.

    Instructions, worked examples and cues are left out, since they may differ between models.
    """
    if first.kind == "captured" or not first.prompt:  # an outside agent words its own prompts
        return None
    cue = first.marks.get("cue", "")
    texts = [message.content for message in first.prompt if message.content != cue]
    return digest(texts[-1].removesuffix(cue).strip()) if texts else None
