"""The functions of the `forkgym` package that run or read a whole job."""

import os
import signal
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.loading import importing
from forkgym.core.tree import Episode
from forkgym.core.tree_format import read_trees
from forkgym.engine.settings import place
from forkgym.envs.check.report import Report
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness import resolve, trl
from forkgym.harness.check import run_check
from forkgym.harness.compare import curves, evaluations
from forkgym.harness.config.config_file import read_config
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.config.values import File, Values
from forkgym.harness.console import Console
from forkgym.harness.evaluation import run as evaluation_run
from forkgym.harness.evaluation import suite
from forkgym.harness.export import episodes, merged_model, task_files
from forkgym.harness.metrics.attempts import last_attempts
from forkgym.harness.rollout.setup import taskset_of
from forkgym.harness.runs import atomic, checkpoints
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.runs.inherited_settings import AGENT
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.run import run_training

_OF_TASKS = ("tasks", "verl")


def train(
    config: File | None = None, *, dry_run: bool = False, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train `model` on `env`, and return what `summary.json` holds.

    `settings` are the keys of a config file, with a dict for a section, and override the file.
    `env` may also be a class or a function, `data` and `eval_data` lists of rows, and `growth`,
    `credit`, `loss`, `schedule`, `curriculum` and each of `shaping` objects. In place of `env`,
    `agent` is a function `agent(task, base_url)` that returns a reward, or a command.
    A `dry_run` saves nothing, and returns the peak memory and the projected time.
    """
    _refuse_while_importing("train")
    return _train(*resolve.train_config(config, settings), quiet, dry_run)


def sft(config: File | None = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Train `model` to imitate `demonstrations`, by default those of the oracle of `env`.

    It is `train` with a recipe that samples nothing, so it takes and returns the same.
    """
    _refuse_while_importing("sft")
    return _train(*resolve.sft_config(config, settings), quiet)


def _train(
    checked: TrainConfig, objects: LiveObjects, quiet: bool, dry: bool = False
) -> dict[str, Any]:
    if place()[0] and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first rank needs the others to save
    with (
        tempfile.TemporaryDirectory(prefix=".dry-run-", dir=".") if dry else nullcontext() as trial
    ):
        trial = trial and os.path.abspath(trial)  # here, where a server or a rank can see it too
        run = run_training(checked, objects, taskset_of(checked, objects), Console(quiet), trial)
        return run_sync(closing_idle(run))


def evaluate(config: File | None = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Evaluate `model` on `env`, and return what `summary.json` holds.

    Settings are given as to `train`. `model` may also be a training run's folder, `"oracle"`, a
    policy, or a function `script(task, messages)` that returns the next reply. With `envs` or
    `models`, which are lists of settings, it evaluates a suite.
    """
    _refuse_while_importing("evaluate")
    stored, console = read_config(config) if config else {}, Console(quiet)
    if suite.is_suite(stored, settings):
        return suite.run_suite(stored, settings, console)
    evaluation = resolve.eval_config(stored, settings)
    return evaluation_run.evaluate(evaluation, evaluation_run.prepare(evaluation), console)


def check(
    env: Any,
    *,
    env_args: dict[str, Any] | None = None,
    data: Any = None,
    columns: dict[str, str] | None = None,
    limit: int = 8,
    max_turns: int | None = None,
    seed: int = 0,
    quiet: bool = False,
) -> Report:
    """Audit an environment on `limit` of its tasks. The report has `passed` and `findings`."""
    _refuse_while_importing("check")
    given = (env, env_args or {}, data, columns)
    return run_sync(closing_idle(run_check(given, limit, seed, max_turns, Console(quiet))))


def compare(
    *runs: File,
    metric: str | None = None,
    x: str | None = None,
    out: File | Sequence[File] = (),
    quiet: bool = False,
) -> dict[str, Any]:
    """Compare evaluations with the first of them, or training runs' curves of `metric` over `x`."""
    found = [StoredRun.open(run) for run in runs]
    paths = [
        atomic.destination(each) for each in ([out] if isinstance(out, str | os.PathLike) else out)
    ]
    if len({run.kind for run in found}) != 1:
        raise UsageError(
            "Give either evaluations or training runs. To score one, use forkgym eval."
        )
    if len({run.folder.resolve() for run in found}) < len(found):
        raise UsageError("A run is given twice.")
    if found[0].kind == "train":
        return curves.compare(found, metric, x or "steps", paths, Console(quiet))
    if metric or x:
        raise UsageError("metric and x are for training runs.")
    return evaluations.compare(found, paths, Console(quiet))


def export(
    source: Any,
    format: Literal["sft", "messages", "preferences", "model", "tasks", "verl"],
    out: File,
    *,
    model: str | None = None,
    min_reward: float | None = None,
    margin: float | None = None,
    env_args: dict[str, Any] | None = None,
    data: Any = None,
    columns: dict[str, str] | None = None,
    split: str | None = None,
    force: bool = False,
    quiet: bool = False,
) -> None:
    """Write a run's good episodes, its better and worse sibling turns, or its merged model.

    The data is worded for the chat template of `model`, by default the run's own. For `tasks` and
    `verl`, the source is an environment.
    """
    uses = {
        "sft": {"model", "min_reward", "force"},
        "messages": {"model", "min_reward", "force"},
        "preferences": {"model", "margin", "force"},
        "model": set(),
        **{each: {"env_args", "data", "columns", "split", "force"} for each in _OF_TASKS},
    }
    if format not in uses:
        raise UsageError(f"Unknown format {format!r}. {suggest(format, uses)}")
    given: Values = {
        "model": model,
        "min_reward": min_reward,
        "margin": margin,
        "force": force or None,
    }
    given |= {
        "env_args": env_args or None,
        "data": data,
        "columns": columns or None,
        "split": split,
    }
    for name, value in given.items():
        if value is not None and name not in uses[format]:
            raise UsageError(f"{name} has no effect on the format {format}.")
    path, console = Path(out).expanduser(), Console(quiet)
    if format != "model" and atomic.destination(path).exists() and not force:
        raise UsageError(f"{path} exists already. Give another --out, or --force.")
    if format in _OF_TASKS:
        taskset = TaskSet(source, env_args or {}, data, columns)
        name = source if isinstance(source, str) else getattr(source, "__name__", "forkgym")
        count = run_sync(closing_idle(task_files.write(taskset, name, format, split, path)))
        return console.say(f"Wrote {count} tasks to {path}.")
    source = Path(source).expanduser()
    if format == "model":
        if not (trained := checkpoints.run_of(source)):
            raise UsageError(f"{source} is neither a training run nor one of its checkpoints.")
        command = merged_model.write(StoredRun.open(trained), source, path)
        return console.say(f"Wrote {path}. Its prompt is in {AGENT}. To serve it: {command}")
    stored = StoredRun.open(source)
    word = episodes.Wording(stored, model)
    if format != "preferences":
        rows = partial(episodes.demonstrations, min_reward=min_reward, by_turn=format == "sft")
        missing = "finished episode that succeeded, or reached --min-reward if that is given"
    else:
        rows = partial(episodes.preferences, margin=max(margin or 0, 1e-9))
        missing = "sibling turns that differ in value. An evaluation needs --samples 2 or more"
    return console.say(f"Wrote {episodes.write(stored, path, word, rows, missing)} rows to {path}.")


def run(env: Any, model: Any, task: Mapping[str, Any], **settings: Any) -> Episode:
    """Play one task, and store nothing. `model` and `settings` are as for `evaluate`.

    An episode that ends in an error raises it, since it has no score.
    """
    _refuse_while_importing("run")
    if not isinstance(task, Mapping):
        raise UsageError(
            "task must be a row, as a dict with the fields that the environment reads."
        )
    for key in sorted(settings.keys() & {"data", "out", "samples", "limit", "split", "quiet"}):
        raise UsageError(
            f"forkgym.run plays one task once and stores nothing, so it takes no {key}."
        )
    with tempfile.TemporaryDirectory() as out:
        evaluate(env=env, model=model, data=[dict(task)], out=out, quiet=True, **settings)
        (tree,) = read_trees(out)
    return last_attempts(tree)[0]


def for_trl(
    env: Any,
    *,
    env_args: dict[str, Any] | None = None,
    data: Any = None,
    columns: dict[str, str] | None = None,
    wrappers: Sequence[dict[str, Any]] = (),
    act: bool = False,
    max_turns: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """The data sets, `environment_factory` and `reward_funcs` for TRL's `GRPOTrainer(**...)`.

    TRL goes on only after tool calls, so for a dialogue or a game `act` adds a tool to speak by.
    """
    if max_turns is not None and max_turns < 1:
        raise UsageError("max_turns must be 1 or more.")
    require("datasets", "TRL's data sets", "datasets")
    factory = trl.Factory((env, env_args or {}, data, columns, wrappers), act, seed, max_turns)
    factory()  # so that a tool which TRL cannot offer is refused here
    return {
        "train_dataset": factory.dataset(held_out=False),
        "eval_dataset": factory.dataset(held_out=True),
        "environment_factory": factory,
        "reward_funcs": trl.forkgym_reward,
    }


def _refuse_while_importing(name: str) -> None:
    if file := importing.get():
        raise UsageError(
            f"{file} calls forkgym.{name} when it is imported. Put that call under "
            'if __name__ == "__main__":'
        )
