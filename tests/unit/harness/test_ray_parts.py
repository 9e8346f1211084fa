"""The parts of the Ray pool that need no cluster."""

import asyncio
import contextlib
from array import array
from collections import Counter

from forkgym.core import tree_format
from forkgym.core.messages import Message
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn, stored
from forkgym.harness.rollout.ray import transport
from forkgym.harness.rollout.ray.slots import SlotLender


def test_a_deep_forked_tree_arrives_whole_and_as_arrays():
    tree, tokens = Tree(Task(id=1), meta={"seed": 3}), {"action_ids": [5, 6], "versions": [0, 1]}
    first = {"prompt": (Message("user", "Go"),), "context_ids": [*range(50_000)], **tokens}
    last = eldest = tree.add(Turn(**first, logprobs=[-0.5, -1.0]))
    tree.add(Turn(**first, logprobs=[-0.5, None], rank=1, reuses=eldest, reused=1))
    for number in range(3000):
        turn = Turn(parent=last, extends=last, context_ids=[number], logprobs=[-1, -2.0], **tokens)
        last = tree.add(turn)
    packed = transport.pack([tree])
    (arrived,) = transport.unpack(packed)
    assert all(isinstance(stored(turn, "action_ids"), array) for turn in arrived.turns())
    assert stored(arrived.roots[0], "context_ids") is stored(arrived.roots[1], "context_ids")
    assert tree_format.dumps(arrived) == tree_format.dumps(tree)
    assert arrived.episodes()[0].last.full_context() == last.full_context()


def test_slots_are_kept_for_a_late_worker_and_all_used_in_the_end():
    lender, playing = SlotLender(8), Counter()

    async def episode(worker):
        async with lender.slot(worker, job=worker):
            playing[worker] += 1
            try:
                await asyncio.Future()
            finally:
                playing[worker] -= 1

    async def settled():
        await asyncio.sleep(0.01)
        return [playing[0], playing[1]]

    async def run():
        with contextlib.ExitStack() as jobs:
            for job in (0, 1):
                jobs.enter_context(lender.expecting(job))
            early = [asyncio.create_task(episode(0)) for _ in range(20)]
            assert await settled() == [4, 0]
            late = [asyncio.create_task(episode(1))]
            assert await settled() == [7, 1]
            late += [asyncio.create_task(episode(1)) for _ in range(5)]
            await settled()
            for task in (early[0], early[1], early[-1]):  # two that play, and one that waits
                task.cancel()
            assert await settled() == [5, 3]

    asyncio.run(run())
