"""`Search` with a teacher that a very small model can follow, and a retriever for an ablation."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym import Message, ToolCall
from forkgym.envs import Passage, Retriever
from forkgym.envs.search.search import Search

GIVE_UP = "I cannot tell."


class MultiHop(Search):
    """Answer the question. Search for the facts, then reply with the short answer alone."""

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Search for each supporting text by name, one a turn, and then answer.

        It writes only what it has read. Where a name or the answer has not been shown, it gives
        up, so that the warm start leaves the episode out and does not teach the model to invent.
        """
        shown = "\n".join(m.content for m in messages if m.role in ("user", "tool"))
        searches = sum(message.role == "tool" for message in messages)
        titles = list(dict.fromkeys(title for title, _ in task["support"]))
        if searches < len(titles):
            name = as_shown(titles[searches], shown)
            if name is None:
                return Message("assistant", GIVE_UP)
            return Message("assistant", tool_calls=(ToolCall("search", {"query": name}),))
        answer = task["answers"][0]
        if answer in ("yes", "no"):
            return Message("assistant", answer)
        return Message("assistant", as_shown(answer, shown) or GIVE_UP)


def as_shown(title: str, text: str) -> str | None:
    """The title as the text spells it, if need be without a remark such as "(1954 film)"."""
    for name in (title, title.partition(" (")[0]):
        if found := re.search(re.escape(name), text, re.IGNORECASE):
            return found[0]
    return None


class FindsNothing(Retriever):
    """Takes the search away: no query finds a passage."""

    def search(self, query: str, count: int) -> list[Passage]:
        return []
