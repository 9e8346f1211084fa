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

    @classmethod
    def of(cls, episode: Episode) -> Self:
        turns = acts(episode.turns)
        replies = tuple(turn.message for turn in turns if turn.message)
        return cls(replies, tuple(map(observed, turns)), episode.solved)


def observed(turn: Turn) -> str:
    """A hash of the texts that answered a turn. It leaves out the ids of calls, which vary."""
    return digest([message.content for message in turn.observation])
