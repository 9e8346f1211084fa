"""How a worker gets tokens: straight from vLLM where it can, or through the run's own process."""

import asyncio
import os
import socket
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from forkgym.agents.vllm.generator import Generator, Serving
from forkgym.agents.vllm.sampler import InUse
from forkgym.core.errors import ForkgymError, PolicyError, UsageError
from forkgym.core.llm_client.client import Client, NoConnection
from forkgym.core.llm_client.connection import is_on_loopback
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.redaction import remember_secrets
from forkgym.core.sampling import Completion, Sampling
from forkgym.harness.rollout.ray.line import Line, current_job

_CONNECT_SECONDS = 20


class ServersState(NamedTuple):
    """What each vLLM server samples from, by its URL, and which are lost."""

    serial: int
    """Higher for a later state, since messages may overtake each other."""
    servings: dict[str, Serving]
    lost: frozenset[str]


class Access(NamedTuple):
    """What a worker needs to call the servers. It holds keys, so it is never shown or stored."""

    state: ServersState
    variables: dict[str, str]
    network: str
    """The `network_id` of the run's own process."""

    def __repr__(self) -> str:
        return "Access(...)"


def network_id() -> str:
    """A name that is equal for processes which share a loopback address, unlike containers."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot} {os.stat('/proc/self/ns/net').st_ino}"
    except OSError:
        return f"{socket.gethostname()} {uuid.getnode()}"


class RelaySampler:
    """Has the run's own process sample, as the built-in sampler needs."""

    def __init__(self, line: Line, max_context: int | None) -> None:
        self.max_context = max_context
        self._line = line

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        completion: Completion = await self._line.ask("complete", ids, sampling, seed, stop_ids)
        return completion


class DirectSampler:
    """Calls the vLLM server that the run's process chose for the job.

    It only samples. Whether a server is lost, and where its jobs go, is for that process to say.
    """

    def __init__(
        self, line: Line, max_context: int | None, settings: ServerSettings, access: Access
    ) -> None:
        remember_secrets(access.variables)
        self.max_context = max_context
        self.homes: dict[int, str] = {}
        """The URL of each job's server."""
        self._line = line
        self._relay = RelaySampler(line, max_context)
        self._state = access.state
        self._shares_loopback = access.network == network_id()
        self._generators = {
            url: Generator(
                Client(url, settings, variables=access.variables), serving, self._refresh
            )
            for url, serving in access.state.servings.items()
        }
        self._reachable: dict[str, asyncio.Task[bool]] = {}

    @property
    def in_use(self) -> InUse:
        generators = self._generators.items()
        return {(url, adapter) for url, each in generators for adapter in each.in_use}

    def follow(self, state: ServersState) -> None:
        """Take note of the servers' state, unless a later one is known."""
        if state.serial > self._state.serial:
            self._state = state
            for url, serving in state.servings.items():
                self._generators[url].follow(serving)
            for url in state.lost:  # it may have been out of reach only because it was down
                self._reachable.pop(url, None)

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        job = current_job.get()
        for retries_left in reversed(range(len(self._generators) + 2)):
            while self.homes[job] in self._state.lost:
                self.homes[job], state = await self._line.ask("home")
                self.follow(state)
            url = self.homes[job]
            sampler = self._generators[url] if await self._reaches(url) else self._relay
            try:
                return await sampler.complete(ids, sampling, seed=seed, stop_ids=stop_ids)
            except (PolicyError, UsageError) as error:
                if sampler is self._relay or not retries_left:
                    raise
                has_failed, state = await self._line.ask("has_failed", url, error)
                self.follow(state)
                if not has_failed:
                    raise
        raise AssertionError("unreachable")

    async def close(self) -> None:
        for generator in self._generators.values():
            await generator.client.close()

    async def _refresh(self) -> None:
        self.follow(await self._line.ask("state"))

    async def _reaches(self, url: str) -> bool:
        if self._shares_loopback:
            return True
        if url not in self._reachable:
            self._reachable[url] = asyncio.create_task(self._try(url))
        return await asyncio.shield(self._reachable[url])

    async def _try(self, url: str) -> bool:
        # Whatever listens on this host's own loopback address must not be sent the key.
        if await is_on_loopback(url):
            return False
        health, client = url.removesuffix("/v1") + "/health", self._generators[url].client
        try:
            await client.page(health, 2 * _CONNECT_SECONDS, connect_seconds=_CONNECT_SECONDS)
        except ForkgymError as error:
            return not isinstance(error, NoConnection)
        return True
