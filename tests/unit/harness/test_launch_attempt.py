"""How an attempt on several nodes ends, with nodes that fail when they are told to."""

import asyncio
import contextlib
from types import SimpleNamespace

import pytest

from forkgym.harness.backends.cards import Card
from forkgym.harness.launch import run as launch
from forkgym.harness.launch.attempt import attempt
from forkgym.harness.launch.choice import Choice
from forkgym.harness.launch.division import Division
from forkgym.harness.launch.job import Failure, Job, LostNodeError
from forkgym.harness.launch.node import Machine, Node
from forkgym.harness.runs.claim import claim

MACHINE = Machine("127.0.0.1", [Card("0", 1, 1)], 1)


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

    async def start_servers(self, config, groups, run, is_apart):
        assert is_apart
        return ["http://127.0.0.1:1/v1"]

    async def keep_servers(self):
        if self.is_gone:
            raise LostNodeError("No servers")
        return [Failure("lost", "No servers", time=1)]


@pytest.mark.parametrize("is_gone", [False, True])
def test_the_learners_save_before_a_restart_that_only_the_servers_need(is_gone):
    division = Division(learners=(0,), servers=((1,),))
    choice = SimpleNamespace(job=Job("train", None, {}), config=None, division=division)
    first = Learning()
    failure = asyncio.run(attempt(choice, [first, Serving(is_gone)], [MACHINE] * 2, None))
    assert (failure.kind, failure.message) == ("lost", "No servers")
    assert first.events == ["interrupted", "saved", "closed"]


def test_a_restart_waits_for_the_lock_that_a_lost_host_still_holds(monkeypatch):
    job, config, attempts = Job("train", None, {}), SimpleNamespace(out="run"), []

    async def choose(*_):
        return Choice(job, config, Division(), [])

    async def lose_the_first(*_):
        lock = contextlib.ExitStack()
        attempts.append(lock.enter_context(claim(config, "train")))
        asyncio.get_running_loop().call_later(0.2, lock.close)
        return Failure("lost", "A node is lost.", time=0) if len(attempts) == 1 else lock.close()

    monkeypatch.setattr(launch, "choose", choose)
    monkeypatch.setattr(launch, "attempt", lose_the_first)
    asyncio.run(
        launch._supervise(SimpleNamespace(job=job), lambda: contextlib.nullcontext([]), None)
    )
    assert len(attempts) == 2
