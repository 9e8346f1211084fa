"""An algorithm: its parts, and what they ask of the run."""

import contextlib
import copy
import inspect
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from forkgym.algos.parts import (
    PARTS,
)
from forkgym.core.contracts import (
    TEACHER_NEEDS,
    CreditContract,
    CurriculumContract,
    GrowthContract,
    LossContract,
    ProgressContract,
    ShaperContract,
    needs_of,
)
from forkgym.core.errors import UsageError
from forkgym.core.protocols import Curriculum, Growth, Loss, Rollouts, Schedule, Stateful
from forkgym.core.task import Task
from forkgym.core.tree import Tree
from forkgym.harness.config.schema import TrainConfig

T = TypeVar("T")


@dataclass
class Algorithm:
    """The parts that a config names. Making it checks each part's contract."""

    growth: Growth
    credit: Any
    """A `Credit`, or an async function that also takes a critic."""
    loss: Loss
    schedule: Schedule
    shaping: dict[str, Any] = field(default_factory=dict)
    """The shapers by their labels, in the order in which they act."""
    curriculum: Curriculum | None = None
    note: Any = None
    """A `Note`, or one that also takes the `privileged` function."""

    def __post_init__(self) -> None:
        self.growth_contract = GrowthContract.of(self.growth)
        self.credit_contract = CreditContract.of(self.credit)
        self.shaper_contracts = [ShaperContract.of(shaper) for shaper in self.shaping.values()]
        self.loss_contract = LossContract.of(self.loss)
        for shaper in filter(callable, self.shaping.values()):
            LossContract.of(shaper)  # only to refuse a wrong attribute now
        self.curriculum_contract = CurriculumContract.of(self.curriculum)
        self.progress_contracts = [ProgressContract.of(part) for part in self.parts.values()]
        self.needs = {need for part in self.parts.values() for need in needs_of(part)}
        """All that any of the parts needs."""

    @property
    def parts(self) -> dict[str, Any]:
        """Every part by its kind, and each shaper as `shaping.LABEL`."""
        parts = {
            "growth": self.growth,
            "credit": self.credit,
            "loss": self.loss,
            "schedule": self.schedule,
        }
        if self.curriculum is not None:
            parts["curriculum"] = self.curriculum
        if self.note is not None:
            parts["note"] = self.note
        return parts | {f"shaping.{label}": shaper for label, shaper in self.shaping.items()}

    @property
    def samples(self) -> bool:
        """Whether the model plays the training episodes itself."""
        return "demonstrations" not in self.growth_contract.needs

    @property
    def has_teacher(self) -> bool:
        return bool(self.needs & TEACHER_NEEDS)

    @property
    def keeps_teacher_states(self) -> bool:
        """Whether the teacher's logits come from passes of its own, and not the student's packs."""
        runs_apart = self.note is not None or bool(
            self.needs & {"teacher_start", "start_as_teacher"}
        )
        return "teacher_logits" in self.needs and runs_apart

    @property
    def learns_from_rewards(self) -> bool:
        """False for imitation, and for a teacher that does more than scale advantages."""
        readers = [
            LossContract.of(part)
            for part in self.parts.values()
            if needs_of(part) & TEACHER_NEEDS
            if "start_as_teacher" not in needs_of(part)
        ]
        return self.samples and all(reader.needs_advantage for reader in readers)

    def budgets(self, config: TrainConfig) -> TrainConfig:
        """The config, with as many `top_logprobs` a token as the growth rule needs."""
        # Read anew, since a rule with state may ask for more as the run goes on.
        count = max(config.sampling.top_logprobs, GrowthContract.of(self.growth).top_logprobs)
        sampling = config.sampling.model_copy(update={"top_logprobs": count})
        return config.model_copy(update={"sampling": sampling})

    def begin_step(self, step: int, steps: int) -> None:
        """Tell the parts which step begins, counted from 1, and how many the run has."""
        for part in self.progress_contracts:
            if part.begin_step:
                part.begin_step(step, steps)

    def observe_validations(self, rows: Sequence[dict[str, Any]], every: int) -> None:
        """Show the parts the validations before training and after every `every` steps."""
        planned = [row for row in rows if every and row["step"] % every == 0]
        for part in self.progress_contracts:
            if part.observe_validations and planned:
                part.observe_validations(copy.deepcopy(planned))

    def demonstrations_for(self, trees: Sequence[Tree]) -> int | None:
        """How many demonstrations a shaper mixes in with these trees; None if no shaper does so."""
        for shaper in self.shaper_contracts:
            if shaper.demonstrations:
                return shaper.demonstrations(sum(len(tree.kept()) for tree in trees))
        return None

    def state_dict(self) -> dict[str, Any]:
        """A copy of the parts' states, which is checked to come back from a checkpoint as it is."""
        states = {k: p.state_dict() for k, p in self.parts.items() if isinstance(p, Stateful)}
        with contextlib.suppress(TypeError, ValueError):
            if (stored := json.loads(json.dumps(states, allow_nan=False))) == states:
                return dict(stored)
        raise UsageError(
            f"The state_dict of the {' or '.join(states)} must be plain JSON data: lists, finite "
            "numbers, and dicts with text keys."
        )

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Give each stateful part its state from a checkpoint."""
        for kind, own in state.items():
            self.parts[kind].load_state_dict(own)


async def grown_by(growth: Growth, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
    """Have a growth rule play these tasks into trees, and check what it returns."""
    growing = growth(tasks, rollouts)
    if not inspect.isawaitable(growing):
        raise UsageError("A growth rule must be an async function.")
    return checked_list(await growing, Tree, "A growth rule")


def checked_list(made: Any, kind: type[T], maker: str) -> list[T]:
    """What a part returned, as a list that is checked to hold only objects of `kind`.

    A generator would be empty on its second use. `maker` names the part in the error.
    """
    items = list(made) if isinstance(made, Iterable) else [made]
    if not all(isinstance(item, kind) for item in items):
        raise UsageError(f"{maker} must return {kind.__name__} objects.")
    return items


def part_names(config: TrainConfig) -> dict[str, str]:
    """The names of a built config's parts, by their kind."""
    sections = {kind: getattr(config, kind) for kind in PARTS}
    sections |= {f"shaping.{label}": own for label, own in config.shaping.items()}
    return {kind: own["name"] for kind, own in sections.items() if own}
