"""The saved points of episodes, from which any session can go on."""

import logging
import secrets
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from forkgym.core.errors import EnvError
from forkgym.envs.driver import StepResult
from forkgym.envs.forking.saving import Saved

log = logging.getLogger(__name__)


@dataclass
class Point:
    """A saved environment, with its last outcome, its step count and when it was last used."""

    saved: Saved[Any]
    outcome: StepResult
    steps: int
    used: float = field(default_factory=time.monotonic)


class Points(dict[str, Point]):
    """The saved points, by ids that cannot be guessed, so that a client reaches only its own."""

    def add(self, point: Point) -> str:
        """Keep a point, and return its new id."""
        self[id := secrets.token_urlsafe(16)] = point
        return id

    async def release(self, ids: Iterable[str]) -> None:
        """Forget these points and free their environments. Unknown ids are ignored."""
        for point in [self.pop(id) for id in set(ids) if id in self]:
            try:
                await point.saved.release()
            except EnvError as error:
                log.warning("A saved environment did not close: %s", error)

    async def expire(self, seconds: float) -> None:
        """Release the points that have not been used for this many seconds."""
        oldest = time.monotonic() - seconds
        await self.release([id for id, point in self.items() if point.used < oldest])
