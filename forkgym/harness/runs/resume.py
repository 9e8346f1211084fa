"""Describe a run in `config.toml`, decide whether a folder may be resumed, and rewind it."""

import contextlib
import datetime
import hashlib
import importlib.metadata
import logging
import os
import platform
import re
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, get_args

import tomli_w

from forkgym.algos.parts import PARTS, SHAPERS
from forkgym.core.errors import UsageError
from forkgym.core.messages import well_formed
from forkgym.core.redaction import without_secrets
from forkgym.core.settings import Settings
from forkgym.harness.config.schema import EvalConfig, RunConfig, TrainConfig
from forkgym.harness.config.values import NONE, OBJECT, flatten, object_name
from forkgym.harness.runs import atomic, checkpoints, earlier, sources, trust
from forkgym.harness.runs.costs import SPENDING
from forkgym.harness.runs.folder import FORMAT, GROWING, HELD_OUT_FILES, StoredRun

log = logging.getLogger(__name__)

_RESULTS = (
    *GROWING,
    *HELD_OUT_FILES,
    SPENDING,
    "scores.jsonl",
    "search.jsonl",
    "changes.jsonl",
    "summary.json",
    "checkpoints",
    "adapters",
)
"""All that a run may replace or delete in its folder. Without a config, these are the user's."""
_PACKAGES = (
    "forkgym",
    "gymnasium",
    "torch",
    "transformers",
    "peft",
    "openai",
    "anthropic",
    "bfcl-eval",
    "playwright",
)
_HASHES = {
    "record.data_hash": "the tasks differ",
    "record.model_hash": "the model's files differ",
    "record.teacher_hash": "the teacher's files differ",
    "record.demonstrations_hash": "the demonstrations differ",
    "record.warm_start_hash": "the warm start's demonstrations differ",
    "record.guide_hash": "the guide's episodes differ",
    "record.template_hash": "the chat template differs",
    "record.syntax_hash": "the call syntax's file differs",
    "record.rescored.trees_hash": "the episodes to rescore differ",
    "record.rescored.original_hash": "the episodes to rescore differ",
}
ADDRESSES = re.compile(r"(.*\.(judge|user)\.)?base_url")
"""The settings that name the server of the model, of a judge or of a simulated user."""
# The settings that may change on resuming.
# They change where, how fast or how long a run goes, but not what it computes. Data files may
# move, since their content is compared.
MAY_CHANGE_ON_RESUME = re.compile(
    r"(steps|patience|(time|token)_limit|concurrency|base_url|data|eval_data|checkpoint_every"
    r"|agent_timeout|(warm_start\.)?demonstrations|keep_checkpoints|track|by|max_cost|require"
    r"|max_error_rate|trust|split|(vllm|ray|holdout|search)\..*"
    r"|validation\.(every|end_on_best)|compute\.(?!dtype).*"
    r"|server\.(?!model|omit|reasoning_effort|extra_body|headers\.).*"
    r"|record\.(versions\..*|env_source|tasks_hash|planned_tasks|rescored\.source)"
    r"|learner\.(pack_tokens|recompute|max_logprob_gap)|mix\.\d+\.(eval_)?data"
    r"|.*\.(judge|user|endpoint)\.(base_url|api_key_env|timeout|retries|requests_per_minute"
    r"|\w+_price|headers_env\..*|prompt_cache))"
)


def describe_run(
    config: RunConfig,
    kind: str,
    env_files: list[Path],
    makers: Sequence[Any],
    parts: Mapping[str, Any] | None = None,
    **record: Any,
) -> dict[str, Any]:
    """What `config.toml` holds. It is itself a config file, from which the run can be repeated.

    `env_files` define the environment's classes, and `makers` and `parts` are as in
    `sources.describe`. `record` has further facts to compare on resuming.
    """
    versions = {"python": platform.python_version()}
    for package in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    values = config.model_dump(exclude={"out"}, exclude_none=True)
    syntax_file = config.chat.syntax.rpartition(":")[0]
    if os.path.isdir(config.model):
        record["model_hash"] = fingerprint(Path(config.model))
    if os.path.isdir(getattr(config, "teacher_model", None) or ""):
        record["teacher_hash"] = fingerprint(Path(values["teacher"]))
    record["shaping_order"] = [label for label, own in values.get("shaping", {}).items() if own]
    if config.chat.template:
        record["template_hash"] = fingerprint(Path(config.chat.template))
    if os.path.isabs(guide := values.get("guide", {}).get("source", "")):
        trees = Path(guide) / "trees.jsonl" if os.path.isdir(guide) else Path(guide)
        record["guide_hash"] = fingerprint(trees)
    if syntax_file.endswith(".py"):
        record["syntax_hash"] = fingerprint(Path(syntax_file))
    record["env_hash"] = "".join(map(fingerprint, [*env_files, *_named_code(values)]))
    known = {key: value for key, value in record.items() if value}
    values["record"] = {"format": FORMAT, "kind": kind, **known, "versions": versions}
    described = dict(without_secrets(_storable(values)))
    # Only now, or the hash of a notebook's variable called `secret` would be taken for a key.
    described["record"]["sources"] = _storable(sources.describe(config, makers, parts or {}))
    return described


