"""What a part of an algorithm can ask of the training run, beyond being called.

A part is any function or object, and asks by having an attribute. For example, a loss with
`needs = ("entropy",)` gets batches with entropies. Each dataclass here lists the attributes of one
kind of part, with their types and defaults. Its `of` reads and checks them, and no other code reads
them from a part.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, Literal, Self, get_args

from forkgym.core.batch import Reduction, TokenBatch
from forkgym.core.critics import CriticSpec
from forkgym.core.errors import UsageError, suggest
from forkgym.core.protocols import Growth, Loss
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn

if TYPE_CHECKING:
    from torch import Tensor

Need = Literal[
    # Of a growth rule or a shaper: good episodes to imitate, and failed ones too.
    "demonstrations",
    "failures",
    # Of a growth rule: the run's guide, and the run's store of earlier trees.
    "guide",
    "store",
    # Of a growth rule that uses `Branch.replay`: a loss that corrects for earlier weights.
    "stale_tokens",
    # Of a credit rule: demonstrations that are drawn by their advantages in a stored run.
    "offline_advantages",
    # Of a growth rule with a guide: that the guide is a stored run, whose groups it reads.
    "peer",
    # Of a credit rule: a growth rule that forks or searches, and labels on the tokens of calls.
    "forks",
    "chances",
    "spans",  # also of a loss or a shaper
    # Of a credit rule, or of a shaper that pays: a `Prober`, as a further argument.
    "prober",
    # Of a part with a prober: each task's reference answer, which is then checked at the start.
    "answer",
    # Of a loss or a shaper: the optional fields of `TokenBatch`, and `Logits.teacher`.
    "reference",
    "entropy",
    "sentences",
    "tokens",
    "success_rates",
    "teacher",
    "teacher_logits",
    "teacher_start",
    # Beside `teacher_logits`: that the teacher be the starting model, without a note.
    "start_as_teacher",
    # Of a note: a third argument, the function that gives the environment's text about a task.
    "privileged",
]
TEACHER_NEEDS = frozenset({"teacher", "teacher_logits"})
"""A part with either of these needs reads a teacher."""


@dataclass(frozen=True, kw_only=True)
class ProgressContract:
    """The optional methods by which a part of any kind follows the run's progress.

    Both are called in the run's own process, and are called again when it resumes. So a part must
    work out what it needs from the arguments, and not count the calls. It then needs no state.
    """

    begin_step: Callable[[int, int], None] | None
    """Takes the number of the step that begins, counted from 1, and the run's `steps`. With
    `staleness`, the trees that begin to grow in a step are trained on in a later one."""
    observe_validations: Callable[[Sequence[Mapping[str, Any]]], None] | None
    """Takes the rows of `validation.jsonl` so far, oldest first, after each validation.

    Only those at multiples of `validation.every` count, so that a pause changes nothing. The run is
    refused if its validation tasks must serve for the final score too.
    """

    @classmethod
    def of(cls, part: object) -> Self:
        return cls(
            begin_step=_method(part, "begin_step"),
            observe_validations=_method(part, "observe_validations"),
        )


@dataclass(frozen=True, kw_only=True)
class GrowthContract:
    """The optional attributes of a growth rule."""

    needs: frozenset[Need]
    """A rule that needs `demonstrations` samples nothing."""
    forks: bool
    """False for a rule that never saves a node, and so suits any environment. By default True."""
    steers_turns: bool
    """True for a rule that samples, advises or gives single turns. It is refused with an outside
    agent, which runs its own loop."""
    whole_batch: bool
    """True for a rule that must be given a step's tasks together."""
    top_logprobs: int
    """How many candidates it reads at each sampled token."""
    cue: str | None
    """The text that follows each task in validation, for a rule that trains with cues."""
    has_lone_episodes: bool
    """Whether its `episodes` is 1 and it does not fork, so that no episode has a rival."""
    observe: Callable[[Sequence[Tree]], str | None] | None
    """Takes each step's trees, in the run's own process, and may give a line to print. A rule whose
    state changes only here can run on Ray's workers."""

    @classmethod
    def of(cls, growth: object) -> Self:
        forks = _flag(growth, "forks", default=True)
        return cls(
            needs=needs_of(growth),
            forks=forks,
            steers_turns=_flag(growth, "steers_turns", default=False),
            whole_batch=_flag(growth, "whole_batch", default=False),
            top_logprobs=int(_read(growth, "top_logprobs", Integral, "a whole number") or 0),
            cue=_read(growth, "cue", str, "text"),
            has_lone_episodes=getattr(growth, "episodes", None) == 1 and not forks,
            observe=_method(growth, "observe"),
        )


