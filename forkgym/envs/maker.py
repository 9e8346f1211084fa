"""Run environments' constructors off the event loop, where one that hangs would stop everything."""

from collections.abc import Callable

from forkgym.core.concurrency import DeadlineError, HeldError, Worker
from forkgym.envs.forking.copying import E

_DEFAULT_TIMEOUT = 600.0


class Maker:
    """Runs constructors in order on one thread, so that they need not be thread-safe."""

    def __init__(self) -> None:
        self._worker = Worker()

    async def make(self, construct: Callable[[], E], timeout: float | None) -> E:
        """Call `construct`, and raise `DeadlineError` if it takes over `timeout` seconds.

        A `timeout` of None stands for ten minutes, since a constructor has no deadline of its own.
        """
        timeout = timeout or _DEFAULT_TIMEOUT
        while True:
            if self._worker.stuck:
                self._worker = Worker()
            try:
                env: E = await self._worker.call(construct, timeout=timeout)
            except HeldError:
                continue  # it was queued behind a constructor that hung, and never started
            except DeadlineError as error:
                raise DeadlineError(f"The environment's constructor failed: {error}") from None
            return env