def fixed_settings(config: RunConfig) -> dict[str, Any]:
    """The settings that decide what a run computes, by their dotted names and without secrets."""
    values = without_secrets(_storable(config.model_dump(exclude={"out"})))
    return {key: value for key, value in flatten(values) if not MAY_CHANGE_ON_RESUME.fullmatch(key)}


def resumes(folder: Path, described: dict[str, Any], has_results: Callable[[], bool]) -> bool:
    """Whether the folder holds this same run. Refuses one that holds another run's results.

    An evaluation that only forkgym's own grading code sets apart is moved to `earlier-N`, since the
    user has changed nothing, and the same command must go on working.
    """
    if not (folder / "config.toml").exists():
        if files := [name for name in _RESULTS if (folder / name).exists()]:
            raise UsageError(f"{folder} has a {files[0]} but no config.toml. Give another --out.")
        return False
    try:
        run = StoredRun.open(folder)
    except UsageError as error:
        raise UsageError(f"{error} Or give another --out.") from None
    stored, kind = without_secrets(run.config), run.kind  # an earlier version stored keys
    if (command := _command(stored)) != _command(described):
        raise UsageError(f"{folder} holds the results of `forkgym {command}`. Give another --out.")
    found = sources.changes(run.config["record"], described["record"])
    changes = [*dict.fromkeys(found.models + _changed_settings(stored, described))]
    if kind == "eval":
        changes += found.environment
    # Mending code must not cost a training run its steps. But a finished one would use none of it.
    elif found.algorithm and (run.summary() or {}).get("steps") == described["steps"]:
        changes += found.algorithm
    if not (changes or found.graders or found.notes):
        return True
    if not has_results():
        return False
    if changes:
        raise UsageError(
            f"{folder} holds a run with other settings: {'; '.join(changes)}. Give another --out, "
            "or the same settings to resume it."
        )
    if kind == "eval" and found.graders:
        earlier.set_evaluation_aside(folder, "; ".join(found.graders))
        return False
    if kind == "eval":
        log.warning("Warning: the stored episodes are kept, although %s.", "; ".join(found.notes))
    return True


def _command(config: Mapping[str, Any]) -> str:
    """The command that writes a run with this config."""
    return "rescore" if "rescored" in config["record"] else str(config["record"]["kind"])


def _changed_settings(stored: dict[str, Any], described: dict[str, Any]) -> list[str]:
    """A phrase for each change to a setting, or to the data, that forbids resuming."""
    before, now = dict(flatten(stored)), dict(flatten(described))
    # A setting that the stored run lacks counts as its default, which is how forkgym behaved
    # before that setting existed.
    before = {key: value for key, value in _defaults(now) if key in now} | before
    is_gone = "record.model_hash" in before and "record.model_hash" not in now
    if is_gone and now["model"] == before["model"]:
        raise UsageError(
            f"{now['model']}, which the run started from, is gone. Restore it to resume."
        )

    # A file may move, where its content is compared.
    in_both = before.keys() & now.keys()
    skipped = {"record.env_hash", "chat.template"}
    for key in ("model", "teacher"):
        if f"record.sources.models.{key}" in in_both:
            skipped |= {key, f"record.{key}_hash"}
        elif f"record.{key}_hash" in in_both:
            skipped.add(key)
    if "record.sources.models.call syntax" in in_both:
        skipped.add("record.syntax_hash")
    for values in (before, now):
        if "record.env_hash" in values and ".py:" in values["env"]:
            values["env"] = os.path.basename(values["env"])

    changes = []
    for key in sorted(before.keys() | now.keys()):
        if before.get(key) == now.get(key) or key in skipped or key.startswith("record.sources."):
            continue
        change = f"{key} was {before.get(key)!r} and is {now.get(key)!r}"
        # Two servers can give different models the same name. Training checks the weights itself.
        if now["record.kind"] == "eval" and ADDRESSES.fullmatch(key):
            changes.append(
                f"{change} (if the same server has moved, change it in the run's config.toml)"
            )
        elif not MAY_CHANGE_ON_RESUME.fullmatch(key):
            changes.append(_HASHES.get(key, change))
    if now["model"].startswith(OBJECT) and _command(described) != "rescore":
        changes.append("the model is a Python object, which may have changed")
    return changes


