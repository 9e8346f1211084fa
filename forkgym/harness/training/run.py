"""Set up a training run, from its start or its last checkpoint, and run it in its folder."""

import contextlib
import logging
import math
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from forkgym.algos.recipes import AUTO
from forkgym.core.errors import UsageError, require
from forkgym.core.garbage import free_models
from forkgym.core.model_folders import base_of
from forkgym.core.task import digest
from forkgym.engine.settings import place
from forkgym.harness.config import by_name
from forkgym.harness.config.objects import LiveObjects, either
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.console import Console
from forkgym.harness.runs import atomic, checkpoints, lineage, restarts, resume
from forkgym.harness.runs.claim import claim
from forkgym.harness.runs.folder import WARM_START, StoredRun
from forkgym.harness.runs.resume import checkpoint_to_resume
from forkgym.harness.tasksets.division import Division
from forkgym.harness.tasksets.first_release import first_release_division
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training import agreement, build, loggers, warm_start
from forkgym.harness.training.algorithm import Algorithm, part_names
from forkgym.harness.training.auto_defaults import with_auto_defaults
from forkgym.harness.training.compatibility import check_fit, with_guide_settled
from forkgym.harness.training.plan import Plan, make_plan
from forkgym.harness.training.stages import check_stages, with_length_of_stages

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Command:
    """What the warm start and the RL of one `forkgym train` share."""

    objects: LiveObjects
    console: Console
    started: float
    """On the clock of `time.monotonic`. The time limit counts from here."""
    is_dry: bool


async def run_training(
    config: TrainConfig,
    objects: LiveObjects,
    taskset: TaskSet,
    console: Console,
    trial: str | None = None,
) -> dict[str, Any]:
    """Train, after a warm start if the config has one, and return the summary.

    With `trial`, a folder to throw away, it is a dry run.
    """
    command = _Command(objects, console, time.monotonic(), is_dry=bool(trial))
    if objects.model is not None:
        raise UsageError("The model to train must be a Hugging Face id or a folder.")
    algorithm, config = build.build(config, objects)
    warm_start.check(config, algorithm)
    rank, _ = place()
    if rank != 0:
        await _follow(agreement.agreed_config(config, algorithm), algorithm)
        return {}
    agreement.check_ranks(config, algorithm)
    note = None
    if restarts.may_restart() and not (config.out or trial):
        note = restarts.FolderNote()
        config = config.model_copy(update={"out": note.read()})
    await taskset.load(either(objects.eval_data, config.eval_data))
    by_name.refuse_scored_tasks(config, taskset.tasks, taskset.eval_data)
    config = with_auto_defaults(with_length_of_stages(taskset.fitted(config)))
    check_stages(config, algorithm, taskset)
    if trial:
        config = config.model_copy(update={"out": trial})
    division = _divide_tasks(config, taskset)
    config = with_guide_settled(algorithm, config, taskset, division.train)
    check_fit(algorithm, config, taskset, division.train)
    lineage.warn_of_changes(config)
    if taskset.tasks and (seen := lineage.trained_on(config.model, division.validation)):
        log.warning("Warning: the model has already trained on %d of the validation tasks.", seen)
    plan = make_plan(config, algorithm, taskset, division)
    warm_plan = None
    if config.warm_start.is_on:
        imitation, supervised = build.build(warm_start.supervised_config(config), LiveObjects())
        try:
            warm_plan = make_plan(supervised, imitation, taskset, division)
        except UsageError as error:
            raise UsageError(f"warm_start: {error}") from None
    require("train", "Training", "torch", "transformers", "peft")
    loggers.check(config.track)

    with claim(config, "train") as folder:
        if note:
            note.write(folder)
        agreement.send_settings(plan.config, folder)
        if not trial:
            # Resuming reads all of these again, and an adapter is nothing without its base.
            for model in filter(None, (config.model, config.teacher_model)):
                checkpoints.keep_for(Path(model), folder)
                checkpoints.keep_for(Path(base_of(model)), folder)
        if warm_plan:
            return await _warm_start_then_train(warm_plan, plan, folder, command)
        return await _train(plan, _describe(plan), folder, command)


async def _follow(config: TrainConfig, algorithm: Algorithm) -> None:
    """Be a rank other than the first, through any warm start and the training after it."""
    from forkgym.harness.training.model import follow

    if not config.warm_start.is_on:
        await follow(config, algorithm)
        return
    if changes := agreement.next_stage():
        imitation, supervised = build.build(warm_start.supervised_config(config), LiveObjects())
        await follow(supervised.model_copy(update=changes), imitation)
        free_models()
    if changes := agreement.next_stage():
        await follow(config.model_copy(update=changes), algorithm)


def _divide_tasks(config: TrainConfig, taskset: TaskSet) -> Division:
    """The run's tasks. One that was begun under the first release's rules keeps those it had."""
    count, seed = config.validation.tasks, lineage.holdout_seed(config.model, config.seed)
    if (stored_hash := _hash_of_stored_tasks(config)) is None:
        return taskset.for_training(count, seed)
    earlier = first_release_division(taskset, count, seed)
    if digest(earlier.train, earlier.validation) != stored_hash:
        return taskset.for_training(count, seed)
    # Both rules often agree, and only today's sets tasks aside for evaluation.
    with contextlib.suppress(UsageError):
        current = taskset.for_training(count, seed)
        if digest(current.train, current.validation) == stored_hash:
            return current
    return earlier


