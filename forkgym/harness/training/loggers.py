"""Copies of a run's metrics, for TensorBoard and for Weights & Biases."""

import contextlib
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError, describe, require
from forkgym.harness.config.values import flatten

log = logging.getLogger(__name__)

Track = Callable[[str, Mapping[str, Any]], None]
"""Logs one row of metrics. It takes `train` or `validation`, and the row."""
_Sink = Callable[[int, dict[str, float]], None]


def check(names: Sequence[str]) -> None:
    """Raise `UsageError` if a named tracker's package is not installed."""
    for name in names:
        require(name, f"Tracking with {name}", name)


@contextlib.contextmanager
def sinks(names: Sequence[str], folder: Path, config: dict[str, Any], step: int) -> Iterator[Track]:
    """Open the named trackers, and yield a function that logs a row to all of them.

    `step` is the first step that is yet to be done. A tracker that fails later does not stop the
    run.
    """
    with contextlib.ExitStack() as stack:
        opened: dict[str, _Sink] = {}
        for name in dict.fromkeys(names):
            try:
                opened[name] = stack.enter_context(_OPENERS[name](folder, config, step))
            except Exception as error:
                raise UsageError(f"Cannot track with {name}: {describe(error)}") from None

        def track(section: str, row: Mapping[str, Any]) -> None:
            numbers = {
                f"{section}/{key}": value
                for key, value in flatten(row)
                if isinstance(value, int | float) and key != "step"
            }
            for name, sink in [*opened.items()]:
                try:
                    sink(row["step"], numbers)
                except Exception as error:
                    log.warning("Tracking with %s has stopped: %s", name, describe(error))
                    del opened[name]

        yield track


@contextlib.contextmanager
def _tensorboard(folder: Path, config: dict[str, Any], step: int) -> Iterator[_Sink]:
    from torch.utils.tensorboard import SummaryWriter

    # The purge hides the steps that were done after the checkpoint, and will be done again.
    with SummaryWriter(str(folder / "tensorboard"), purge_step=step) as writer:

        def write(step: int, numbers: dict[str, float]) -> None:
            for name, value in numbers.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield write


@contextlib.contextmanager
def _wandb(folder: Path, config: dict[str, Any], step: int) -> Iterator[_Sink]:
    """Log to Weights & Biases. A resumed run joins the group that is named after its folder.

    W&B's own variables, such as WANDB_PROJECT, choose the other settings.
    """
    import wandb

    # W&B would upload the command line and all that is printed, and either may hold a key.
    settings = wandb.Settings(x_disable_meta=True, console="off")
    # Without `reinit` this would take over a run that the caller has open, and finish it.
    name = folder.name
    with wandb.init(
        dir=folder, name=name, group=name, config=config, settings=settings, reinit="create_new"
    ) as run:
        run.define_metric("*", step_metric="step")
        yield lambda step, numbers: run.log({"step": step, **numbers})


_OPENERS = {"tensorboard": _tensorboard, "wandb": _wandb}
