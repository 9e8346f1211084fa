"""The functions of the `forkgym` package that run or read a whole job."""

import os
import signal
import tempfile
import threading
from collections.abc import Callable, Mapping, Sequence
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
from forkgym.envs.spares import tidied
from forkgym.harness import (
    checkpoints,
    comparison,
    curves,
    export_data,
    export_model,
    export_tasks,
    files,
    sources,
    suite,
    trl,
)
from forkgym.harness.attempts import last_attempts
from forkgym.harness.checking import run_check
from forkgym.harness.config import EvalConfig, TrainConfig
from forkgym.harness.evaluation import requirements_of, run_evaluation
from forkgym.harness.inheritance import AGENT
from forkgym.harness.progress import Display
from forkgym.harness.stored_run import StoredRun
from forkgym.harness.training import run_training
from forkgym.harness.values import File, Values, read_config
from forkgym.harness.workload import Workload
from forkgym.harness.workloads import workload_of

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
    return _train(*sources.train_config(config, settings), quiet, dry_run)


def sft(config: File | None = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Train `model` to imitate `demonstrations`, by default those of the oracle of `env`.

    It is `train` with a recipe that samples nothing, so it takes and returns the same.
    """
    _refuse_while_importing("sft")
    return _train(*sources.sft_config(config, settings), quiet)


def _train(checked: TrainConfig, objects: Values, quiet: bool, dry: bool = False) -> dict[str, Any]:
    if place()[0] and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first rank needs the others to save
    with (
        tempfile.TemporaryDirectory(prefix=".dry-run-", dir=".") if dry else nullcontext() as trial
    ):
        trial = trial and os.path.abspath(trial)  # here, where a server or a rank can see it too
        run = run_training(checked, objects, workload_of(checked, objects), Display(quiet), trial)
        return run_sync(tidied(run))


def evaluate(config: File | None = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Evaluate `model` on `env`, and return what `summary.json` holds.

    Settings are given as to `train`. `model` may also be a training run's folder, `"oracle"`, a
    policy, or a function `script(task, messages)` that returns the next reply. With `envs` or
    `models`, which are lists of settings, it evaluates a suite.
    """
    _refuse_while_importing("evaluate")
    stored, display = read_config(config) if config else {}, Display(quiet)

    def prepare(checked: EvalConfig, objects: Values) -> Callable[[EvalConfig], dict[str, Any]]:
        requirements_of(checked)
        workload = workload_of(checked, objects)
        return lambda final: run_sync(tidied(run_evaluation(final, objects, workload, display)))

    if suite.is_suite(stored, settings):
        return suite.run_suite(stored, settings, prepare, display)
    checked, objects = sources.eval_config(stored, settings)
    return prepare(checked, objects)(checked)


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
    return run_sync(tidied(run_check(given, limit, seed, max_turns, Display(quiet))))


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
        files.destination(each) for each in ([out] if isinstance(out, str | os.PathLike) else out)
    ]
    if len({run.kind for run in found}) != 1:
        raise UsageError(
            "Give either evaluations or training runs. To score one, use forkgym eval."
        )
    if len({run.folder.resolve() for run in found}) < len(found):
        raise UsageError("A run is given twice.")
    if found[0].kind == "train":
        return curves.compare(found, metric, x or "steps", paths, Display(quiet))
    if metric or x:
        raise UsageError("metric and x are for training runs.")
    return comparison.compare(found, paths, Display(quiet))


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
    path, display = Path(out).expanduser(), Display(quiet)
    if format != "model" and files.destination(path).exists() and not force:
        raise UsageError(f"{path} exists already. Give another --out, or --force.")
    if format in _OF_TASKS:
        workload = Workload(source, env_args or {}, data, columns)
        name = source if isinstance(source, str) else getattr(source, "__name__", "forkgym")
        count = run_sync(tidied(export_tasks.write(workload, name, format, split, path)))
        return display.say(f"Wrote {count} tasks to {path}.")
    source = Path(source).expanduser()
    if format == "model":
        if not (trained := checkpoints.run_of(source)):
            raise UsageError(f"{source} is neither a training run nor one of its checkpoints.")
        command = export_model.write(StoredRun.open(trained), source, path)
        return display.say(f"Wrote {path}. Its prompt is in {AGENT}. To serve it: {command}")
    stored = StoredRun.open(source)
    word = export_data.Wording(stored, model)
    if format != "preferences":
        rows = partial(export_data.demonstrations, min_reward=min_reward, by_turn=format == "sft")
        missing = "finished episode that succeeded, or reached --min-reward if that is given"
    else:
        rows = partial(export_data.preferences, margin=max(margin or 0, 1e-9))
        missing = "sibling turns that differ in value. An evaluation needs --samples 2 or more"
    return display.say(
        f"Wrote {export_data.write(stored, path, word, rows, missing)} rows to {path}."
    )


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