def write_config(folder: Path, described: dict[str, Any]) -> None:
    """Write the result of `describe_run` to the folder's `config.toml`."""
    atomic.replace(folder / "config.toml", [tomli_w.dumps(described)])
    # With `trust`, its code may be a stranger's, which is accepted for this run alone.
    if described["record"]["kind"] == "eval" and not described["trust"]:
        trust.remember(described)  # so that it can be rescored
    if "rescored" not in described["record"]:  # a rescoring only copies its source's server
        trust.remember_server(described)


def _defaults(settings: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield the default settings of this kind of run, and of the built-in parts that it names."""
    kinds: dict[str, type[Settings] | None]
    kinds = {"": EvalConfig if settings["record.kind"] == "eval" else TrainConfig}
    for key, name in settings.items():
        section = key.removesuffix(".name")
        if section in PARTS or re.fullmatch(r"shaping\.[^.]+", section):
            kinds[f"{section}."] = PARTS.get(section, SHAPERS).get(name)
    while kinds:
        prefix, kind = kinds.popitem()
        if kind is None:
            continue
        for name, field in kind.model_fields.items():
            if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
                kinds[f"{prefix}{name}."] = field.annotation
            # A field that allows None is skipped: its absence may mean that it was None.
            elif not field.is_required() and type(None) not in get_args(field.annotation):
                yield prefix + name, _storable(field.get_default(call_default_factory=True))


def _named_code(values: Mapping[str, Any]) -> Iterator[Path]:
    """The files of wrappers, users and scorers that are given as `FILE.py:name`."""
    for key, value in flatten(values):
        is_argument = re.match(r"(mix\.\d+\.)?(env_args|wrappers)\.", key)
        if not (is_argument and isinstance(value, str)):
            continue
        if match := re.fullmatch(r"(.+\.py):\w+", value):
            yield Path(match[1])


def fingerprint(path: Path) -> str:
    """A hash of a file, or of a model folder's weights, as the first release computed it.

    It serves to recognise that release's runs. Of a large file it reads only 256 evenly spread
    pieces, so `sources` has its own hashes, of every byte.
    """
    weights = {*path.glob("*.safetensors"), *path.glob("*.bin")} if path.is_dir() else {path}
    total = hashlib.blake2b(digest_size=8)
    for each in sorted(weights):
        with contextlib.suppress(OSError), each.open("rb") as file:  # loading it will say why
            size = each.stat().st_size
            for start in range(0, size, max(2**16, size // 256)):
                file.seek(start)
                total.update(file.read(2**16))
    return total.hexdigest()


def _storable(value: Any) -> Any:
    """A value as TOML can hold it: None becomes `NONE`, and a Python object becomes its name."""
    if value is None:
        return NONE
    if isinstance(value, Mapping):
        return {str(key): _storable(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_storable(item) for item in value]
    if isinstance(value, str | Path):
        return well_formed(str(value))
    plain = isinstance(value, int | float | datetime.date | datetime.time)
    return value if plain else object_name(value)


def checkpoint_to_resume(folder: Path, described: dict[str, Any]) -> Path | None:
    """The folder's last checkpoint, or None to start afresh. Refuses another run's folder."""
    same = resumes(folder, described, lambda: has_trained(folder))
    last = checkpoints.latest(folder) if same else None
    if not last and has_trained(folder):
        raise UsageError(
            f"{folder} holds a run but no step-N checkpoint to resume. Give another --out."
        )
    return last


def has_trained(folder: Path) -> bool:
    """Whether starting afresh would destroy more than the work since a checkpoint."""
    copies = (folder / "checkpoints" / name for name in ("last", "best"))
    finished = (folder / "summary.json").exists()
    return (
        finished
        or any(checkpoints.steps(folder))
        or any(c.is_dir() and not c.is_symlink() for c in copies)
    )


def rewind(folder: Path, state: checkpoints.TrainState, *, fresh: bool) -> None:
    """Drop what was written after the checkpoint, so that no step is recorded twice."""
    for name in GROWING:
        path, size = folder / name, state.sizes.get(name, 0)
        if atomic.size(path) < size:
            log.warning("%s has lost lines since the checkpoint. They stay missing.", path)
            size = path.read_bytes().rfind(b"\n") + 1 if path.exists() else 0
        if atomic.size(path) > size:
            os.truncate(path, size)
    (folder / "summary.json").unlink(missing_ok=True)
    if fresh:
        for name in HELD_OUT_FILES:
            (folder / name).unlink(missing_ok=True)
        shutil.rmtree(folder / "checkpoints", ignore_errors=True)
