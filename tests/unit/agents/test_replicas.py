"""Which replica gets a request."""

import asyncio

from forkgym.agents.vllm.replicas import Replicas
from forkgym.core.sampling import Sampling, affinity


class Named:
    max_context = None

    async def complete(self, *_, **__):
        return self


def test_a_tree_keeps_to_one_replica_and_trees_are_spread_evenly():
    async def run():
        homes = []
        for tree in (7, 8, 7, 9, 10, 8):
            affinity.set(tree)
            homes.append(members.index(await pool.complete([1], Sampling(), seed=0, stop_ids=())))
        return homes

    pool = Replicas(members := [Named(), Named()], patience=1)
    assert asyncio.run(run()) == [0, 1, 0, 0, 1, 1]


def test_a_new_tree_goes_to_the_replica_with_the_fewest_unfinished_trees():
    async def run():
        async with pool.visit(1) as busy:
            for tree in (2, 3, 4):
                async with pool.visit(tree) as member:
                    assert member is not busy

    pool = Replicas([Named(), Named()], patience=1)
    asyncio.run(run())
