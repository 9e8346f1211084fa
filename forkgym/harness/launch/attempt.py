"""Run a job on its nodes once: start the servers and the learners, and wait for their end."""

import asyncio
import contextlib
from collections.abc import Sequence
from pathlib import Path

from forkgym.core.concurrency import gather
from forkgym.harness.launch.choice import Choice
from forkgym.harness.launch.job import Failure, Job, LostNodeError
from forkgym.harness.launch.node import Machine, Meeting, Node

_Part = asyncio.Task[list[Failure]]
"""A node's learners, or its servers, until they end."""
_SECONDS_FOR_THE_CAUSE = 5
"""How long the other nodes get to report, once one has failed. Theirs may be the first failure."""


async def attempt(
    choice: Choice, nodes: Sequence[Node], machines: Sequence[Machine], run: Path | None
) -> Failure | None:
    """Return the failure that ended the job, or None if it is complete.

    If this is cancelled, the first rank is interrupted and gets the time to save.
    """
    job, size = choice.job, len(machines[0].cards)
    keeping: list[_Part] = []
    # On one machine the first rank starts the servers, as it does without `--gpus`.
    if choice.division.servers and len(nodes) > 1:
        job, serving = await _start_servers(choice, nodes, size, run)
        keeping = [asyncio.create_task(node.keep_servers()) for node in serving]

    cards: dict[int, list[int]] = {}
    for position in choice.division.learners:
        cards.setdefault(position // size, []).append(position % size)
    first = min(cards)
    meetings: list[Meeting | None] = [None]
    if len(cards) > 1:
        address, port = machines[first].address, await nodes[first].free_port()
        meetings = [Meeting(address, port, len(cards), rank) for rank in range(len(cards))]
    learning = [
        asyncio.create_task(nodes[node].learn(job, cards[node], meeting))
        for node, meeting in zip(cards, meetings, strict=True)
    ]

    ending = asyncio.create_task(_first_failure(learning, keeping, nodes[first]))
    try:
        return await asyncio.shield(ending)
    except asyncio.CancelledError:
        with contextlib.suppress(LostNodeError):
            await nodes[first].interrupt()
        failure = await ending
        if failure and failure.kind == "stopped":  # such as a disk too full to save on
            raise failure.as_error() from None
        raise
    finally:
        for task in keeping:
            task.cancel()
        await gather(_close(node) for node in nodes)
        await asyncio.gather(*learning, *keeping, return_exceptions=True)


async def _start_servers(
    choice: Choice, nodes: Sequence[Node], size: int, run: Path | None
) -> tuple[Job, list[Node]]:
    """Start each node's servers. Returns the job with their addresses, and the nodes with any."""
    groups: dict[int, dict[int, list[int]]] = {}
    for number, group in enumerate(choice.division.servers):
        groups.setdefault(group[0] // size, {})[number] = [position % size for position in group]
    learning_node = choice.division.learners[0] // size
    started = await gather(
        nodes[n].start_servers(choice.config, groups[n], run, n != learning_node) for n in groups
    )
    first, *others = [url for urls in started for url in urls]
    vllm = {"start": 0, "python": None, "args": [], "replicas": others}
    job = choice.job.with_settings({"base_url": first, "vllm": vllm})
    return job, [nodes[node] for node in groups]


async def _first_failure(
    learning: Sequence[_Part], keeping: Sequence[_Part], first: Node
) -> Failure | None:
    """Wait until all learners have ended well or any part has failed, and return the cause."""
    await _until_over(learning, keeping)
    if of_servers := _failures(keeping):
        # The learners may be whole, and can then save the steps since the last checkpoint.
        with contextlib.suppress(LostNodeError):
            await first.interrupt()
        await _until_over(learning)
    await asyncio.wait(learning, timeout=_SECONDS_FOR_THE_CAUSE)
    if all(part.done() for part in learning) and not _failures(learning):
        return None
    return min(of_servers or _failures([*learning, *keeping]), key=lambda failure: failure.time)


async def _until_over(learning: Sequence[_Part], keeping: Sequence[_Part] = ()) -> None:
    parts = [*learning, *keeping]
    while not _failures(parts) and not all(part.done() for part in learning):
        running = [part for part in parts if not part.done()]
        await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)


def _failures(parts: Sequence[_Part]) -> list[Failure]:
    return [failure for part in parts if part.done() for failure in _failures_of(part)]


def _failures_of(part: _Part) -> list[Failure]:
    try:
        return part.result()
    except LostNodeError as error:
        return [Failure("lost", str(error), time=0)]


async def _close(node: Node) -> None:
    with contextlib.suppress(LostNodeError):
        await node.close()
