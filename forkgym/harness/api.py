"""The functions of the `forkgym` package that run or read a whole job."""

import os
import signal
import tempfile
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Literal

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import UsageError, require
from forkgym.core.garbage import free_models
from forkgym.core.loading import importing
from forkgym.core.tree import Episode
from forkgym.core.tree_format import read_trees
from forkgym.engine.settings import place
from forkgym.envs.benchmarks.catalogue import find_benchmark
from forkgym.envs.check.report import Report
from forkgym.envs.resource_pool import closing_idle
from forkgym.harness import resolve, trl
from forkgym.harness.check.run import run_check
from forkgym.harness.compare.runs import compare_runs
from forkgym.harness.config.config_file import read_config
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.config.values import File
from forkgym.harness.console import Console
from forkgym.harness.evaluation import run as evaluation_run
from forkgym.harness.evaluation import suite
from forkgym.harness.export.formats import ExportOptions, write_export
from forkgym.harness.metrics.attempts import last_attempts
from forkgym.harness.rescore.run import Options
from forkgym.harness.rescore.suite import rescore_folder
from forkgym.harness.rollout.setup import taskset_of
from forkgym.harness.training.agreement import with_other_ranks
from forkgym.harness.training.run import run_training


def train(
    config: File | None = None, *, dry_run: bool = False, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train a model on an environment, or resume the run that is in the folder `out`.

    Args:
        config: A TOML file of settings.
        dry_run: Only time a few steps and measure the memory. Nothing is saved.
        quiet: Print no progress and no results.
        **settings: The keys of a config file, with a dict for a section. They override the file.
            Some also take Python objects: `env` a class or a function, `data` and `eval_data`
            lists of rows, and `growth`, `credit`, `loss`, `schedule`, `curriculum` and each of
            `shaping` the part itself. In place of `env`, `agent` is a command, or a function
            `agent(task, base_url)` that returns a reward.

    Returns:
        The contents of the run's `summary.json`. A dry run returns the peak memory (`peak_gb`)
        and the projected time (`projected_seconds`) instead.

    Raises:
        UsageError: If a setting or an input is wrong, or `out` holds a different run.
        ForkgymError: If the run cannot go on, as when all of a step's episodes end in errors.

    Example:
        >>> run = forkgym.train(env="forkgym/Directory-v0", model="Qwen/Qwen3-0.6B", steps=10)
        >>> before, after = run["eval_before"]["success_rate"], run["eval_after"]["success_rate"]
    """
    _refuse_while_importing("train")
    with with_other_ranks():
        return _train(*resolve.train_config(config, settings), quiet, dry_run)


def sft(config: File | None = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Fine-tune a model to imitate demonstrations. This is `train` with a supervised recipe.

    Args:
        config: A TOML file of settings. If it is written for reinforcement learning, its
            algorithm, length and `out` are ignored.
        quiet: Print no progress and no results.
        **settings: As for `train`. `demonstrations` names run folders, files of trees or of
            chats, or `"oracle"`. The default is the oracle, the scripted solution of `env`.

    Returns:
        The contents of the run's `summary.json`.

    Raises:
        UsageError: If a setting is wrong, `algo` is not supervised, or there is nothing to imitate.

    Example:
        >>> run = forkgym.sft(env="forkgym/Directory-v0", model="Qwen/Qwen3-0.6B", steps=10)
        >>> model_folder = run["checkpoint"]
    """
    _refuse_while_importing("sft")
    with with_other_ranks():
        return _train(*resolve.sft_config(config, settings), quiet)


def _train(
    checked: TrainConfig, objects: LiveObjects, quiet: bool, dry: bool = False
) -> dict[str, Any]:
    rank, _ = place()
    if rank != 0 and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # the first rank needs the others to save
    with ExitStack() as stack:
        stack.callback(free_models)
        trial = None
        if dry:
            # In the working folder, where a server or a rank can see it too.
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix=".dry-run-", dir="."))
            trial = os.path.abspath(folder)
        run = run_training(checked, objects, taskset_of(checked, objects), Console(quiet), trial)
        return run_sync(closing_idle(run))


