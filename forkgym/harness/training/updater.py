"""The second half of a training step: from trees to advantages, and from those to new weights."""

import inspect
import itertools
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from forkgym.algos.shaping.stack import Shaped
from forkgym.core.batch import Path
from forkgym.core.errors import UsageError
from forkgym.core.tree import Tree
from forkgym.harness.training.algorithm import checked_list
from forkgym.harness.training.batch import Batch
from forkgym.harness.training.crash_penalty import crashes_charged
from forkgym.harness.training.episode_store import EpisodeStore
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.notes import Notes
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.services import Services
from forkgym.harness.training.shaping import shaped_rewards, with_verdicts
from forkgym.harness.training.step_clock import StepClock
from forkgym.harness.training.stored_advantages import note_advantages
from forkgym.harness.training.task_weights import weighted_by_task


@dataclass(frozen=True)
class Credited:
    """What the credit rule made of a batch."""

    paths: list[Path]
    metrics: dict[str, float]
    """The metrics of the critic and the prober, where a part was given one."""


class Updater:
    """Runs an algorithm's credit rule, shapers, schedule and loss on the model."""

    def __init__(
        self, plan: Plan, model: TrainedModel, store: EpisodeStore | None, clock: StepClock
    ) -> None:
        self._store, self._clock = store, clock
        self._plan, self._algorithm, self._model = plan, plan.algorithm, model
        self._on_model_thread = model.backend.run
        self._notes = None if plan.algorithm.note is None else Notes(plan, model)

    async def assign_credit(self, batch: Batch) -> Credited:
        """Give each sampled token an advantage, from rewards that include the shapers' own."""
        algorithm, config = self._algorithm, self._plan.config
        if algorithm.curriculum:
            algorithm.curriculum.observe(batch.trees)
        if config.staleness or config.replay.trees or "stale_tokens" in algorithm.needs:
            with self._clock.part("update"):
                await self._on_model_thread(self._model.learner.begin_step)
        trees = batch.trees + batch.replayed
        services = Services(self._plan, self._model, batch.step)
        shapers = algorithm.shaper_contracts
        shaped = shaped_rewards(trees, shapers, config.episode_tokens, services.get)
        with ExitStack() as stack:
            if services.are_needed:
                stack.enter_context(self._clock.part("update"))
            await self._on_model_thread(stack.enter_context, shaped)  # a shaper may run the model
            stack.enter_context(crashes_charged(trees))
            paths = await self._assign(trees, services)
        paths = weighted_by_task(paths, trees, algorithm.curriculum_contract)
        await self._on_model_thread(note_advantages, paths)
        return Credited(paths, services.metrics())

    async def update(self, batch: Batch, credited: Credited) -> dict[str, float]:
        """Make the step's optimiser updates, and return their metrics."""
        # While only the critic learns, the policy is not to move towards demonstrations either.
        demonstrations = [] if credited.metrics.get("warming_up") else batch.demonstrations
        arguments = (batch.trees + batch.replayed, credited.paths, demonstrations)
        metrics = credited.metrics | await self._on_model_thread(self._optimise, *arguments)
        if self._store:
            self._store.add(batch.trees)
            metrics["replayed_trees"] = len(batch.replayed)
        for shaper in self._algorithm.shaper_contracts:
            if shaper.adapt:
                metrics |= shaper.adapt(metrics) or {}
        return {name: _as_plain_number(value) for name, value in metrics.items()}

    async def _assign(self, trees: Sequence[Tree], services: Services) -> list[Path]:
        """Call the credit rule with the trees, and with whatever else its contract names."""
        contract = self._algorithm.credit_contract
        further = [services.get(name) for name in contract.arguments]
        call = partial(self._algorithm.credit, trees, *further)
        if not contract.is_async:
            paths: list[Path] = await self._on_model_thread(
                lambda: checked_list(call(), Path, "A credit rule")
            )
            return paths
        if not inspect.isawaitable(assigning := call()):
            raise UsageError("A credit rule with a critic must be an async function.")
        return checked_list(await assigning, Path, "A credit rule")

    def _optimise(
        self, trees: Sequence[Tree], paths: list[Path], demonstrations: Sequence[Tree]
    ) -> dict[str, float]:
        """The schedule cuts the paths into minibatches, and calls `learner.update` on each."""
        algorithm = self._algorithm
        loss = algorithm.loss
        if algorithm.shaping or "success_rates" in algorithm.needs:
            paths = with_verdicts(trees, paths)
        if algorithm.shaping:
            loss = Shaped(loss, [*algorithm.shaping.values()])
            paths += _paths_to_imitate(demonstrations, beside=paths)
        with self._clock.part("update"):
            of_notes: dict[str, float] = {}
            if self._notes:
                paths, of_notes = self._notes.add(trees, paths)
            return dict(algorithm.schedule(paths, loss, self._model.learner)) | of_notes


def _paths_to_imitate(demonstrations: Sequence[Tree], beside: Sequence[Path]) -> list[Path]:
    """Make a path of each demonstration.

    They join the groups of the sampled paths, so that no minibatch holds demonstrations alone.
    """
    groups = [*dict.fromkeys(path.group for path in beside)] or [0]
    return [
        replace(Path.per_episode(tree.episodes()[0], 1.0, group=group), demonstration=True)
        for group, tree in zip(itertools.cycle(groups), demonstrations)
    ]


def _as_plain_number(value: float) -> float:
    """Turn a metric into an int or a float, since JSON cannot hold a tensor or a NumPy number."""
    return value if isinstance(value, int) else float(value)
