"""A worker's questions to the run's own process.

That process is no actor, so a worker cannot call it. It fetches the questions instead, many at a
time, and sends their answers in the same way.
"""

import asyncio
import itertools
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

Topic = Literal["slot", "complete", "state", "home", "has_failed", "withdraw"]
current_job: ContextVar[int] = ContextVar("current_job")
_GATHERING_SECONDS = 0.005


class Question(NamedTuple):
    """What a job asks. To `withdraw` names the number of an earlier question."""

    number: int
    job: int
    topic: Topic
    arguments: tuple[Any, ...] = ()


class Line:
    """The worker's end: the questions that are still to be fetched, or to be answered."""

    def __init__(self) -> None:
        self._unsent: list[Question] = []
        self._has_unsent = asyncio.Event()
        self._waiting: dict[int, asyncio.Future[Any]] = {}
        self._numbers = itertools.count()

    async def ask(self, topic: Topic, *arguments: Any) -> Any:
        """Wait for the answer to a question of the current job, or raise the error that it met."""
        question = Question(next(self._numbers), current_job.get(), topic, arguments)
        self._waiting[question.number] = asyncio.get_running_loop().create_future()
        self._send(question)
        try:
            answer = await self._waiting[question.number]
        except asyncio.CancelledError:
            self.withdraw(question.number, question.job)
            raise
        finally:
            del self._waiting[question.number]
        if isinstance(answer, Exception):
            raise answer
        return answer

    def withdraw(self, number: int, job: int) -> None:
        """Have the run's process stop its work on a question, and take back any slot it lent."""
        self._send(Question(number, job, "withdraw"))

    async def fetch(self, seconds: float) -> list[Question]:
        """Wait up to `seconds` for a question, and return all that there are."""
        try:
            await asyncio.wait_for(self._has_unsent.wait(), seconds)
        except TimeoutError:
            return []
        # A fetch costs the run's process more than a question does, so others may join it.
        if self._unsent[0].topic != "complete":
            await asyncio.sleep(_GATHERING_SECONDS)
        self._has_unsent.clear()
        questions, self._unsent = self._unsent, []
        return questions

    def answer(self, answers: list[tuple[int, Any]]) -> None:
        """Give questions their answers, by their numbers."""
        for number, answer in answers:
            if (waiting := self._waiting.get(number)) and not waiting.done():
                waiting.set_result(answer)

    def _send(self, question: Question) -> None:
        self._unsent.append(question)
        self._has_unsent.set()
