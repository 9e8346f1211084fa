"""The settings of a rescoring: the stored run's, under those of the user that concern grading."""

import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, suggest
from forkgym.core.redaction import remember_secrets, without_secrets
from forkgym.core.settings import checked
from forkgym.envs.benchmarks.benchmark import Benchmark
from forkgym.envs.benchmarks.catalogue import find_benchmark
from forkgym.envs.data.rows import is_hub
from forkgym.harness.config.objects import LiveObjects, gathered
from forkgym.harness.config.paths import with_absolute_paths
from forkgym.harness.config.schema import EvalConfig
from forkgym.harness.config.secret_settings import accept_secrets
from forkgym.harness.config.values import OBJECT, Values, deep_merge, flatten, with_nones
from forkgym.harness.rescore.source import Source
from forkgym.harness.resolve import Evaluation
from forkgym.harness.runs import trust
from forkgym.harness.runs.folder import StoredRun

log = logging.getLogger(__name__)

_WITH_ARGUMENTS = ("env_args", "wrappers", "mix")
OF_THE_ENVIRONMENT = ("env", *_WITH_ARGUMENTS, "data", "columns", "encoding")
_OF_THE_REPORT = ("by", "require", "max_error_rate", "concurrency")
_NOT_INHERITED = ("out", "max_cost", "trust")
MAY_BE_GIVEN = (*OF_THE_ENVIRONMENT, *_OF_THE_REPORT, *_NOT_INHERITED)
_LEFT_BEHIND = ("record", "search", "ray", *_NOT_INHERITED)


def rescoring_config(source: Source, given: Mapping[str, Any]) -> Evaluation:
    """Check a rescoring's settings, and return them with the Python objects among them."""
    _refuse_sampling_settings(given)
    values, objects = replay_settings(source.run, given)
    if _simulated_users(values) != _simulated_users(with_nones(source.run.config)):
        raise UsageError(
            "A simulated user's stored words are given back, so the user cannot be changed, added "
            "or removed. For that, run forkgym eval."
        )
    return Evaluation(checked(EvalConfig, values), objects)


def replay_settings(run: StoredRun, given: Mapping[str, Any]) -> tuple[Values, LiveObjects]:
    """A run's settings under the `given` ones, which must be among `MAY_BE_GIVEN`.

    Where the run's data is not to be had, `data` is a label with no object behind it. The stored
    tasks take its place once they are loaded.

    Raises:
        UsageError: If the run's environment is not trusted, or lacks a key or a Python object.
    """
    written = run.config
    remember_secrets(written)  # an earlier version stored them, and a refusal quotes a setting
    stored = {k: v for k, v in with_nones(written).items() if k not in _LEFT_BEHIND}
    inherited = {key: stored.pop(key) for key in MAY_BE_GIVEN if key in stored}
    if file_and_name := written["record"].get("env_source"):  # it was given as a Python class
        inherited["env"] = file_and_name
    benchmark = find_benchmark(stored["benchmark"]) if "benchmark" in stored else None
    if benchmark and isinstance(given.get("data"), str | os.PathLike):
        given = _with_data_as_argument(given, benchmark)
    lacks_data = given.get("data") is None and _is_gone(inherited.get("data"), benchmark)
    if lacks_data:
        # The stored tasks have their fields' final names.
        inherited = {k: v for k, v in inherited.items() if k not in ("data", "columns", "encoding")}

    values, objects = gathered(inherited, given)
    own, _ = gathered({}, given)
    trust.check(run.folder.absolute() / "config.toml", written, stored | values, own)
    accept_secrets(values)  # the model's keys are not needed, and stay left out
    for key, value in flatten({key: values[key] for key in _WITH_ARGUMENTS if key in values}):
        if isinstance(value, str) and value.startswith(OBJECT):
            raise UsageError(
                f"{key} was the Python object {value.removeprefix(OBJECT)}. Give it again."
            )
    if lacks_data:
        values["data"] = f"{OBJECT}list"
    return stored | values, objects


def _refuse_sampling_settings(given: Mapping[str, Any]) -> None:
    for key, value in given.items():
        if key in MAY_BE_GIVEN or value is None:
            continue
        if key not in EvalConfig.model_fields:
            raise UsageError(f"Unknown setting {key!r}. {suggest(key, MAY_BE_GIVEN)}")
        raise UsageError(
            f"{key} decides how episodes are played, and rescoring plays none. It takes "
            f"{', '.join(MAY_BE_GIVEN)}."
        )


def _with_data_as_argument(given: Mapping[str, Any], benchmark: Benchmark) -> Values:
    """Move `data` to the environment's argument that takes it, if the benchmark names one."""
    values = dict(given)
    if (argument := benchmark.data_argument) is None:
        return values
    data = with_absolute_paths({"data": os.fspath(values.pop("data"))}, Path())["data"]
    return deep_merge(values, {"env_args": {argument: data}})


def _is_gone(data: object, benchmark: Benchmark | None) -> bool:
    """Whether a run's `data` was rows in Python, or a file that is no longer there."""
    if not isinstance(data, str) or is_hub(data):
        return False
    if data.startswith(OBJECT):
        return True
    can_be_fetched = benchmark and benchmark.data and data == str(benchmark.data.path)
    if can_be_fetched or os.path.exists(data):
        return False
    log.warning("%s is not here, so the tasks are taken as the run stored them.", data)
    return True


def _simulated_users(values: Values) -> list[tuple[str, Any]]:
    """The settings that say who plays each simulated user, and each wrapper that adds one."""
    own = {key: values[key] for key in _WITH_ARGUMENTS if key in values}
    flat = dict(flatten(without_secrets(own)))
    found = []
    for key, value in flat.items():
        table, _, name = key.partition(".user.")
        if f"{table}.user.model" in flat:
            found.append((name, value))
        elif key.endswith(".user") and (value == "script" or ".py:" in str(value)):
            found.append(("player", os.path.basename(value)))  # its file may have moved
        elif key.endswith(".name") and value == "simulated_user":
            found.append(("wrapper", value))
    return sorted(found, key=repr)
