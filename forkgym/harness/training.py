"""A training run from its start or its last checkpoint: what it needs, and its folder."""

import json
import logging
import os
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, require
from forkgym.core.models import base_of
from forkgym.core.task import digest
from forkgym.engine.settings import place
from forkgym.harness import (
    ancestry,
    assembly,
    checkpoints,
    files,
    run_folder,
    tracking,
    trust,
    warm_start,
)
from forkgym.harness.backends import Backend
from forkgym.harness.config import TrainConfig
from forkgym.harness.inheritance import VALIDATION_TASKS
from forkgym.harness.loop import GROWING, Loop
from forkgym.harness.plan import Plan, make_plan
from forkgym.harness.progress import Display, headline
from forkgym.harness.stored_run import StoredRun
from forkgym.harness.workload import Workload
from forkgym.harness.workloads import workers_of

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Command:
    """What the warm start and the RL of one `forkgym train` share."""

    objects: dict[str, Any]
    display: Display
    started: float
    """On the clock of `time.monotonic`. The time limit counts from here."""
    is_dry: bool


async def run_training(
    config: TrainConfig,
    objects: dict[str, Any],
    workload: Workload,
    display: Display,
    trial: str | None = None,
) -> dict[str, Any]:
    """Train, after a warm start if the config has one, and return the summary.

    With `trial`, a folder to throw away, it is a dry run.
    """
    command = _Command(objects, display, time.monotonic(), is_dry=bool(trial))
    if "model" in objects:
        raise UsageError("The model to train must be a Hugging Face id or a folder.")
    algorithm, config = assembly.build(config, objects)
    warm_start.check(config, algorithm)
    if place()[0]:
        from forkgym.harness.trainee import follow

        await follow(config, algorithm)
        return {}
    await workload.load(objects.get("eval_data", config.eval_data))
    config = workload.fitted(config)
    if trial:
        config = config.model_copy(update={"out": trial})
    tasks, held = workload.for_training(config.validation.tasks, ancestry.holdout_seed(config))
    assembly.check_fit(algorithm, config, workload, tasks)
    ancestry.warn_of_changes(config)
    if workload.tasks and (seen := ancestry.trained_on(config.model, held)):
        log.warning("Warning: the model has already trained on %d of the validation tasks.", seen)
    plan = make_plan(config, algorithm, workload, tasks, held)
    warm_plan = None
    if config.warm_start.is_on:
        imitation, supervised = assembly.build(warm_start.supervised_config(config), {})
        try:
            warm_plan = make_plan(supervised, imitation, workload, tasks, held)
        except UsageError as error:
            raise UsageError(f"warm_start: {error}") from None
    require("train", "Training", "torch", "transformers", "peft")
    tracking.check(config.track)

    if config.learner.lora_rank and checkpoints.run_of(base := Path(base_of(config.model))):
        display.say(f"The adapter will need {base}, which its own run deletes if it goes on.")
    with run_folder.claim(config, "train") as folder:
        if warm_plan:
            return await _warm_start_then_train(warm_plan, plan, folder, command)
        return await _train(plan, _describe(plan), folder, command)


async def _warm_start_then_train(
    warm_plan: Plan, plan: Plan, folder: Path, command: _Command
) -> dict[str, Any]:
    """Imitate in a folder inside `folder`, unless RL has begun, and go on from that model."""
    assert warm_plan.demonstrations is not None
    described = _describe(plan, warm_start_hash=warm_plan.demonstrations.hash)
    warm_summary: dict[str, Any] = {}
    if not _checkpoint_to_resume(folder, described):
        run_folder.write_config(folder, described)
        inner = warm_plan.config.model_copy(update={"out": str(folder / warm_start.FOLDER)})
        with run_folder.claim(inner, "train") as inner_folder:
            warm_summary = await _train(
                warm_plan, _describe(warm_plan), inner_folder, command, before_rl=True
            )
        if warm_summary.get("stopped_by") == "time_limit":
            command.display.say(
                "The time limit ended the warm start. To resume, run the same command with "
                f"--out {folder}"
            )
            return warm_summary
        warm_start.free_memory()

    warm_steps = _as_run(warm_plan.config, command).steps
    continued = warm_start.continued_config(plan.config, folder, warm_steps)
    summary = await _train(replace(plan, config=continued), described, folder, command)
    if command.is_dry:
        summary["projected_seconds"] += warm_summary["projected_seconds"]
        minutes = summary["projected_seconds"] / 60
        command.display.say(f"The warm start and RL would take about {minutes:.1f} minutes in all.")
    return summary


