"""`forkgym/MultiAnswer-v0`: questions whose answer is a set."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from pydantic import NonNegativeFloat, PositiveInt

from forkgym.core.messages import Message, ToolCall, exchange
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.search import generated, questions, scoring
from forkgym.envs.builtin.search.base import Corpus, Searching
from forkgym.envs.builtin.search.retriever import Passage, Retriever
from forkgym.envs.registry import register


@register("forkgym/MultiAnswer-v0")
class MultiAnswer(Searching):
    """Find all the answers by searching. Then reply with them alone, with semicolons between."""

    @checked_options
    def __init__(
        self,
        *,
        data: Any = None,
        corpus: Corpus | None = None,
        corpus_columns: Mapping[str, str] | None = None,
        retriever: str | Retriever | None = None,
        top_k: PositiveInt = 5,
        max_chars: PositiveInt = 1000,
        found_reward: NonNegativeFloat = 0.0,
        examples: bool = False,
    ) -> None:
        """Make an environment in which the model searches for all of a question's answers.

        The final reward is the F1 of the set of answers, in which each name beyond the number of
        right answers cancels a right one.

        Args:
            data: The questions, such as a file of QAMPARI or QUEST. Without data, the tasks are
                generated questions about invented films.
            corpus: What to search: a file or `hf:` data set of passages, a folder of documents, or
                a list of these. By default, the pooled paragraphs of the question's split.
            corpus_columns: The corpus's column names for `title` and `text`.
            retriever: What to search instead of a corpus: the URL of a Search-R1 server, a
                `Retriever`, or a subclass as "FILE.py:Class".
            top_k: How many passages a search shows.
            max_chars: The length at which a search cuts each passage.
            found_reward: A reward that is shared among the right answers. Each share is paid in
                the turn whose results first name the answer.
            examples: Whether to show a worked example in the prompt.

        Raises:
            UsageError: If an argument is invalid, both `corpus` and `retriever` are given, or
                `corpus_columns` is given without `corpus`.

        Example:
            env = MultiAnswer(data="qampari_dev.json", corpus="wiki.jsonl")
        """
        super().__init__(data, corpus, corpus_columns, retriever, top_k, max_chars)
        self.found_reward = found_reward
        if examples:
            self.worked_examples = _EXAMPLES

    def _generate(self, split: str, index: int) -> dict[str, Any]:
        return generated.set_question(split, index)

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        return self._prepare(rows, questions.read_set_question)

    def start(self, task: Task) -> str:
        self.found: set[str] = set()
        return super().start(task)

    def _seen(self, passages: list[Passage]) -> None:
        """Record the right answers that these passages name, and reward the new ones."""
        entities = self.task["answers"]
        named: set[str] = set()
        for title, text in passages:
            named.update(scoring.mentioned(entities, f"{title}\n{text}"))
        new = named - self.found
        self.found |= named
        turn = self._running().details  # a turn may have several calls
        self.add_details(
            found=sorted({*turn.get("found", ()), *named}),
            newly_found=sorted({*turn.get("newly_found", ()), *new}),
            found_recall=len(self.found) / len(entities),
        )
        if new and self.found_reward:
            self.reward(self.found_reward * len(new) / len(entities), "found")

    def score(self, answer: str) -> Score:
        scores = scoring.set_scores(answer, self.task["answers"])
        paid = scores.pop("strict_f1")
        self.add_details(**scores)
        return {"success": scores["f1"] == 1, "f1": paid}

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Search for the question and for each known answer, and then list the answers."""
        names = [each[0] for each in task["answers"]]
        if messages[-1].role == "tool":
            return Message("assistant", json.dumps(names, ensure_ascii=False))
        calls = (ToolCall("search", {"query": query}) for query in (task["question"], *names))
        return Message("assistant", tool_calls=tuple(calls))


_EXAMPLES = (
    Message("user", "Which films were directed by Mira Orlov?"),
    *exchange(
        "search",
        {"query": "directed by Mira Orlov"},
        "[Ferry] A film directed by Mira Orlov.\n[Dune] A film directed by Mira Orlov.\n"
        "[Salt] A film written by Mira Orlov.",
    ),
    Message("assistant", "Ferry; Dune"),
)
