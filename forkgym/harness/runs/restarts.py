"""Let torchrun's restart of a run that has no `--out` find the folder that the run had made."""

import itertools
import os
from pathlib import Path

from forkgym.core.errors import UsageError

_runs = itertools.count()
"""A script may make several runs. After a restart it makes them again, in the same order."""


def may_restart() -> bool:
    """Whether torchrun starts this process again if it fails."""
    return int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0


class FolderNote:
    """The name of one run's folder, in the key-value store that torchrun keeps over restarts."""

    def __init__(self) -> None:
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
            raise UsageError("Give --out, so that torchrun's restart finds the run to resume.")
        from forkgym.engine.rendezvous import job_store

        self._store, self._key = job_store(), f"folder/{next(_runs)}"

    def read(self) -> str | None:
        """The folder that an earlier attempt has made, if any."""
        if not self._store.check([self._key]):
            return None
        return os.fsdecode(self._store.get(self._key))

    def write(self, folder: Path) -> None:
        self._store.set(self._key, os.fsencode(folder))
