"""How an attempt on several nodes ends, with nodes that fail when they are told to."""

import asyncio
from types import SimpleNamespace

import pytest

from forkgym.harness.backends.cards import Card
from forkgym.harness.launch.attempt import attempt
from forkgym.harness.launch.division import Division
from forkgym.harness.launch.job import Failure, Job, LostNodeError
from forkgym.harness.launch.node import Machine, Node


class Learning(Node):
    def __init__(self):
        super().__init__(1)
        self.interrupted, self.events = asyncio.Event(), []

    def _send_interrupt(self):
        self.events.append("interrupted")
        self.interrupted.set()

    async def learn(self, job, cards, meeting):
        await self.interrupted.wait()
        await self.interrupt()  # as a Ctrl-C would, which must not cut the saving short
        self.events.append("saved")
        return [Failure("interrupted", "Rank 0 was interrupted.", time=-1)]

    async def close(self):
        self.events.append("closed")
        self.interrupted.set()


class Serving(Node):
    def __init__(self, is_gone):
        super().__init__(1)
        self.is_gone = is_gone

    async def start_servers(self, config, groups, run):
        return ["http://127.0.0.1:1/v1"]

    async def keep_servers(self):
        if self.is_gone:
            raise LostNodeError("No servers")
        return [Failure("lost", "No servers", time=1)]


@pytest.mark.parametrize("is_gone", [False, True])
def test_the_learners_save_before_a_restart_that_only_the_servers_need(is_gone):
    division = Division(learners=(0,), servers=((1,),))
    choice = SimpleNamespace(job=Job("train", None, {}), config=None, division=division)
    machines = [Machine("127.0.0.1", [Card("0", 1, 1)], 1)] * 2
    first = Learning()
    failure = asyncio.run(attempt(choice, [first, Serving(is_gone)], machines, None))
    assert (failure.kind, failure.message) == ("lost", "No servers")
    assert first.events == ["interrupted", "saved", "closed"]