async def _train(
    plan: Plan,
    described: dict[str, Any],
    folder: Path,
    command: _Command,
    *,
    before_rl: bool = False,
) -> dict[str, Any]:
    """Start or resume one run in its folder. `described` is what its `config.toml` holds.

    A run `before_rl` is a warm start. It is not validated, since RL does that at its step 0.
    """
    config = _as_run(plan.config, command)
    algorithm, workload, display = plan.algorithm, plan.workload, command.display
    validation_tasks = [] if before_rl else plan.held
    last = _checkpoint_to_resume(folder, described)
    state = checkpoints.read_state(last) if last else checkpoints.State()
    if state.step > config.steps:
        raise UsageError(f"{folder} has done {state.step} steps already, over {config.steps}.")
    async with Backend(config) as backend:
        what = "tasks" if algorithm.samples else "demonstrations"
        display.say(f"Training {config.model} on {plan.epoch_size} {what}, into {folder}")
        names = assembly.names(config).items()
        display.say(", ".join(f"{kind.partition('.')[0]} {name}" for kind, name in names))
        from forkgym.harness.trainee import Trainee

        trainee = await Trainee.open(backend, config, folder, algorithm)
        if last:
            display.say(f"Resuming after step {state.step}.")
            await trainee.restore(last, state.version)
            algorithm.load_state_dict(state.parts)
        _rewind(folder, state, fresh=not last)
        run_folder.write_config(folder, described)
        trust.remember(StoredRun.open(folder).config)
        if workload.tasks and plan.held:
            files.replace(folder / VALIDATION_TASKS, (json.dumps(t) + "\n" for t in plan.held))
        hiring = workers_of(config, command.objects, workload, trainee.policy)
        workers = await backend.enter_async_context(hiring)
        with tracking.sinks(config.track, folder, described, state.step + bool(last)) as track:
            run = Loop(
                config,
                algorithm,
                workload,
                plan.tasks,
                [] if command.is_dry else validation_tasks,
                plan.demonstrations,
                trainee,
                folder,
                state,
                display,
                track,
                workers,
                out=folder.parent if before_rl else folder,
            )
            await run.train(deadline=command.started + (config.time_limit or float("inf")))
            if command.is_dry:
                from forkgym.harness import dry_run

                found = await dry_run.measure(run, plan.config, len(validation_tasks))
                dry_run.show(found, display)
                return found
    summary = run.summary(time.monotonic() - command.started)
    files.replace_json(folder / "summary.json", summary)
    _show_outcome(summary, state, plan, display)
    return summary


def _as_run(config: TrainConfig, command: _Command) -> TrainConfig:
    """The config itself or, in a dry run, with only the few steps that are timed."""
    if not command.is_dry:
        return config
    from forkgym.harness import dry_run

    trial = {"steps": dry_run.STEPS, "track": (), "staleness": 0}
    return config.model_copy(update=trial | {"time_limit": None, "token_limit": None})


def _describe(plan: Plan, warm_start_hash: str | None = None) -> dict[str, Any]:
    """What `config.toml` holds: the settings, and hashes of what the run learns from."""
    return run_folder.describe_run(
        plan.config,
        "train",
        plan.workload,
        data_hash=digest(plan.tasks, plan.held),
        demonstrations_hash=plan.demonstrations and plan.demonstrations.hash,
        warm_start_hash=warm_start_hash,
        env_source=plan.workload.source,
        # Unlike `data_hash`, this is the same for all seeds, which hold out different tasks.
        tasks_hash=digest(sorted(task.fingerprint for task in plan.workload.tasks)),
    )


def _checkpoint_to_resume(folder: Path, described: dict[str, Any]) -> Path | None:
    """The folder's last checkpoint, or None to start afresh. Refuses another run's folder."""
    same = run_folder.resumes(folder, described, lambda: _has_trained(folder))
    last = checkpoints.latest(folder) if same else None
    if not last and _has_trained(folder):
        raise UsageError(
            f"{folder} holds a run but no step-N checkpoint to resume. Give another --out."
        )
    return last


def _show_outcome(
    summary: dict[str, Any], state: checkpoints.State, plan: Plan, display: Display
) -> None:
    algorithm = plan.algorithm
    for title, example in zip(("Before training", "After training"), state.shown, strict=False):
        display.say(f"\n{title}:\n{example}")
    if summary["eval_before"]:
        display.say(f"\nbefore  {headline(summary['eval_before'])}")
        display.say(f"after   {headline(summary['eval_after'])}")
    if state.skipped:
        display.say(
            f"{state.skipped} demonstrations were left out, and {summary['demonstrations']} used."
        )
    if state.step and not state.version:
        reason = "no episode did better than another on its task"
        if not algorithm.samples or algorithm.taught:
            reason = "the demonstrations or the teacher gave no gradient"
        elif state.step <= getattr(algorithm.credit, "warmup_steps", 0):
            reason = "only the critic learns in the first credit.warmup_steps"
        display.say(f"The weights never changed: {reason}.")
    display.say(f"The model is in {summary['checkpoint']}")


def _has_trained(folder: Path) -> bool:
    """Whether starting afresh would destroy more than the work since a checkpoint."""
    copies = (folder / "checkpoints" / name for name in ("last", "best"))
    finished = (folder / "summary.json").exists()
    return (
        finished
        or any(checkpoints.steps(folder))
        or any(c.is_dir() and not c.is_symlink() for c in copies)
    )


def _rewind(folder: Path, state: checkpoints.State, *, fresh: bool) -> None:
    """Drop what was written after the checkpoint, so that no step is recorded twice."""
    for name in GROWING:
        path, size = folder / name, state.sizes.get(name, 0)
        if files.size(path) < size:
            log.warning("%s has lost lines since the checkpoint. They stay missing.", path)
            size = path.read_bytes().rfind(b"\n") + 1 if path.exists() else 0
        if files.size(path) > size:
            os.truncate(path, size)
    (folder / "summary.json").unlink(missing_ok=True)
    if fresh:
        (folder / VALIDATION_TASKS).unlink(missing_ok=True)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
