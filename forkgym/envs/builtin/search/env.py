"""`forkgym/Search-v0`: questions with one answer, which may take several searches."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveInt

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message, ToolCall, exchange
from forkgym.core.rewards import Score
from forkgym.core.settings import checked_options
from forkgym.core.task import SOURCE, Task
from forkgym.envs.builtin.search import generated, questions, scoring
from forkgym.envs.builtin.search.base import Corpus, Searching
from forkgym.envs.builtin.search.corpus import POOL
from forkgym.envs.builtin.search.index import open_index
from forkgym.envs.builtin.search.retriever import Passage, Retriever, title_key
from forkgym.envs.registry import register

log = logging.getLogger(__name__)

_TASKS_CHECKED = 1000
"""How many of the first tasks are checked for supporting titles that the corpus lacks."""


@register("forkgym/Search-v0")
class Search(Searching):
    """Answer the question. Search for the facts, then reply with the short answer alone."""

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
        metric: Literal["exact_match", "f1"] = "exact_match",
        support_reward: NonNegativeFloat = 0.0,
        examples: bool = False,
    ) -> None:
        """Make an environment in which the model searches a corpus for a question's one answer.

        Args:
            data: The questions, such as a file of HotpotQA, 2WikiMultiHopQA or MuSiQue. Without
                data, the tasks are generated questions that take one or two searches.
            corpus: What to search: a file or `hf:` data set of passages, a folder of documents, or
                a list of these. By default, the pooled paragraphs of the question's split.
            corpus_columns: The corpus's column names for `title` and `text`.
            retriever: What to search instead of a corpus: the URL of a Search-R1 server, a
                `Retriever`, or a subclass as "FILE.py:Class".
            top_k: How many passages a search shows.
            max_chars: The length at which a search cuts each passage.
            metric: The measure of the final answer that is its reward.
            support_reward: A reward that is shared among the supporting facts. Each share is paid
                in the turn that first shows the fact.
            examples: Whether to show two worked examples in the prompt.

        Raises:
            UsageError: If an argument is invalid, both `corpus` and `retriever` are given, or
                `corpus_columns` is given without `corpus`.

        Example:
            env = Search(data="hotpot_dev_distractor_v1.json", metric="f1")
        """
        super().__init__(data, corpus, corpus_columns, retriever, top_k, max_chars)
        self.metric = metric
        self.support_reward = support_reward
        if examples:
            self.worked_examples = _EXAMPLES

    def _generate(self, split: str, index: int) -> dict[str, Any]:
        return generated.chain_question(split, index)

    def prepare_tasks(self, rows: Sequence[Task]) -> list[Task]:
        tasks = self._prepare(rows, questions.read_question)
        if self.support_reward and len(tasks) > 1 and not any(task["support"] for task in tasks):
            raise UsageError("support_reward is set, but no task has supporting facts.")
        if self.support_reward and self.given is None:
            checked = tasks[:_TASKS_CHECKED]
            wanted = {(task[SOURCE], title) for task in checked for title, _ in task["support"]}
            if absent := sorted(title for key, title in wanted if not open_index(key).open(title)):
                log.warning("Some supporting titles are not in the corpus, such as %r.", absent[0])
        return tasks

    def start(self, task: Task) -> str:
        self.missing: list[list[str]] = list(task["support"])
        return super().start(task)

    def _seen(self, passages: list[Passage]) -> None:
        """Record and reward the supporting facts that these passages show for the first time."""
        # Only the pool is sure to have a fact's exact sentence. In another corpus the title counts.
        by_title = not self.task.get(SOURCE, "").startswith(POOL)

        def is_shown(title: str, sentence: str) -> bool:
            same_title = (each for each in passages if title_key(each.title) == title_key(title))
            return any(by_title or sentence in each.text for each in same_title)

        found = [[title, sentence] for title, sentence in self.missing if is_shown(title, sentence)]
        self.missing = [fact for fact in self.missing if fact not in found]
        if total := len(self.task["support"]):
            self.add_details(support_recall=1 - len(self.missing) / total)
        if found and self.support_reward:
            self.reward(self.support_reward * len(found) / total, "support")

    def score(self, answer: str) -> Score:
        answers = self.task["answers"]
        self.add_details(**self._scores(answer, answers, strict=False))
        # The official scores take 15 for 1.5 and pay for listed guesses, so are only reported.
        signed = [scoring.with_signs_kept(each) for each in answers]
        strict = self._scores(scoring.with_signs_kept(answer), signed, strict=True)
        return {"success": strict["exact_match"] == 1, self.metric: strict[self.metric]}

    def _scores(self, answer: str, answers: Sequence[str], *, strict: bool) -> dict[str, float]:
        yes_no = self.task["strict_yes_no"]
        return {
            "exact_match": float(scoring.exact_match(answer, answers)),
            "f1": scoring.word_f1(answer, answers, strict_yes_no=yes_no, strict=strict),
        }

    @staticmethod
    def answer(task: Mapping[str, Any]) -> str:
        """Give the reference answer, which probes score."""
        return str(task["answers"][0])

    @staticmethod
    def privileged(task: Mapping[str, Any]) -> str:
        """Give the answer and its sources, as a note that the policy does not see."""
        titles = ", ".join(dict.fromkeys(title for title, _ in task["support"]))
        return f"The answer is {task['answers'][0]}." + (f" See {titles}." if titles else "")

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> Message:
        """Search for the question, open the supporting texts still unseen, and give the answer."""
        asked = max(i for i, message in enumerate(messages) if message.role == "user")
        results = [message.content for message in messages[asked:] if message.role == "tool"]
        if not results:
            return Message(
                "assistant", tool_calls=(ToolCall("search", {"query": task["question"]}),)
            )
        missing = dict.fromkeys(
            title
            for title, sentence in task["support"]
            if f"[{title}]" not in results[0] or sentence not in results[0]
        )
        if len(results) > 1 or not missing:
            return Message("assistant", task["answers"][0])
        return Message(
            "assistant", tool_calls=tuple(ToolCall("open", {"title": t}) for t in missing)
        )


_EXAMPLES = (
    Message("user", "Who produced Night Ferry?"),
    *exchange(
        "search",
        {"query": "Night Ferry"},
        "[Night Ferry] A film directed by Orlov and produced by Marsh.",
    ),
    Message("assistant", "Marsh"),
    Message("user", "Where was the person who directed Red Dune born?"),
    *exchange(
        "search",
        {"query": "Red Dune"},
        "[Red Dune] A film directed by Ferro and produced by Quill.",
    ),
    *exchange("search", {"query": "Ferro"}, "[Ferro] Born in Tarsk."),
    Message("assistant", "Tarsk"),
)
