"""A training run from its start or its last checkpoint: what it needs, and its folder."""

import json
import logging
import math
import os
import shutil
import time
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, require
from forkgym.core.models import base_of
from forkgym.core.task import digest
from forkgym.engine.settings import place
from forkgym.harness import ancestry, assembly, checkpoints, files, run_folder, tracking, trust
from forkgym.harness.backends import Backend
from forkgym.harness.config import TrainConfig
from forkgym.harness.demonstrations import Demonstrations
from forkgym.harness.inheritance import VALIDATION_TASKS
from forkgym.harness.loop import GROWING, Loop
from forkgym.harness.progress import Display, headline
from forkgym.harness.stored_run import StoredRun
from forkgym.harness.workload import Workload
from forkgym.harness.workloads import workers_of

log = logging.getLogger(__name__)


async def run_training(
    config: TrainConfig,
    objects: dict[str, Any],
    workload: Workload,
    display: Display,
    trial: str | None = None,
) -> dict[str, Any]:
    """With `trial`, a folder to throw away, it is a dry run."""
    started = time.monotonic()
    if "model" in objects:
        raise UsageError("The model to train must be a Hugging Face id or a folder.")
    algorithm, config = assembly.build(config, objects)
    if place()[0]:
        from forkgym.harness.trainee import follow

        await follow(config, algorithm)
        return {}
    await workload.load(objects.get("eval_data", config.eval_data))
    config = workload.fitted(config)
    tasks, held = workload.for_training(config.validation.tasks, ancestry.holdout_seed(config))
    assembly.check_fit(algorithm, config, workload, tasks)
    ancestry.warn_of_changes(config)
    if workload.tasks and (seen := ancestry.trained_on(config.model, held)):
        log.warning("Warning: the model has already trained on %d of the validation tasks.", seen)
    shown = None
    if "demonstrations" in algorithm.needs:
        shown = Demonstrations(
            config, workload, tasks, held, failures="failures" in algorithm.needs
        )
    count = len(tasks) if shown is None or algorithm.samples else len(shown)
    if config.epochs:
        steps = math.ceil(round(config.epochs * count / config.tasks_per_step, 9))
        config = config.model_copy(update={"steps": steps, "epochs": None})
    if 0 < config.steps <= getattr(algorithm.credit, "warmup_steps", 0):
        log.warning(
            "Warning: all %d steps are within credit.warmup_steps, so only the critic learns.",
            config.steps,
        )
    require("train", "Training", "torch", "transformers", "peft")
    tracking.check(config.track)
    planned, validated = config, len(held)
    if trial:
        from forkgym.harness import dry_run

        own = {"steps": dry_run.STEPS, "out": trial, "track": (), "staleness": 0}
        config = config.model_copy(update=own | {"time_limit": None, "token_limit": None})
        held = []
    described = run_folder.describe_run(
        config,
        "train",
        workload,
        data_hash=digest(tasks, held),
        demonstrations_hash=shown and shown.hash,
        env_source=workload.source,
        # Unlike the other, this is the same for all seeds, which hold out different tasks.
        tasks_hash=digest(sorted(task.fingerprint for task in workload.tasks)),
    )

    if config.learner.lora_rank and checkpoints.run_of(base := Path(base_of(config.model))):
        display.say(f"The adapter will need {base}, which its own run deletes if it goes on.")

    with run_folder.claim(config, "train") as folder:
        same = run_folder.resumes(folder, described, lambda: _has_trained(folder))
        last = checkpoints.latest(folder) if same else None
        if not last and _has_trained(folder):
            raise UsageError(
                f"{folder} holds a run but no step-N checkpoint to resume. Give another --out."
            )
        state = checkpoints.read_state(last) if last else checkpoints.State()
        if state.step > config.steps:
            raise UsageError(f"{folder} has done {state.step} steps already, over {config.steps}.")
        async with Backend(config) as backend:
            what = "tasks" if algorithm.samples else "demonstrations"
            display.say(f"Training {config.model} on {count} {what}, into {folder}")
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
            if workload.tasks and held:
                files.replace(folder / VALIDATION_TASKS, (json.dumps(t) + "\n" for t in held))
            hiring = workers_of(config, objects, workload, trainee.policy)
            workers = await backend.enter_async_context(hiring)
            with tracking.sinks(config.track, folder, described, state.step + bool(last)) as track:
                run = Loop(
                    config,
                    algorithm,
                    workload,
                    tasks,
                    held,
                    shown,
                    trainee,
                    folder,
                    state,
                    display,
                    track,
                    workers,
                )
                await run.train(deadline=started + (config.time_limit or float("inf")))
                if trial:
                    dry_run.show(found := await dry_run.measure(run, planned, validated), display)
                    return found
        summary = run.summary(time.monotonic() - started)
        files.replace_json(folder / "summary.json", summary)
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
    return summary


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
