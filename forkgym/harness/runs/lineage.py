"""The runs that a model came from, and what it has seen in them."""

import contextlib
import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.task import Task
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.config.values import with_nones
from forkgym.harness.runs.folder import WARM_START, StoredRun

log = logging.getLogger(__name__)


def runs_behind(model: str) -> Iterator[StoredRun]:
    """Yield the run of which `model` is a checkpoint, then the run it started from, and so on."""
    seen = set()
    # By the path alone, since a run deletes its older checkpoints.
    while (folder := Path(model).parent).name == "checkpoints" and folder not in seen:
        seen.add(folder)
        try:
            yield (run := StoredRun.open(folder.parent))
        except UsageError:
            return
        model = run.config["model"]


def trained_on(model: str, tasks: Sequence[Task]) -> int:
    """How many of the tasks the runs behind a model played or imitated, warm starts included."""
    seen = set()
    folders = [run.folder for run in runs_behind(model)]
    folders += [folder / WARM_START for folder in folders]
    for path in (folder / "trees.jsonl" for folder in folders):
        for tree in _stored_trees(path):
            seen |= {Task(tree["task"]).fingerprint, *tree["meta"].get("imitated", ())}
    return sum(task.fingerprint in seen for task in tasks)


def validated_on(model: str, tasks: Sequence[Task]) -> int:
    """How many of the tasks the runs behind a model validated on, and so chose checkpoints by."""
    seen = set()
    for run in runs_behind(model):
        for tree in _stored_trees(run.folder / "validation_trees.jsonl"):
            if tree["meta"].get("step"):
                break  # every later validation plays the tasks of the first
            seen.add(Task(tree["task"]).fingerprint)
    return sum(task.fingerprint in seen for task in tasks)


def _stored_trees(path: Path) -> Iterator[dict[str, Any]]:
    # The run may be writing a line at this moment, or its trees may have been deleted.
    with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
        yield from map(json.loads, file)


def holdout_seed(model: str, seed: int) -> int:
    """The seed that chooses the held-out tasks: that of the model's first run, or else `seed`.

    Later runs thus validate on no task that the first one trained on.
    """
    for run in runs_behind(model):  # from the latest run back to the first
        seed = int(run.config["seed"])
    return seed


def warn_of_changes(config: TrainConfig) -> None:
    """Warn of each setting by which this run prompts the model differently from its last run."""
    if not (run := next(runs_behind(config.model), None)):
        return
    before, now = with_nones(run.config), config.model_dump(exclude_none=True)
    for section, keys in (
        ("chat", ("syntax", "history", "template_args")),
        ("growth", ("low_cue",)),
        ("context", ("strategy", "summary_prompt")),
    ):
        for key in keys:
            old, new = before[section].get(key), now[section].get(key)
            if old != new:
                _warn(f"{section}.{key}", old, new)
    if before.get("cue") != now.get("cue"):
        _warn("cue", before.get("cue"), now.get("cue"))


def _warn(key: str, before: object, now: object) -> None:
    log.warning(
        "Warning: the model was trained with %s = %r, and this run has %r.", key, before, now
    )
