"""Episodes that a guide plays or begins, where the policy fails alone."""

import re
from collections.abc import Iterable, Mapping
from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.core.concurrency import gather
from forkgym.core.messages import Message
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import write_reply
from forkgym.core.task import Task
from forkgym.core.tree import GUIDED, NO_HELP, Episode, Tree, Turn, calls_made, offered

_LONGEST_REMARK = 80
"""The most characters beside a call that do not count as reasoning."""
SHOWS_NO_WORK = (
    "The guide's replies would teach the model to guess, or to stop reasoning. Use a guide that "
    "reasons, or --algo jump_start, which does not imitate it."
)


class JumpStart(PerTask):
    """Jump-Start RL (arXiv 2204.02372): a guide plays the first turns, and the policy the rest.

    Ours uses the guide only where a plain group has no success. It then looks for the hand-over
    anew each time, by bisecting the guide's episode, so that it also suits tasks that never
    repeat. Only the group from that point is trained on, and the guide's turns carry no loss.
    """

    needs: ClassVar[tuple[str, ...]] = ("guide",)

    episodes: int = Field(8, ge=2)
    """The size of the plain group, and of each group that takes over from the guide."""

    async def grow(self, builder: TreeBuilder) -> None:
        plain = await builder.start(self.episodes, save=False)
        if any(episode.solved for episode in plain):
            return
        if (shown := await play_guide(builder)) is None:
            return
        shown.last.dropped = GUIDED
        points = shown.turns[:-1]
        while points:
            middle = len(points) // 2
            tries = (builder.play(points[middle], "jump_start") for _ in range(self.episodes))
            group = [episode for episode in await gather(tries) if episode]
            successes = sum(episode.solved for episode in group)
            if 0 < successes < len(group):
                drop(plain, "jump-started")
                return
            drop(group, "equal outcomes")
            points = points[:middle] if successes else points[middle + 1 :]


async def play_guide(builder: TreeBuilder) -> Episode | None:
    """Have the run's guide play the task, with every point saved.

    Returns:
        The episode if it succeeded, and otherwise None. A failed one is dropped from training.
    """
    return if_good(await follow_guide(builder, save=True), "the guide failed")


async def follow_guide(builder: TreeBuilder, *, save: bool) -> Turn | None:
    """Play the guide's replies from the root while it has any, and return the last turn."""
    if not builder.rollouts.has_guide:
        return None
    async with builder.rollouts.branch(builder.root, GUIDED) as branch:
        while not branch.done:
            replies = await branch.suggest("guide")
            if not replies or (turn := await branch.take(replies[0], "guide")) is None:
                break
            if save and not branch.done:
                builder.nodes[turn] = await branch.save()
        return branch.last


def if_good(last: Turn | None, otherwise: str) -> Episode | None:
    """The episode that ends in a turn if it succeeded. Any other is dropped for this reason."""
    if last is None:
        return None
    if last.error is None and Episode.ending_at(last).is_good():
        return Episode.ending_at(last)
    last.dropped = otherwise
    return None


def make_trainable(turn: Turn) -> None:
    """Let a guide's turn carry loss, as a demonstration's does."""
    turn.spans = [span for span in turn.spans if span[0] != "forced"]


def make_guides_turns_trainable(episode: Episode) -> None:
    """Let those turns of an episode that a guide gave carry loss."""
    for turn in episode.turns:
        if GUIDED in turn.marks:
            make_trainable(turn)


def train_if_it_shows_its_work(episode: Episode, tree: Tree) -> None:
    """Let a guide's turns in an episode carry loss, or else drop the episode and note why."""
    if shows_its_work(episode, tree):
        make_guides_turns_trainable(episode)
    else:
        episode.last.dropped = GUIDED
        tree.meta[NO_HELP] = SHOWS_NO_WORK


def spelling(replies: Iterable[Message]) -> tuple[str, ...]:
    """Replies as text, without the ids of their calls, so that equal episodes compare as equal."""
    return tuple(reply.reasoning + write_reply(reply, PYTHON_CALLS) for reply in replies)


def shows_its_work(episode: Episode, tree: Tree) -> bool:
    """Whether training on a guide's turns in an episode would teach a way to solve the task.

    It is like `is_fit_to_imitate`, but also takes a single turn whose answer is worked out.
    """
    given = [turn for turn in episode.turns if GUIDED in turn.marks]
    if any(map(_reasons, given)):
        return True
    if any(map(_reasons, _own_turns(tree))):
        return False
    last = episode.last
    if last in given and last.message and gives_away(last.message, tree.task, last):
        return False
    is_worked_out = any(len(t.message.content) > _LONGEST_REMARK for t in given if t.message)
    return len(episode.turns) > 1 or is_worked_out


def gives_away(reply: Message, task: Task, turn: Turn) -> bool:
    """Whether a reply is a bare answer from the task's fields, which the model was not shown.

    An oracle or a stored run answers after any call, even one that found nothing.
    """
    if reply.tool_calls or reply.reasoning or len(reply.content) > _LONGEST_REMARK:
        return False
    said = _words(reply.content)
    shown = _words(" ".join(spelling(turn.seen())))
    return any(words <= said and not words <= shown for words in map(_words, _texts_in(task)))


def _texts_in(value: object) -> list[str]:
    """Each single value in a task's fields, however they are nested, as text."""
    if isinstance(value, Mapping):
        value = [*value.values()]
    if isinstance(value, list | tuple):
        return [text for item in value for text in _texts_in(item)]
    return [str(value)]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text.casefold()))


def is_fit_to_imitate(shown: Episode, tree: Tree) -> bool:
    """Whether imitating a guide's episode would teach the policy how to solve the task.

    A guide that answers at once may simply know the answer, and would teach guessing. One that does
    not reason would teach a model that does to stop.
    """
    if len(shown.turns) < 2:
        return False
    return any(map(_reasons, shown.turns)) or not any(map(_reasons, _own_turns(tree)))


def suits_bare_calls(tree: Tree) -> bool:
    """Whether tools are on offer, and the policy has no reasoning that bare calls would untrain."""
    return any(map(offered, tree.roots)) and not any(map(_reasons, _own_turns(tree)))


def lacks_the_form(tree: Tree) -> bool:
    """Whether tools are on offer, and the policy neither reasons nor has written a valid call."""
    return suits_bare_calls(tree) and not any(map(has_valid_call, _own_turns(tree)))


def has_valid_call(turn: Turn) -> bool:
    """Whether a turn ran a call that could be read, and that names one of the tools."""
    names = {tool["function"]["name"] for tool in offered(turn)}
    return any(not call.error and call.name in names for call in calls_made(turn))


def _own_turns(tree: Tree) -> list[Turn]:
    return [turn for turn in tree.turns() if GUIDED not in turn.marks]


def _reasons(turn: Turn) -> bool:
    if turn.message is None:
        return False
    explains_a_call = has_valid_call(turn) and len(turn.message.content) > _LONGEST_REMARK
    return bool(turn.message.reasoning) or explains_a_call


def drop(episodes: list[Episode], reason: str) -> None:
    """Leave episodes out of training, for this reason."""
    for episode in episodes:
        episode.last.dropped = reason
