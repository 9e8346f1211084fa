"""`forkgym.train`, `forkgym.evaluate` and `forkgym.check`."""

from typing import Any

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import UsageError
from forkgym.core.loading import importing
from forkgym.envs.check.report import Report
from forkgym.envs.spares import tidied
from forkgym.harness import sources
from forkgym.harness.checking import run_check
from forkgym.harness.config import RunConfig
from forkgym.harness.evaluation import run_evaluation
from forkgym.harness.mix import Mix
from forkgym.harness.progress import Display
from forkgym.harness.training import run_training
from forkgym.harness.workload import Workload


def train(
    config: sources.File | None = None, *, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Train `model` on `env`, and return what `summary.json` holds.

    `settings` are the keys of a config file, with a dict for a section, and override the file.
    `env` may also be a class or a function, `data` and `eval_data` lists of rows, and `growth`,
    `credit`, `loss` and `schedule` objects.
    """
    _refuse_while_importing("train")
    checked, objects = sources.train_config(config, settings)
    run = run_training(checked, objects, _workload(checked, objects), Display(quiet))
    return run_sync(tidied(run))


def evaluate(
    config: sources.File | None = None, *, quiet: bool = False, **settings: Any
) -> dict[str, Any]:
    """Evaluate `model` on `env`, and return what `summary.json` holds.

    Settings are given as to `train`. `model` may also be a training run's folder, `"oracle"`, a
    policy, or a function `script(task, messages)` that returns the next reply.
    """
    _refuse_while_importing("evaluate")
    checked, objects = sources.eval_config(config, settings)
    run = run_evaluation(checked, objects, _workload(checked, objects), Display(quiet))
    return run_sync(tidied(run))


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


def _workload(config: RunConfig, objects: dict[str, Any]) -> Workload:
    env, data = objects.get("env", config.env), objects.get("data", config.data)
    if config.mix:
        return Mix(config, data)
    return Workload(env, config.env_args, data, config.columns, config.wrappers)


def _refuse_while_importing(name: str) -> None:
    if file := importing.get():
        raise UsageError(
            f"{file} calls forkgym.{name} when it is imported. Put that call under "
            'if __name__ == "__main__":'
        )
