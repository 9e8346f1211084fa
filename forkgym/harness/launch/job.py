"""What the launcher tells its ranks, and what they tell it of their end."""

from dataclasses import dataclass, replace
from typing import Literal

from forkgym.core.errors import ForkgymError, UsageError
from forkgym.harness.config.values import Values, deep_merge

JOB_FILE = "job.pickle"
"""In a node's private folder, since the settings may hold keys and a command line is public."""


@dataclass(frozen=True)
class Job:
    """A command as the user gave it, without `--gpus` and `--nodes`."""

    command: Literal["train", "sft", "eval"]
    config: str | None
    settings: Values
    dry_run: bool = False

    def with_settings(self, settings: Values) -> "Job":
        return replace(self, settings=deep_merge(self.settings, settings))


@dataclass(frozen=True)
class Failure:
    """Why a rank or a node has ended early."""

    kind: Literal["usage", "stopped", "crashed", "lost", "interrupted"]
    """`usage` and `stopped` are forkgym's own errors, with the exit statuses 2 and 1. `crashed` is
    any other exception, and `lost` a process that was killed or a machine that is gone."""
    message: str
    time: float
    """One failure brings on others, so the earliest is the one to show. A killed process
    has the time 0, and a failure that is known to follow from another has infinity."""

    def as_error(self) -> ForkgymError:
        return UsageError(self.message) if self.kind == "usage" else ForkgymError(self.message)


class LostNodeError(ForkgymError):
    """A machine of the cluster has stopped answering."""
