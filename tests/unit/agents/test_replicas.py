"""Which replica gets a request, and when one that is lost is started again."""

import asyncio
from types import SimpleNamespace

import pytest

from forkgym.agents.vllm.generator import Serving
from forkgym.agents.vllm.replicas import Replicas
from forkgym.core.errors import PolicyError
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


class OnASharedCard(Named):
    """A server that holds its card from its start until it is told to sleep."""

    client, serving = SimpleNamespace(url="http://127.0.0.1/v1"), Serving("m")
    is_alive = holds_card = True

    def die(self):
        self.is_alive = self.holds_card = False

    async def restart(self):
        await asyncio.sleep(0.01)
        self.is_alive = self.holds_card = True

    async def control(self, path):
        if not self.is_alive:
            raise PolicyError("It is dead.")
        self.holds_card = not path.startswith("/sleep")

    async def is_up(self):
        return self.is_alive

    async def announce(self):
        pass

    async def check_model(self):
        pass

    def abandon(self):
        pass


@pytest.mark.parametrize("is_noticed_before_the_update", [True, False])
def test_no_restart_takes_a_shared_card_during_an_update(is_noticed_before_the_update):
    async def run():
        mortal.die()
        if is_noticed_before_the_update:
            assert await pool.has_failed(mortal, PolicyError("It is dead."))
            await asyncio.sleep(0)  # its restart begins
        await pool.sleep()
        await asyncio.sleep(0.05)  # the update
        assert not mortal.holds_card
        await pool.wake()
        async with asyncio.timeout(60):
            while mortal not in pool.live:
                await asyncio.sleep(0.01)
        assert mortal.holds_card

    mortal = OnASharedCard()
    pool = Replicas([mortal, OnASharedCard()], patience=60, restart=OnASharedCard.restart)
    asyncio.run(run())
