"""One Ray worker, as the run's own process sees it."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import ray

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError
from forkgym.harness.rollout.ray.cluster import Cluster
from forkgym.harness.rollout.ray.line import Question

LOST = (
    ray.exceptions.RayActorError,
    ray.exceptions.ActorUnavailableError,
    ray.exceptions.ActorUnschedulableError,  # its node has gone since it was chosen
    ray.exceptions.NodeDiedError,
    ray.exceptions.ObjectLostError,  # its node has gone with a result that was not yet fetched
    ray.exceptions.OutOfMemoryError,
)
"""The errors by which a call says that its worker is gone."""

Hear = Callable[["Member", list[Question], dict[int, int]], None]


class Member:
    """Starts an actor, calls it, and passes all that the actor sends to `hear`."""

    def __init__(
        self, cluster: Cluster, most_calls: int, opening: tuple[Any, ...], hear: Hear
    ) -> None:
        """`opening` holds the arguments of `Actor.open`."""
        self.jobs = 0
        self.is_open = False
        self._cluster = cluster
        self._actor: Any = None
        self._answers: list[tuple[int, Any]] = []
        self._opening = asyncio.create_task(self._open(most_calls, opening))
        self._listening = asyncio.create_task(self._listen(hear))

    async def opened(self) -> None:
        """Wait until the worker can take jobs, or raise what kept it from that."""
        await asyncio.shield(self._opening)

    async def call(self, method: str, *arguments: Any) -> Any:
        """Call a method of the `Actor`, and wait for its result."""
        result = await self._actor.call.remote(method, *arguments)
        if isinstance(result, ForkgymError):
            raise result
        return result

    def send(self, method: str, *arguments: Any) -> None:
        """Call a method of the `Actor`, if it is there, without waiting."""
        if self.is_open:
            self._actor.call.remote(method, *arguments)

    def answer(self, number: int, answer: Any) -> None:
        """Answer a question. The answers of one turn of the event loop travel together."""
        if not self._answers:
            asyncio.get_running_loop().call_soon(self._send_answers)
        self._answers.append((number, answer))

    def stop(self) -> None:
        """Have the actor killed, so that any call which still waits for it fails."""
        self._listening.cancel()

    async def close(self, seconds: float) -> None:
        """Give the actor this long to close what it has opened, and then kill it."""
        with contextlib.suppress(ray.exceptions.RayError, ForkgymError, TimeoutError):
            if self._actor is not None:
                await asyncio.wait_for(self.call("close"), seconds)
        self._opening.cancel()
        self.stop()
        await asyncio.gather(self._opening, self._listening, return_exceptions=True)

    def _send_answers(self) -> None:
        answers, self._answers = self._answers, []
        self.send("answer", answers)

    async def _open(self, most_calls: int, opening: tuple[Any, ...]) -> None:
        self._actor = await self._cluster.start_actor(most_calls)
        await self.call("open", *opening)
        self.is_open = True

    async def _listen(self, hear: Hear) -> None:
        await asyncio.wait([self._opening])
        try:
            with contextlib.suppress(ray.exceptions.RayError):
                while self.is_open:
                    hear(self, *await self.call("fetch"))
        finally:
            # Its jobs then fail and replace it, and do not wait for answers for ever.
            self.is_open = False
            await uninterrupted(self._cluster.kill(self._actor))
