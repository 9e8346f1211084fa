"""One machine's part of a run: its learners and, on several machines, its servers."""

import asyncio
import contextlib
import math
import os
import pickle
import socket
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from forkgym.core.concurrency import gather
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.redaction import remember_secrets
from forkgym.harness.backends.cards import Card, visible_cards
from forkgym.harness.backends.vllm_process import Launcher
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.launch.job import JOB_FILE, Failure, Job

LOOPBACK = "127.0.0.1"
_PACKAGE = "forkgym.harness.launch"


@dataclass(frozen=True)
class Machine:
    """What a node has."""

    address: str
    cards: list[Card]
    cores: int


@dataclass(frozen=True)
class Meeting:
    """Where the learners of several nodes meet, and this node's place among them."""

    address: str
    port: int
    nodes: int
    node_rank: int


class Node:
    """Starts and stops one machine's processes. On a cluster, it runs as a Ray actor there."""

    def __init__(self, gpus: int, address: str = LOOPBACK) -> None:
        self._gpus, self._address = gpus, address
        self._cards: list[Card] = []
        self._servers: list[Launcher] = []
        self._learners: asyncio.subprocess.Process | None = None
        self._keeping: asyncio.Task[list[None]] | None = None
        self._is_interrupted = False

    async def describe(self) -> Machine:
        """Look at the machine. Raises `UsageError` if it lacks the cards that the run asks for."""
        cards = visible_cards()
        if len(cards) < self._gpus:
            raise UsageError(
                f"--gpus {self._gpus}: {socket.gethostname()} has {len(cards)}, by nvidia-smi and "
                "CUDA_VISIBLE_DEVICES."
            )
        self._cards = cards[: self._gpus]
        if not all(card.total for card in self._cards):
            raise UsageError(
                "nvidia-smi does not tell these GPUs' memory, so --gpus cannot divide them. Set "
                "vllm.start and vllm.devices, and start the learners with torchrun."
            )
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        return Machine(self._address, self._cards, cores or 1)

    async def start_servers(
        self,
        config: RunConfig,
        groups: Mapping[int, Sequence[int]],
        run: Path | None,
        is_apart: bool,
    ) -> list[str]:
        """Start a server on each numbered group of this node's cards, and return the addresses.

        `is_apart` says that the first rank is on another node.
        """
        remember_secrets(config.model_dump())
        self._servers = [
            Launcher(config, number, self._names(cards), run, self._address, is_apart)
            for number, cards in groups.items()
        ]
        await gather(server.start() for server in self._servers)
        return [server.url for server in self._servers]

    async def keep_servers(self) -> list[Failure]:
        """Replace the servers that are lost. It returns only once one cannot be replaced."""
        self._keeping = asyncio.create_task(gather(each.keep_running() for each in self._servers))
        try:
            await self._keeping
        except ForkgymError as error:
            return [Failure("lost", str(error), time.time())]
        return []

    async def free_port(self) -> int:
        with socket.create_server((self._address, 0)) as free:
            return int(free.getsockname()[1])

    async def learn(
        self, job: Job, cards: Sequence[int], meeting: Meeting | None = None
    ) -> list[Failure]:
        """Run a learner on each of these cards until all have ended, and return any failures."""
        with tempfile.TemporaryDirectory(prefix="forkgym-launch-") as name:
            folder = Path(name)
            (folder / JOB_FILE).write_bytes(pickle.dumps(job))
            self._learners = await asyncio.create_subprocess_exec(
                *_command(folder, len(cards), meeting),
                stdin=asyncio.subprocess.PIPE,
                env=os.environ | {"CUDA_VISIBLE_DEVICES": self._names(cards)},
                # A terminal's Ctrl-C would make torchrun end the ranks before they have saved.
                start_new_session=True,
            )
            if self._is_interrupted:
                self._send_interrupt()
            status = await self._learners.wait()
            await self._end_learners()  # which outlive a torchrun that was killed
            failures = [pickle.loads(file.read_bytes()) for file in folder.glob("*.failure")]
        if status and not failures:
            said = f"The learners on {socket.gethostname()} have ended with the status {status}."
            return [Failure("lost", said, math.inf)]
        return failures

    async def interrupt(self) -> None:
        """Have the run save and end, as after Ctrl-C. This node must have the first rank."""
        if not self._is_interrupted:  # a second one would keep the run from saving
            self._is_interrupted = True
            self._send_interrupt()

    def _send_interrupt(self) -> None:
        if self._learners and self._learners.stdin and self._learners.returncode is None:
            self._learners.stdin.write(b"!")

    async def close(self) -> None:
        """End this node's learners and servers, without saving."""
        if self._keeping:  # or it would start the servers again
            self._keeping.cancel()
            await asyncio.gather(self._keeping, return_exceptions=True)
        await self._end_learners()
        await gather(server.close() for server in self._servers)

    async def _end_learners(self) -> None:
        if (process := self._learners) and process.stdin:
            process.stdin.close()
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()

    def _names(self, cards: Sequence[int]) -> str:
        return ",".join(self._cards[card].name for card in cards)


def _command(folder: Path, ranks: int, meeting: Meeting | None) -> list[str]:
    rank = ["-m", f"{_PACKAGE}.rank", str(folder)]
    if ranks == 1 and meeting is None:
        return [sys.executable, "-u", *rank]
    # The launcher restarts torchrun as a whole, since only it can tell an error from a loss.
    flags = [f"--nproc-per-node={ranks}", "--max-restarts=0", f"--log-dir={folder}"]
    if meeting is None:
        flags += ["--standalone", f"--local-addr={LOOPBACK}"]
    else:
        flags += [f"--nnodes={meeting.nodes}", f"--node-rank={meeting.node_rank}"]
        flags += [f"--master-addr={meeting.address}", f"--master-port={meeting.port}"]
    return [sys.executable, "-m", f"{_PACKAGE}.quiet_torchrun", str(folder), *flags, *rank]
