"""Move the scores that other code produced out of a run, into its folder `earlier-N`."""

import contextlib
import itertools
import logging
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.harness.runs import atomic, checkpoints, sources
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.runs.folder import StoredRun

log = logging.getLogger(__name__)

EDITED_AFTER_STEP = "edited_after_step"
"""The key in a training run's `sources` for the last step that an earlier environment graded."""
_VALIDATIONS = ("validation.jsonl", "validation_trees.jsonl")


def set_evaluation_aside(folder: Path, reason: str) -> None:
    """Empty an evaluation's folder of its episodes and scores. What it has spent still counts."""
    earlier = _move(folder, ("summary.json", "scores.jsonl", "trees.jsonl"))
    log.warning(
        "Warning: the stored scores may not hold, since %s. They are kept in %s, and the episodes "
        "are played again.",
        reason,
        earlier,
    )


def resume_after_edits(folder: Path, state: TrainState, described: dict[str, Any]) -> None:
    """Let a training run keep its steps, but not the validations of an earlier environment.

    `state` is that of the last checkpoint, and `described` what `config.toml` is about to hold.
    Both are brought up to date.
    """
    before, now = StoredRun.open(folder).config["record"], described["record"]
    if EDITED_AFTER_STEP in before.get("sources", ()):
        now["sources"][EDITED_AFTER_STEP] = before["sources"][EDITED_AFTER_STEP]
    found = sources.changes(before, now)
    edits = found.environment + found.graders
    if differences := edits + found.algorithm + found.notes:
        log.warning(
            "Warning: the run keeps its %d steps, although %s.", state.step, "; ".join(differences)
        )
    if not edits:
        return
    now["sources"][EDITED_AFTER_STEP] = state.step
    if state.validations:
        _set_validations_aside(folder, state)


def _set_validations_aside(folder: Path, state: TrainState) -> None:
    assert state.best is not None
    best = checkpoints.folder_of(folder, state.best["step"])
    earlier = _move(folder, _VALIDATIONS)
    checkpoints.keep_for(best, earlier)
    if (link := best.with_name("best")).is_symlink():
        link.unlink()
    # In every checkpoint, since a run goes back to the one before if the last is damaged.
    for step in checkpoints.steps(folder):
        checkpoint = checkpoints.folder_of(folder, step)
        with contextlib.suppress(UsageError):
            stored = checkpoints.read_state(checkpoint)
            _drop_validations(stored)
            atomic.replace_json(checkpoint / "state.json", stored.model_dump())
    _drop_validations(state)
    log.warning(
        "The validations so far are kept in %s, and so is their best checkpoint, %s. From here on, "
        "`best` is chosen by the present code.",
        earlier,
        best,
    )


def _drop_validations(state: TrainState) -> None:
    state.validations = []
    state.sizes |= dict.fromkeys(_VALIDATIONS, 0)


def _move(folder: Path, names: Iterable[str]) -> Path:
    """Move files into a new `earlier-N`, with a copy of the config that they belong to."""
    candidates = (folder / f"earlier-{number}" for number in itertools.count(1))
    earlier = next(each for each in candidates if not each.exists())
    with atomic.writing(earlier):
        earlier.mkdir()
        shutil.copy(folder / "config.toml", earlier)
        for name in names:
            if (folder / name).exists():
                (folder / name).rename(earlier / name)
    return earlier