def evaluate(config: File | None = None, *, quiet: bool = False, **settings: Any) -> dict[str, Any]:
    """Score a model on an environment's tasks, or resume the evaluation in the folder `out`.

    Args:
        config: A TOML file of settings, which may be a training config.
        quiet: Print no progress and no results.
        **settings: Given as to `train`. `model` may also be a training run's folder, `"oracle"`,
            a policy, or a function `script(task, messages)` that returns the next reply. With
            `envs` or `models`, which are lists of settings, a suite is run: every model is
            evaluated on every environment.

    Returns:
        The contents of the evaluation's `summary.json`. A suite lists its evaluations in `runs`.

    Raises:
        UsageError: If a setting or an input is wrong, or `out` holds a different run.
        ForkgymError: If there is nothing to score, as when every episode ends in an error.

    Example:
        >>> summary = forkgym.evaluate(env="forkgym/Directory-v0", model="oracle", limit=8)
        >>> success_rate = summary["success_rate"]
    """
    _refuse_while_importing("evaluate")
    stored = read_config(config) if config else {}
    console = Console(quiet)
    if suite.is_suite(stored, settings):
        return suite.run_suite(stored, settings, console)
    evaluation = resolve.eval_config(stored, settings)
    return evaluation_run.evaluate(evaluation, evaluation_run.prepare(evaluation), console)


def rescore(
    run: File,
    *,
    ignore: str | Sequence[str] = (),
    repeat_effects: bool = False,
    quiet: bool = False,
    **settings: Any,
) -> dict[str, Any]:
    """Grade an evaluation's stored episodes again, into a new folder and without sampling.

    Each episode's replies are played through the environment as it is now. Where the model would
    have been shown something else before a reply, the episode has diverged, and is an error.

    Args:
        run: The folder of an evaluation or of a suite. It is not changed.
        ignore: Regular expressions for text that may differ in a replay, such as dates.
        repeat_effects: Replay an environment that does not fork, whose calls may write outside it.
        quiet: Print no progress and no results.
        **settings: Given as to `evaluate`, and overriding the run's: `env`, `env_args`, `wrappers`,
            `mix`, `data`, `columns`, `encoding`, `by`, `require`, `max_error_rate` and
            `concurrency`. Also `max_cost`, `trust` and `out`, which are not taken from the run. The
            default `out` is `runs/NAME-rescored`.

    Returns:
        The contents of the new folder's `summary.json`, whose `rescored` says what changed.

    Raises:
        UsageError: If a setting is wrong or concerns sampling, or the run cannot be replayed.
        ForkgymError: If there is nothing to score, as when every episode has diverged.

    Example:
        >>> summary = forkgym.rescore("runs/baseline", out="runs/baseline-mended")
        >>> before, now = summary["rescored"]["before"]["success_rate"], summary["success_rate"]
    """
    _refuse_while_importing("rescore")
    options = Options([ignore] if isinstance(ignore, str) else ignore, repeat_effects)
    return rescore_folder(run, settings, options, Console(quiet))


