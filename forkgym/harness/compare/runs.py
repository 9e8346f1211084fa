"""`forkgym compare`: open the runs, and choose the comparison that suits their kind."""

import os
from collections.abc import Sequence
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.harness.compare import curves, evaluations
from forkgym.harness.config.values import File
from forkgym.harness.console import Console
from forkgym.harness.runs import atomic
from forkgym.harness.runs.folder import StoredRun

_OF_A_COMPARISON = rb'\A\{\s*"format": ?\d+,\s*"(baseline|metric)"|\Agroup,seeds,|forkgym compare'
"""Matches an earlier comparison's JSON, its CSV, or the title in its plot's metadata."""


def compare_runs(
    folders: Sequence[File],
    metric: str | None,
    x: str | None,
    out: File | Sequence[File],
    console: Console,
) -> dict[str, Any]:
    """Compare training runs or evaluations. The arguments are those of `forkgym.compare`."""
    runs = [StoredRun.open(folder) for folder in folders]
    files: Sequence[File] = [out] if isinstance(out, str | os.PathLike) else out
    paths = [atomic.own_destination(file, _OF_A_COMPARISON) for file in files]
    if len({run.kind for run in runs}) != 1:
        raise UsageError(
            "Give either evaluations or training runs. To score one, use forkgym eval."
        )
    if len({run.folder.resolve() for run in runs}) < len(runs):
        raise UsageError("A run is given twice.")
    if runs[0].kind == "train":
        return curves.compare(runs, metric, x or "steps", paths, console)
    if metric or x:
        raise UsageError("metric and x are for training runs.")
    return evaluations.compare(runs, paths, console)
