"""NudgeRL: short hints of strategy make a group's episodes differ."""

from typing import Annotated, ClassVar, Self

from pydantic import Field, model_validator

from forkgym.algos.growth.builder import PerTask, TreeBuilder
from forkgym.core.concurrency import gather
from forkgym.core.errors import UsageError
from forkgym.core.messages import Message
from forkgym.core.task import Task

HINT = "hint"
"""The key in `Turn.marks`, on an episode's first turn, of the hint that it was played with."""

_GENERAL_HINTS = (
    "Gather all the facts that you can before you decide.",
    "Break the task into small steps, and settle them one at a time.",
    "Work backwards from what the result must look like.",
    "Make a first guess early, then check it and correct it.",
)


class NudgeGrowth(PerTask):
    """NudgeRL (arXiv 2605.15726) plays a few episodes under each of a few hints, and some without.

    A hinted episode stays in its group as it was played. It also gets a copy without the hint,
    which only the credit rule `nudge` trains on.
    """

    forks: ClassVar[bool] = False
    steers_turns: ClassVar[bool] = True

    hints: tuple[Annotated[str, Field(min_length=1)], ...] = Field(_GENERAL_HINTS, min_length=1)
    """The hints of every task. The default ones are ours, and fit no task in particular."""
    field: str | None = None
    """In place of `hints`: the field in which each task has its own hint, or a list of them."""
    hints_per_task: int = Field(2, ge=1)
    """How many hints are drawn for a group. Where there are fewer, they repeat."""
    episodes_per_hint: int = Field(4, ge=1)
    dropout: float = Field(0.5, ge=0, lt=1)
    """The chance that an episode is played without its hint. At least one always is."""

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        if self.hints_per_task * self.episodes_per_hint < 2:
            raise ValueError("a group needs two or more episodes, since one has no hint")
        if self.field and self.hints != _GENERAL_HINTS:
            raise ValueError("give hints or field, not both")
        return self

    def hints_of(self, task: Task) -> list[str]:
        """A task's distinct hints. Raises `UsageError` if `field` does not hold any."""
        given = self.hints if self.field is None else task.get(self.field)
        hints = list(given) if isinstance(given, list | tuple) else [given]
        if not hints or not all(isinstance(hint, str) and hint.strip() for hint in hints):
            raise UsageError(
                f"growth.field: the task {task.id} needs a text or a list of texts in "
                f"{self.field!r}, and has {given!r:.80}."
            )
        return list(dict.fromkeys(map(str, hints)))

    async def grow(self, builder: TreeBuilder) -> None:
        hints = self._draw(builder)
        unhinted = self.hints_per_task * self.episodes_per_hint - len(hints)
        plays = [builder.play(None) for _ in range(unhinted)]
        plays += [builder.play(None, "hinted", advice=[_advice(hint)]) for hint in hints]
        played = await gather(plays)
        plain = [episode for episode in played[:unhinted] if episode and episode.turns]
        for hint, episode in zip(hints, played[unhinted:], strict=True):
            if episode is None:
                continue
            episode.last.lineage()[0].marks[HINT] = hint
            if plain and episode.turns and episode.last.error is None:
                opening = plain[0].turns[0]
                builder.rollouts.add_unadvised(builder.tree, episode, opening, replace=False)

    def _draw(self, builder: TreeBuilder) -> list[str]:
        """The hint of each episode that keeps its hint."""
        known = self.hints_of(builder.tree.task)
        builder.rng.shuffle(known)
        chosen = [known[number % len(known)] for number in range(self.hints_per_task)]
        planned = chosen * self.episodes_per_hint
        kept = [hint for hint in planned if builder.rng.random() >= self.dropout]
        # The task's score, and the prompt of the copies, come from an episode without a hint.
        return kept[: len(planned) - 1]


def _advice(hint: str) -> Message:
    return Message("user", f"Approach the task in this way: {hint}")