def check(
    env: Any = None,
    *,
    benchmark: str | None = None,
    model: File | None = None,
    chat: dict[str, Any] | None = None,
    env_args: dict[str, Any] | None = None,
    data: Any = None,
    columns: dict[str, str] | None = None,
    encoding: str | None = None,
    limit: int = 8,
    max_turns: int | None = None,
    seed: int = 0,
    quiet: bool = False,
) -> Report:
    """Audit an environment: its determinism, forks, tools, oracle and rewards. Or audit a model.

    Args:
        env: A registered id, `FILE.py:Name`, a class, or a function that makes an environment.
            Or a `.toml` config, all of whose environments are checked with their wrappers and
            data. The other arguments override its settings.
        benchmark: A benchmark's name, in place of `env`. Its tasks are fetched if need be.
        model: A model's id or folder, or a run's folder, whose chat template and architecture are
            checked without its weights.
        chat: The `[chat]` settings with which `model` is checked, such as `syntax`.
        env_args: Keyword arguments for the environment.
        data: A task file or a list of rows, in place of the environment's own tasks.
        columns: For each field that the environment reads, the column of `data` that holds it.
        encoding: The encoding of a task file that is not UTF-8, such as `"cp1252"`.
        limit: How many tasks to draw.
        max_turns: The most turns in an episode. By default a config's limit; without a config,
            100, or the environment's own limit if that is more.
        seed: Chooses the tasks and seeds their episodes.
        quiet: Do not print the findings.

    Returns:
        A report with `passed` and `findings`. A failed check is reported there, and not raised.

    Raises:
        UsageError: If an argument is wrong, or the environment or its tasks cannot be loaded.

    Example:
        >>> report = forkgym.check("examples/stock/stock.py:Stock")
        >>> failed = [each.text for each in report.findings if each.status == "failed"]
    """
    _refuse_while_importing("check")
    if benchmark is not None:
        if env is not None:
            raise UsageError("Give an environment or a benchmark to check, and not both.")
        env = find_benchmark(benchmark)
    given = {"env_args": env_args or {}, "data": data, "columns": columns, "encoding": encoding}
    given["max_turns"] = max_turns
    name = None if model is None else str(model)
    audit = run_check(env, name, chat or {}, given, limit, seed, Console(quiet))
    return run_sync(closing_idle(audit))


def compare(
    *runs: File,
    metric: str | None = None,
    x: str | None = None,
    out: File | Sequence[File] = (),
    quiet: bool = False,
) -> dict[str, Any]:
    """Compare evaluations task by task with the first of them, or training runs by their curves.

    Args:
        *runs: Run folders, either all evaluations or all training runs.
        metric: For training runs, `train/KEY` or `validation/KEY`. By default the validation's
            success rate, where all runs have one.
        x: For training runs, the horizontal axis: `steps` (the default), `tokens` or `seconds`.
        out: One or more files to write: `.json`, and for training runs also `.csv`, `.png`, `.pdf`.
        quiet: Do not print the comparison.

    Returns:
        For evaluations, a dict whose `comparisons` give each run's difference from the first, with
        a 95% interval. For training runs, a dict whose `groups` give one mean curve for each set
        of runs that differ only in their seed.

    Raises:
        UsageError: If an argument is wrong, or the runs differ in kind, environment or data.

    Example:
        >>> found = forkgym.compare("runs/baseline", "runs/other")
        >>> gain = found["comparisons"][0]["mean_reward"]["difference"]
    """
    return compare_runs(runs, metric, x, out, Console(quiet))


def export(
    source: Any,
    format: Literal["sft", "messages", "preferences", "model", "swe-bench", "tasks", "verl"],
    out: File,
    *,
    model: str | None = None,
    min_reward: float | None = None,
    margin: float | None = None,
    env_args: dict[str, Any] | None = None,
    data: Any = None,
    columns: dict[str, str] | None = None,
    encoding: str | None = None,
    split: str | None = None,
    force: bool = False,
    quiet: bool = False,
) -> None:
    """Write a run's episodes or model, or an environment's tasks, for other tools to use.

    Args:
        source: A run folder. For `model` it may also be a checkpoint. For `tasks` and `verl` it
            is an environment.
        format: What to write. `sft` has a row for each turn of a good episode, and `messages` has
            such episodes whole. `preferences` pairs better and worse sibling turns. `model` is the
            merged model. `tasks` is the task rows, and `verl` is prompts in verl's Parquet layout.
            `swe-bench` is an evaluation's diffs, as predictions for SWE-bench's harness.
        out: The file to write or, for `model`, the folder.
        model: Word the episodes for this model's chat template, and not for the run's own model.
        min_reward: For `sft` and `messages`, the reward that makes an episode good, in place of
            its success.
        margin: For `preferences`, two replies' values must differ by more than this.
        env_args: For `tasks` and `verl`, keyword arguments for the environment.
        data: For `tasks` and `verl`, a task file or a list of rows.
        columns: For each field that the environment reads, the column of `data` that holds it.
        encoding: The encoding of a task file that is not UTF-8, such as `"cp1252"`.
        split: For `tasks` and `verl`, write only the tasks of this split.
        force: Replace the file `out` if it exists.
        quiet: Do not print what was written.

    Raises:
        UsageError: If an argument does not apply to the format, `out` exists already, or there is
            nothing to write.

    Example:
        >>> forkgym.export("runs/first", "sft", "good.jsonl")
        >>> forkgym.export("runs/first/checkpoints/best", "model", "served")
    """
    options = ExportOptions(
        model=model,
        min_reward=min_reward,
        margin=margin,
        force=force,
        env_args=env_args,
        data=data,
        columns=columns,
        encoding=encoding,
        split=split,
    )
    write_export(source, format, out, options, Console(quiet))