def _hash_of_stored_tasks(config: TrainConfig) -> str | None:
    """The `data_hash` of the run in the folder `out`, if that has training to resume."""
    if config.out is None:
        return None
    folder = Path(config.out)
    with contextlib.suppress(UsageError, OSError):  # the folder is refused later, with the reason
        if resume.has_trained(folder) or resume.has_trained(folder / WARM_START):
            stored_hash: str | None = StoredRun.open(folder).config["record"].get("data_hash")
            return stored_hash
    return None


async def _warm_start_then_train(
    warm_plan: Plan, plan: Plan, folder: Path, command: _Command
) -> dict[str, Any]:
    """Imitate in a folder inside `folder`, unless RL has begun, and go on from that model."""
    assert warm_plan.demonstrations is not None
    described = _describe(plan, warm_start_hash=warm_plan.demonstrations.hash)
    warm_summary: dict[str, Any] = {}
    if checkpoint_to_resume(folder, described):
        agreement.announce_stage(None)
    else:
        resume.write_config(folder, described)
        inner = warm_plan.config.model_copy(update={"out": str(folder / WARM_START)})
        with claim(inner, "train") as inner_folder:
            agreement.announce_stage({"out": str(inner_folder), "learner": inner.learner})
            warm_summary = await _train(
                warm_plan, _describe(warm_plan), inner_folder, command, before_rl=True
            )
        if warm_summary.get("stopped_by") == "time_limit":
            command.console.say(
                "The time limit ended the warm start. To resume, run the same command with "
                f"--out {folder}"
            )
            agreement.announce_stage(None)
            return warm_summary
        free_models()  # before RL loads a model or starts a server

    warm_steps = _as_run(warm_plan.config, command).steps
    continued = warm_start.continued_config(plan.config, folder, warm_steps)
    agreement.announce_stage({"model": continued.model})
    summary = await _train(replace(plan, config=continued), described, folder, command)
    if command.is_dry:
        summary["projected_seconds"] += warm_summary["projected_seconds"]
        minutes = summary["projected_seconds"] / 60
        command.console.say(f"The warm start and RL would take about {minutes:.1f} minutes in all.")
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
    config, console = _as_run(plan.config, command), command.console
    last = checkpoint_to_resume(folder, described)
    state = checkpoints.read_state(last) if last else checkpoints.TrainState()
    if state.step > config.steps:
        raise UsageError(f"{folder} has done {state.step} steps already, over {config.steps}.")
    _announce(plan, folder, console)

    # These import torch, which takes seconds. All that can be refused without it has been.
    from forkgym.harness.training import dry_run, outcome
    from forkgym.harness.training.open_loop import open_loop

    validation_tasks = [] if before_rl else plan.held
    async with open_loop(
        replace(plan, config=config),
        command.objects,
        folder,
        described,
        state,
        console,
        resume_from=last,
        validation_tasks=[] if command.is_dry else validation_tasks,
        out=folder.parent if before_rl else folder,
        is_dry=command.is_dry,
    ) as loop:
        await loop.train(deadline=command.started + (config.time_limit or math.inf))
        if command.is_dry:
            found = await dry_run.measure(plan, loop.model, folder, len(validation_tasks))
            dry_run.show(found, console)
            return found
    summary = outcome.summarize_run(loop, folder, time.monotonic() - command.started)
    atomic.replace_json(folder / "summary.json", summary)
    outcome.show_outcome(summary, state, plan, console)
    return summary


def _announce(plan: Plan, folder: Path, console: Console) -> None:
    what = "tasks" if plan.algorithm.samples else "demonstrations"
    console.say(f"Training {plan.config.model} on {plan.epoch_size} {what}, into {folder}")
    config = plan.config
    names = part_names(config).items()
    console.say(", ".join(f"{kind.partition('.')[0]} {name}" for kind, name in names))
    if config.algo == AUTO:
        console.say(
            f"learner.lr {config.learner.lr:g}, sampling.max_tokens {config.sampling.max_tokens}, "
            f"tasks_per_step {config.tasks_per_step}"
        )


def _as_run(config: TrainConfig, command: _Command) -> TrainConfig:
    """The config itself or, in a dry run, with only the few steps that are timed."""
    if not command.is_dry:
        return config
    from forkgym.harness.training import dry_run

    trial = {"steps": dry_run.STEPS, "track": (), "staleness": 0}
    return config.model_copy(update=trial | {"time_limit": None, "token_limit": None})


def _describe(plan: Plan, warm_start_hash: str | None = None) -> dict[str, Any]:
    """What `config.toml` holds: the settings, and hashes of what the run learns from."""
    return resume.describe_run(
        plan.config,
        "train",
        plan.taskset.files,
        plan.taskset.makers,
        plan.algorithm.parts,
        data_hash=digest(plan.tasks, plan.held),
        demonstrations_hash=plan.demonstrations.hash if plan.demonstrations else None,
        warm_start_hash=warm_start_hash,
        env_source=plan.taskset.source,
        # Unlike `data_hash`, this is the same for all seeds, which hold out different tasks.
        tasks_hash=digest(sorted(task.fingerprint for task in plan.taskset.tasks)),
    )
