"""An episode as text, for a model to look back on."""

from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import write_reply
from forkgym.core.tree import Episode


def opening(episode: Episode) -> str:
    """The episode's task as text: the last message of its first prompt."""
    return f"Task: {episode.last.lineage()[0].prompt[-1].content}"


def transcript(episode: Episode, *, numbered: bool = False) -> str:
    """The episode's actions, results and rewards as text, ending with its total reward."""
    lines = []
    for number, turn in enumerate(episode.turns, 1):
        assert turn.message is not None
        reply = turn.message.text or write_reply(turn.message, PYTHON_CALLS)
        lines += [f"Action {number}: {reply}" if numbered else f"Action: {reply}"]
        lines += [f"Result: {message.content}" for message in turn.observation]
        lines += [f"Reward: {turn.reward:g}"]
    ending = f" It was cut short ({episode.last.reason})." if episode.last.truncated else ""
    return "\n".join([*lines, f"Total reward: {episode.reward:g}.{ending}"])