@dataclass(frozen=True, kw_only=True)
class CreditContract:
    """The optional attributes of a credit rule."""

    needs: frozenset[Need]
    critic: CriticSpec | None
    """The second learner that it trains. Such a rule is async, and is given the critic too."""
    warmup_steps: int
    """The first steps of a run, in which only the critic learns."""
    is_async: bool
    """Whether it is awaited, as a rule with a critic is. Any other runs on the model's thread."""

    @property
    def arguments(self) -> tuple[str, ...]:
        """The names of what the rule is given after the trees, in order."""
        return (*(["critic"] if self.critic else []), *_given_for(self.needs))

    @classmethod
    def of(cls, credit: object) -> Self:
        critic = _read(credit, "critic", CriticSpec, "a forkgym.core.CriticSpec")
        is_async = critic is not None or _is_async(credit)
        if "prober" in needs_of(credit) and is_async:
            raise UsageError(
                f"{_name(credit)} needs a prober, which runs on the model's thread. So it cannot "
                "be async, nor have a critic."
            )
        return cls(
            needs=needs_of(credit),
            critic=critic,
            is_async=is_async,
            warmup_steps=_read(credit, "warmup_steps", Real, "a number") or 0,
        )


@dataclass(frozen=True, kw_only=True)
class LossContract:
    """The optional attributes of a loss. A shaper that is called on batches has them too."""

    needs: frozenset[Need]
    reductions: Mapping[str, Reduction]
    """By name, functions of the current logits. Their results are in `TokenBatch.reduced`."""
    old_reductions: Mapping[str, Reduction]
    """Likewise, of the logits before the batch's first update."""
    teacher_reductions: frozenset[str]
    """The names of the `reductions` that read the teacher, whose metrics leave out the tokens that
    it has not read. By default all, if the part needs `teacher_logits`."""
    separable: bool
    """True if a turn's gradient depends on no other turn, which saves a forward pass."""
    needs_advantage: bool
    """True if a turn whose advantages are all 0 has no gradient. It is then not computed."""
    couples_turns: bool
    """True if a token's term reads other turns of its episode."""
    correction: object
    """How it corrects for tokens that other weights sampled: `none`, `token` or `episode`."""
    mean: "Callable[[Tensor, TokenBatch], Tensor] | None"
    """How it averages a term for each token. Shapers' penalties are averaged alike."""

    @classmethod
    def of(cls, loss: object) -> Self:
        mean = getattr(loss, "mean", None)
        reductions = _read(loss, "reductions", Mapping, "a dict of functions") or {}
        of_teacher = _read(loss, "teacher_reductions", Set, "a set of names")
        if of_teacher is None:
            of_teacher = reductions if "teacher_logits" in needs_of(loss) else ()
        return cls(
            needs=needs_of(loss),
            reductions=reductions,
            teacher_reductions=frozenset(of_teacher),
            old_reductions=_read(loss, "old_reductions", Mapping, "a dict of functions") or {},
            separable=_flag(loss, "separable", default=False),
            needs_advantage=_flag(loss, "needs_advantage", default=False),
            couples_turns=_flag(loss, "couples_turns", default=False),
            correction=getattr(loss, "correction", "none"),
            mean=mean if callable(mean) else None,
        )


@dataclass(frozen=True, kw_only=True)
class ShaperContract:
    """The methods of a shaper. It needs only one of `__call__`, `pay`, `adapt` and `mix`."""

    shape: Callable[[TokenBatch], TokenBatch] | None
    """The shaper itself, if it can be called. It changes a batch on its way to the loss."""
    pay: Callable[..., Mapping[Turn, float]] | None
    """Takes the trees and an episode's token budget, and gives further rewards by turn. Only the
    credit rule sees them."""
    pay_arguments: tuple[str, ...]
    """The names of what `pay` is given after those two, because the shaper `needs` it."""
    adapt: Callable[[Mapping[str, float]], Mapping[str, float] | None] | None
    """Takes each step's metrics, to change the shaper's state. It may give further metrics."""
    mix: "Callable[[TokenBatch, Loss], Tensor] | None"
    """Takes a batch with demonstrations and the loss for its sampled part, and gives the loss."""
    demonstrations: Callable[[int], int] | None
    """With `mix`: how many demonstrations go with so many sampled episodes."""

    @classmethod
    def of(cls, shaper: object) -> Self:
        mix = _method(shaper, "mix")
        demonstrations = _method(shaper, "demonstrations") if mix else None
        if mix and not demonstrations:
            raise UsageError(f"{_name(shaper)} has `mix`, so it also needs `demonstrations`.")
        return cls(
            shape=shaper if callable(shaper) else None,
            pay=_method(shaper, "pay"),
            pay_arguments=_given_for(needs_of(shaper)),
            adapt=_method(shaper, "adapt"),
            mix=mix,
            demonstrations=demonstrations,
        )


