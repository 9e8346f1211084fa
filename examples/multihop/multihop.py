"""`Search` with a teacher that a small model can follow, a curriculum, and an ablation."""

import random
import re
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym import Message, Task, ToolCall
from forkgym.core import Tree
from forkgym.envs import Passage, Retriever, Search

GIVE_UP = "I cannot tell."
YES_OR_NO = ("yes", "no")


class MultiHop(Search):
    """Answer the question. Search for the facts, then reply with the short answer alone."""

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Search for each supporting text by name, one a turn, and then answer.

        It writes only what it has read. Where a name or the answer has not been shown, it gives
        up, so that the warm start leaves the episode out and does not teach the model to invent.
        """
        answer = task["answers"][0]
        # The training slice has three "no" for each "yes", and a small model would learn only that.
        if answer == "no" and zlib.crc32(task["question"].encode()) % 3:
            return Message("assistant", GIVE_UP)
        shown = "\n".join(m.content for m in messages if m.role in ("user", "tool"))
        searches = sum(message.role == "tool" for message in messages)
        titles = list(dict.fromkeys(title for title, _ in task["support"]))
        if searches < len(titles):
            name = as_shown(titles[searches], shown)
            if name is None:
                return Message("assistant", GIVE_UP)
            return Message("assistant", tool_calls=(ToolCall("search", {"query": name}),))
        if answer in YES_OR_NO:
            return Message("assistant", answer)
        return Message("assistant", as_shown(answer, shown) or GIVE_UP)


def as_shown(title: str, text: str) -> str | None:
    """The title as the text spells it, if need be without a remark such as "(1954 film)"."""
    for name in (title, title.partition(" (")[0]):
        if found := re.search(re.escape(name), text, re.IGNORECASE):
            return found[0]
    return None


class OpenQuestions:
    """A curriculum that goes through all questions but those whose answer is yes or no.

    A small model guesses these, so their reward is a coin's, and RL on them would only add noise.
    """

    def __init__(self) -> None:
        self._times_played: Counter[str] = Counter()

    def __call__(self, tasks: Sequence[Task], count: int, seed: int) -> list[Task]:
        questions = [task for task in tasks if task["answers"][0] not in YES_OR_NO]
        random.Random(seed).shuffle(questions)
        questions.sort(key=lambda task: self._times_played[task.key])
        return questions[:count]

    def observe(self, trees: Sequence[Tree]) -> None:
        self._times_played.update(tree.task.key for tree in trees)

    def state_dict(self) -> dict[str, int]:
        return dict(self._times_played)

    def load_state_dict(self, state: dict[str, int]) -> None:
        self._times_played = Counter(state)


class FindsNothing(Retriever):
    """Takes the search away: no query finds a passage."""

    def search(self, query: str, count: int) -> list[Passage]:
        return []
