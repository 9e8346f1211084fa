"""A run's checkpoints. One exists only once it is whole."""

import contextlib
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from pydantic import BaseModel, Field

from forkgym.core.errors import UsageError, describe
from forkgym.harness.metrics.with_errors import best_of
from forkgym.harness.runs import atomic

FORMAT = 1
_STATE = "state.json"
_LINKS = ("last", "best")
_KEEP = "keep.txt"


class TrainState(BaseModel):
    """All of a training run that is not in its weights or its optimiser."""

    format: int = FORMAT
    step: int = 0
    version: int = 0
    """Optimiser steps so far."""
    sampled_tokens: int = 0
    """The tokens sampled in training steps so far."""
    started: int = 0
    """How many groups of tasks have begun to grow."""
    carried: list[int] = Field(default_factory=list)
    """The numbers of started task groups that no step used or dropped. Resuming regrows them."""
    demonstrated: dict[str, int] = Field(default_factory=dict)
    """How many `good` and `failed` demonstrations have been drawn."""
    skipped: int = 0
    """How many of the drawn demonstrations could not be used."""
    idle_steps: int = 0
    """How many of the latest steps in a row had nothing to teach."""
    ends_on: int | None = None
    """The earlier step whose checkpoint is the run's model, if the run has collapsed since."""
    sizes: dict[str, int] = Field(default_factory=dict)
    """The sizes of the files that the run appends to. Resuming cuts them back to these sizes."""
    parts: dict[str, Any] = Field(default_factory=dict)
    validations: list[dict[str, Any]] = Field(default_factory=list)
    example: int = 0
    """The validation task that is shown before and after training."""
    shown: list[str] = Field(default_factory=list)

    @property
    def best(self) -> dict[str, Any] | None:
        """The validation with the highest mean reward, with errors counted against the model."""
        return best_of(self.validations)


def run_of(path: Path) -> Path | None:
    """The training run that a path is, or is a checkpoint of."""
    with contextlib.suppress(OSError, ValueError):
        if _is_lost_link(path):
            return run_of(path.absolute().parent.parent)
        if not path.is_dir():
            return None
        for run in (path, path.resolve().parent.parent):
            if not ((run / "config.toml").is_file() and (run / "checkpoints").is_dir()):
                continue
            if run == path or (path / _STATE).is_file():
                return run
            return None
    return None


def named_by(path: Path, run: Path) -> Path | None:
    """The checkpoint that a path stands for, or None if its run has no such checkpoint.

    The path is the run itself, one of its checkpoints, or the link `last` or `best`.
    """
    last = latest(run)
    if not _is_lost_link(path):
        if not run.samefile(path):
            return path.resolve()
        ends_on = read_state(last).ends_on if last else None
        return last if ends_on is None else folder_of(run, ends_on)
    if last is None or path.name == "last":
        return last
    best = read_state(last).best
    return folder_of(run, best["step"]) if best else None


def _is_lost_link(path: Path) -> bool:
    """Whether a path names a link that a copy of the run has dropped or emptied, as zip does."""
    is_link = path.name in _LINKS and path.absolute().parent.name == "checkpoints"
    return is_link and not (path / _STATE).is_file()


def keep_for(model: Path, other_run: Path) -> None:
    """If a model is a checkpoint, stop its own run from deleting it, since another run needs it."""
    if not (model / _STATE).is_file() or not run_of(model):
        return
    note = f"{other_run} needs this checkpoint. It is kept for as long as this file exists.\n"
    with contextlib.suppress(OSError):  # a run that is read-only cannot go on and delete it either
        if not (model / _KEEP).exists():
            (model / _KEEP).write_text(note, "utf-8", "replace")


def folder_of(run: Path, step: int) -> Path:
    """The folder of a run's checkpoint at this step, whether or not it exists."""
    return run / "checkpoints" / f"step-{step}"


def steps(run: Path) -> list[int]:
    """The steps at which a run has a checkpoint, in ascending order."""
    names = (path.name for path in (run / "checkpoints").glob("step-*"))
    numbered = [name for name in names if re.fullmatch(r"step-\d+", name)]
    return sorted(int(name.removeprefix("step-")) for name in numbered)


def latest(run: Path) -> Path | None:
    """The folder of a run's last checkpoint, or None if it has none."""
    saved = steps(run)
    return folder_of(run, saved[-1]) if saved else None


def read_state(folder: Path) -> TrainState:
    """Read a checkpoint's state. Raises `UsageError` if it is damaged or in a newer format."""
    try:
        data = json.loads((folder / _STATE).read_text("utf-8"))
        if data["format"] > FORMAT:
            raise UsageError(f"{folder} was written by a newer forkgym. Upgrade to resume it.")
        return TrainState.model_validate(data)
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise UsageError(
            f"{folder / _STATE} is damaged ({describe(error).splitlines()[0]}). Move its folder "
            "away to resume from the checkpoint before it."
        ) from None


def save(run: Path, state: TrainState, write_weights: Callable[[Path], None], keep: int) -> None:
    """Write a checkpoint, and point the links `last` and `best` at the right ones.

    All checkpoints are then deleted but the best, the latest `keep`, and those that another run
    needs.
    """
    folder = folder_of(run, state.step)
    if folder.exists():  # the same weights, validated since
        atomic.replace_json(folder / _STATE, state.model_dump())
    else:
        with atomic.drafting(folder, folder.with_name(".draft")) as draft:
            write_weights(draft)
            atomic.replace_json(draft / _STATE, state.model_dump())
    best = state.best["step"] if state.best else None
    for name, step in (("last", state.step), ("best", best)):
        if step is not None:
            _link(folder.with_name(name), folder_of(run, step).name)
    for step in set(steps(run)[:-keep]) - {best}:
        if (folder_of(run, step) / _KEEP).exists():
            continue
        # Renamed first, so that half of one is never taken for a checkpoint.
        old = _cleared(folder.with_name(".old"))
        folder_of(run, step).rename(old)
        _cleared(old)


def _link(link: Path, target: str) -> None:
    draft = _cleared(link.with_name(".link"))
    with contextlib.suppress(OSError):  # some file systems have no links; resuming needs none
        draft.symlink_to(target, target_is_directory=True)
        if not link.is_symlink():
            _cleared(link)  # a copy of the run may have turned the link into a folder
        draft.replace(link)


def _cleared(path: Path) -> Path:
    if path.is_symlink():
        path.unlink()
    elif path.exists():
        shutil.rmtree(path)
    return path
