"""Load the model, bring the run's folder to its last checkpoint, and put the loop together."""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from forkgym.core.task import Task
from forkgym.harness.backends.backend import Backend
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.console import Console
from forkgym.harness.rollout.guides import open_guide
from forkgym.harness.rollout.ray.start import workers_of
from forkgym.harness.runs import atomic, earlier, resume, trust
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.runs.folder import EVALUATION_TASKS, VALIDATION_TASKS, StoredRun
from forkgym.harness.training import loggers
from forkgym.harness.training.checkpointer import Checkpointer
from forkgym.harness.training.collector import RolloutCollector
from forkgym.harness.training.episode_store import EpisodeStore
from forkgym.harness.training.loop import TrainingLoop
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.step_clock import StepClock
from forkgym.harness.training.step_log import StepLog
from forkgym.harness.training.updater import Updater
from forkgym.harness.training.validation import Validator


@asynccontextmanager
async def open_loop(
    plan: Plan,
    objects: LiveObjects,
    folder: Path,
    described: dict[str, Any],
    state: TrainState,
    console: Console,
    *,
    resume_from: Path | None,
    validation_tasks: list[Task],
    out: Path,
    is_dry: bool,
) -> AsyncIterator[TrainingLoop]:
    """A loop that is ready for the step after `state`. Servers and workers end with the context.

    `described` is what `config.toml` is to hold, and `resume_from` the checkpoint that `state` was
    read from, if any.
    """
    config = plan.config
    # A dry run's folder is removed, so a failed server's log must be elsewhere.
    async with Backend(config, None if is_dry else folder) as backend:
        model = await TrainedModel.open(backend, config, folder, plan.algorithm)
        if model.served_weights and model.served_weights.choice.line:
            console.say(model.served_weights.choice.line)
        guide = await open_guide(config.guide, plan.taskset, backend)
        keeps_trees = config.replay.trees or "store" in plan.algorithm.needs
        store = EpisodeStore(config.replay) if keeps_trees else None
        if resume_from:
            console.say(f"Resuming after step {state.step}.")
            await model.restore(resume_from, state.version)
            plan.algorithm.load_state_dict(state.parts)
            plan.algorithm.observe_validations(state.validations, config.validation.every)
            if store:
                store.restore(resume_from)
        # Only now, so that a model which fails to load leaves the folder as it was.
        if resume_from:
            earlier.resume_after_edits(folder, state, described)
        resume.rewind(folder, state, fresh=not resume_from)
        _write_description(plan, folder, described)
        starting = workers_of(config, objects, plan.taskset, model.policy)
        workers = await backend.enter_async_context(starting)

        first_step_to_log = state.step + 1 if resume_from else 0
        with loggers.sinks(config.track, folder, described, first_step_to_log) as track:
            collector = RolloutCollector(plan, model, state, workers, guide, store)
            clock = StepClock()
            log = StepLog(plan, model, state, folder, console, track, clock)
            checkpointer = Checkpointer(config, model, state, folder, store)
            yield TrainingLoop(
                config=config,
                algorithm=plan.algorithm,
                state=state,
                model=model,
                collector=collector,
                updater=Updater(plan, model, store, clock),
                validator=Validator(
                    config, validation_tasks, model, state, collector, log, checkpointer
                ),
                log=log,
                clock=clock,
                checkpointer=checkpointer,
                console=console,
                out=out,
            )


def _write_description(plan: Plan, folder: Path, described: dict[str, Any]) -> None:
    """Write the config and the held-out tasks, from which the run can be evaluated later."""
    resume.write_config(folder, described)
    trust.remember(StoredRun.open(folder).config)
    for name, tasks in ((VALIDATION_TASKS, plan.held), (EVALUATION_TASKS, plan.evaluation_tasks)):
        if plan.taskset.tasks and tasks:
            atomic.replace(folder / name, (json.dumps(task) + "\n" for task in tasks))