def run(env: Any, model: Any, task: Mapping[str, Any], **settings: Any) -> Episode:
    """Play one episode of one task, and store nothing. Each call loads the model anew.

    Args:
        env: The environment, as for `evaluate`.
        model: The model, as for `evaluate`.
        task: A row with the fields that the environment reads.
        **settings: As for `evaluate`, except `data`, `out`, `samples`, `limit`, `split`, `quiet`.

    Returns:
        The episode, with its `turns`, `reward` and `success`.

    Raises:
        UsageError: If the task or a setting is wrong.
        ForkgymError: If the episode ends in an error, since it then has no score.

    Example:
        >>> task = {"question": "How many nuts are in stock?", "stock": {"nuts": 7}, "answer": "7"}
        >>> episode = forkgym.run("examples/stock/stock.py:Stock", "runs/first", task)
        >>> answer, reward = episode.last.message.content, episode.reward
    """
    _refuse_while_importing("run")
    if not isinstance(task, Mapping):
        raise UsageError(
            "task must be a row, as a dict with the fields that the environment reads."
        )
    if refused := settings.keys() & {"data", "out", "samples", "limit", "split", "quiet"}:
        key = min(refused)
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
    encoding: str | None = None,
    wrappers: Sequence[dict[str, Any]] = (),
    act: bool = False,
    max_turns: int | None = None,
    seed: int = 0,
) -> dict[str, Any]:
    """Make the arguments with which TRL's `GRPOTrainer` trains on a forkgym environment.

    Args:
        env: A registered id, `FILE.py:Name`, a class, or a function that makes an environment.
        env_args: Keyword arguments for the environment.
        data: A task file or a list of rows, in place of the environment's own tasks.
        columns: For each field that the environment reads, the column of `data` that holds it.
        encoding: The encoding of a task file that is not UTF-8, such as `"cp1252"`.
        wrappers: Each a dict with a wrapper's `name` and its arguments, innermost first.
        act: Add a tool `act`, through which the model speaks. A dialogue or a game needs it,
            since TRL continues an episode only after a tool call.
        max_turns: The most turns in an episode, where each tool call is one. By default the
            environment's own limit, or else forkgym's.
        seed: Seeds the resets, and chooses the held-out tasks if the data sets none aside.

    Returns:
        A dict of `train_dataset`, `eval_dataset`, `environment_factory` and `reward_funcs`.

    Raises:
        UsageError: If an argument is wrong, `datasets` is not installed, or the environment has
            a tool that TRL cannot offer.

    Example:
        >>> from trl import GRPOConfig, GRPOTrainer
        >>> given = forkgym.for_trl("forkgym/Directory-v0")
        >>> GRPOTrainer("Qwen/Qwen3-0.6B", args=GRPOConfig("out"), **given).train()
    """
    if max_turns is not None and max_turns < 1:
        raise UsageError("max_turns must be 1 or more.")
    require("datasets", "TRL's data sets", "datasets")
    given = (env, env_args or {}, data, columns, wrappers, encoding)
    factory = trl.Factory(given, act, seed, max_turns)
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
