"""The first rank's answers to the ranks' questions about the loss.

Only the first rank has the whole batch, which a loss reads. After each forward pass a rank sends it
the new scores, and gets back their *slopes*: the loss's gradient for each of them.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from forkgym.engine.link import Link
from forkgym.engine.traversal import Slopes


@dataclass(eq=False)
class Question:
    """A rank's request for the slopes of one pack. Its tensors are on the CPU."""

    asked: Tensor
    """The columns whose slopes are wanted."""
    known: Tensor
    """All columns of those columns' turns, since a loss may pool a turn's tokens."""
    scores: Tensor
    """The scores of the `known` columns."""
    answer: Tensor | None = None

    def in_batch(self, columns: Tensor) -> "Question":
        """Renumber a share's columns as the batch's, given the batch's column for each."""
        return Question(columns[self.asked], columns[self.known], self.scores)


def ask(link: Link, question: Question) -> Tensor:
    """Ask the first rank a question, and wait for the slopes. The other ranks call this."""
    link.send(question.asked.int(), question.known.int(), question.scores)
    return link.receive()


def stop_asking(link: Link) -> None:
    """Tell the first rank that this rank, which went at its own pace, has made its last pass."""
    nothing = torch.empty(0, dtype=torch.int32)
    link.send(nothing, nothing, nothing)


class SlopeService:
    """Evaluates the loss for all ranks during one backward computation."""

    def __init__(
        self, scores: Tensor, slopes: Slopes, links: Sequence[Link], columns: Sequence[Tensor]
    ) -> None:
        """Prepare to answer.

        Args:
            scores: The whole batch's table of scores, which `slopes` reads.
            slopes: The function that evaluates the loss.
            links: The links to the other ranks.
            columns: For each of these ranks, the batch's column for each of its own.
        """
        self._scores, self._slopes = scores, slopes
        self._others = [*zip(links, columns, strict=True)]
        self._waiting: list[Question] = []
        self._evaluating = threading.Lock()
        self._errors: list[Exception] = []
        self._stream: torch.cuda.Stream | None = None

    def answer_in_step(self, own: Question) -> Tensor:
        """Answer one question of each rank with one evaluation, and return the first rank's slopes.

        This is for FSDP, whose ranks all ask at the same time. It uses no further thread, whose
        calls to CUDA could wait for an NCCL kernel that itself waits for an answer.
        """
        theirs = [_next_question(link, columns) for link, columns in self._others]
        self._evaluate([own, *theirs])
        for (link, _), question in zip(self._others, theirs, strict=True):
            link.send(_answer_of(question))
        return _answer_of(own)

    @contextmanager
    def listening(self) -> Iterator[None]:
        """Answer the other ranks whenever they ask, until the block ends and all have finished.

        This is for DDP, in which no rank waits for another's pass.
        """
        device = self._scores.device
        if device.type == "cuda":
            # On the usual stream, an answer would queue behind the first rank's own long pass.
            torch.cuda.synchronize(device)
            self._stream = _side_stream(device)
        # After an error here, nothing waits for these threads, whose ranks may never ask again.
        threads = [threading.Thread(target=self._serve, args=o, daemon=True) for o in self._others]
        for thread in threads:
            thread.start()
        yield
        for thread in threads:
            thread.join()

    def answer(self, question: Question) -> Tensor:
        """Answer a question. Those that come during an evaluation all share the next one."""
        self._waiting.append(question)
        with self._evaluating:
            if question.answer is None:
                count = len(self._waiting)  # other threads may append meanwhile
                questions = self._waiting[:count]
                del self._waiting[:count]
                self._evaluate(questions)
        return _answer_of(question)

    def raise_any_error(self) -> None:
        """Raise what the loss raised, or what broke a link."""
        if self._errors:
            raise self._errors[0]

    def _serve(self, link: Link, columns: Tensor) -> None:
        try:
            if self._stream:  # a new thread starts on GPU 0, and would take memory there
                torch.cuda.set_device(self._stream.device)
            while len((question := _next_question(link, columns)).asked):
                link.send(self.answer(question))
        except Exception as error:
            self._errors.append(error)

    def _evaluate(self, questions: Sequence[Question]) -> None:
        """Set each question's answer.

        If the loss fails, the answers are 0 and the error is kept for later. Raised now, it would
        leave the other ranks waiting in the middle of a pass.
        """
        sizes = [len(question.asked) for question in questions]
        slopes = torch.zeros(len(self._scores), sum(sizes))
        if sum(sizes) and not self._errors:
            try:
                slopes = self._slopes_for(questions)
            except Exception as error:
                self._errors.append(error)
        for question, answer in zip(questions, slopes.split(sizes, dim=1), strict=True):
            question.answer = answer

    def _slopes_for(self, questions: Sequence[Question]) -> Tensor:
        device = self._scores.device
        stream = torch.cuda.stream(self._stream) if self._stream else nullcontext()
        # Autograd's one thread for each GPU may be busy with the model's backward pass.
        with stream, torch.autograd.set_multithreading_enabled(False):
            known = torch.cat([question.known for question in questions]).to(device)
            scores = torch.cat([question.scores for question in questions], dim=1).to(device)
            self._scores.index_copy_(1, known, scores)
            asked = torch.cat([question.asked for question in questions]).to(device)
            return self._slopes(asked).cpu()


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """Always the same stream, since torch keeps the memory freed on each stream apart."""
    return torch.cuda.Stream(device, priority=-1)


def _next_question(link: Link, columns: Tensor) -> Question:
    return Question(link.receive(), link.receive(), link.receive()).in_batch(columns)


def _answer_of(question: Question) -> Tensor:
    assert question.answer is not None
    return question.answer
