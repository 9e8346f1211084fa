"""R3L's growth rule, which reflects on each attempt and retries from the turn that went wrong."""

import re
from typing import NamedTuple

from pydantic import Field

from forkgym.algos.growth.builder import PerTask, TreeBuilder, without_errors
from forkgym.core.concurrency import gather
from forkgym.core.messages import Message
from forkgym.core.sampling import DEFAULT_MAX_TOKENS
from forkgym.core.transcript import opening, transcript
from forkgym.core.tree import Episode, Turn

_ASK = """Review this attempt at a task.

{task}

{attempt}

Reply with exactly three lines:
Verdict: "done" if nothing could be better, or else "retry"
Action: the number of the first action that should change
Advice: one sentence on what to do there instead"""
_FIELD = r"^[^\w\n]*{}[^\w:]*:\W*({})"


class Report(NamedTuple):
    """What the model concluded when it reflected on an attempt."""

    pivot: int | None
    """The index of the turn to retry from; None if there is nothing to improve."""
    advice: str = ""


class R3LGrowth(PerTask):
    """R3L (shiweijiezero/R3L) reflects on each attempt, and retries it with the model's advice.

    A retry joins the group with the advice removed from its context.
    """

    attempts: int = Field(4, ge=1)
    """The episodes per task that are played from the start. Each gets at most one retry."""
    reflection_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)
    """The most tokens that the model may write in one reflection."""
    max_chars: int = Field(8000, ge=100)
    """The most characters of an attempt that are shown for reflection. Its start is cut first."""

    async def grow(self, builder: TreeBuilder) -> None:
        attempts = [e for e in without_errors(await builder.start(self.attempts)) if e.turns]
        reflections = await gather(self._reflect(attempt, builder) for attempt in attempts)
        pairs = [
            (attempt, reflection)
            for attempt, reflection in zip(attempts, reflections, strict=True)
            if reflection
        ]
        retries = await gather(
            self._retry(attempt, reflection, builder) for attempt, reflection in pairs
        )
        for (attempt, reflection), retry in zip(pairs, retries, strict=True):
            if retry and retry.last.error is None:
                pivot = reflection.marks["pivot"]
                copy = builder.rollouts.add_unadvised(builder.tree, retry, attempt.turns[pivot])
                attempt.last.marks["pivot"] = copy.last.marks["pivot"] = pivot
                better = retry.reward > attempt.reward or len(retry.turns) < len(attempt.turns)
                if retry.solved and better:
                    reflection.marks["imitate"] = retry.last.marks["imitate"] = True

    async def _reflect(self, attempt: Episode, builder: TreeBuilder) -> Turn | None:
        shown = transcript(attempt, numbered=True)[-self.max_chars :]
        prompt = Message("user", _ASK.format(task=opening(attempt), attempt=shown))
        return await builder.rollouts.reflect(
            builder.root, prompt, max_tokens=self.reflection_tokens
        )

    async def _retry(
        self, attempt: Episode, reflection: Turn, builder: TreeBuilder
    ) -> Episode | None:
        said = reflection.message.content if reflection.message else ""
        report = read_report(said, len(attempt.turns))
        if report is None:
            reflection.dropped = "malformed report"
            return None
        if report.pivot is None:
            reflection.marks["imitate"] = attempt.solved
            return None
        reflection.marks["pivot"] = report.pivot
        advice = [Message("user", f"Advice from an earlier attempt: {report.advice}")]
        return await builder.play(attempt.turns[report.pivot].parent, "retry", advice=advice)


def read_report(text: str, turns: int) -> Report | None:
    """Parse a reflection on an attempt of `turns` turns. Returns None if it is malformed."""
    verdict = _read_field(text, "verdict", r"done|retry")
    number = _read_field(text, "action", r"\d{1,6}\b")
    advice = _read_field(text, "advice", r"\w.*")
    if verdict is None:
        return None
    if verdict.lower() == "done":
        return Report(None)
    if number is None or advice is None:
        return None
    if not 1 <= int(number) <= turns:
        return None
    return Report(int(number) - 1, advice.strip())


def _read_field(text: str, name: str, value_pattern: str) -> str | None:
    """The value on a reflection's line `name: value`, or None if there is no such line."""
    match = re.search(_FIELD.format(name, value_pattern), text, re.IGNORECASE | re.MULTILINE)
    return match[1] if match else None