@dataclass(frozen=True, kw_only=True)
class CurriculumContract:
    """The optional attributes of a curriculum."""

    remembers_tasks: bool
    """True if it is of use only where a task can come again."""
    loss_weights: Callable[[Sequence[Task]], Sequence[float]] | None
    """Gives each of a step's tasks a factor on the `Path.weight` of its paths."""
    survey: Growth | None
    """A growth rule that plays the run's tasks before the first step, with no update."""
    observe_survey: Callable[[Sequence[Tree]], None] | None
    """With `survey`: takes its trees, a few at a time."""
    is_surveyed: Callable[[Task], bool] | None
    """With `survey`: whether it has seen a task's tree, so that a resumed run does not play it."""

    @classmethod
    def of(cls, curriculum: object) -> Self:
        survey = _read(curriculum, "survey", Callable, "a growth rule")
        observe, is_surveyed = (_method(curriculum, n) for n in ("observe_survey", "is_surveyed"))
        if survey and not (observe and is_surveyed):
            raise UsageError(
                f"{_name(curriculum)} has `survey`, so it also needs `observe_survey` and "
                "`is_surveyed`."
            )
        return cls(
            remembers_tasks=_flag(curriculum, "remembers_tasks", default=False),
            loss_weights=_method(curriculum, "loss_weights"),
            survey=survey,
            observe_survey=observe,
            is_surveyed=is_surveyed,
        )


def is_shaper(value: object) -> bool:
    """Whether a value has any of a shaper's methods."""
    return callable(value) or any(hasattr(value, name) for name in ("pay", "adapt", "mix"))


def needs_of(part: object) -> frozenset[Need]:
    """The `needs` of any part. A misspelt one is refused, since it would silently be left unmet."""
    given = getattr(part, "needs", ())
    try:
        needs = frozenset([given] if isinstance(given, str) else given)
    except TypeError:
        raise UsageError(f"{_name(part)}.needs must be a tuple of names, not {given!r}.") from None
    known = get_args(Need)
    if unknown := sorted(map(str, needs.difference(known))):
        raise UsageError(
            f"{_name(part)}.needs has the unknown {unknown[0]!r}. {suggest(unknown[0], known)}"
        )
    return needs  # type: ignore[return-value]


def answer_field_of(part: object) -> str | None:
    """For a part that `needs` `"answer"`: the task's field that holds it, if the part names one."""
    field: str | None = _read(part, "answer_field", str, "text")
    return field


def _given_for(needs: frozenset[Need]) -> tuple[str, ...]:
    """The needs that are met by an argument, in the order of the arguments."""
    return tuple(need for need in ("prober",) if need in needs)


def _is_async(part: object) -> bool:
    return inspect.iscoroutinefunction(part) or inspect.iscoroutinefunction(type(part).__call__)


def _read(part: object, name: str, kind: Any, wanted: str) -> Any:
    """An attribute that must be of a certain type, or None if the part lacks it."""
    value = getattr(part, name, None)
    if value is None or value is False:
        return None
    if not isinstance(value, kind):
        raise UsageError(f"{_name(part)}.{name} must be {wanted}, not {value!r:.80}.")
    return value


def _flag(part: object, name: str, *, default: bool) -> bool:
    """A true-or-false attribute. Text is refused, since "false" would count as true."""
    value = getattr(part, name, default)
    if isinstance(value, str):
        raise UsageError(f"{_name(part)}.{name} must be True or False, not {value!r:.80}.")
    return bool(value)


def _method(part: object, name: str) -> Any:
    return _read(part, name, Callable, "a method")


def _name(part: object) -> str:
    return str(getattr(part, "__name__", type(part).__name__))
