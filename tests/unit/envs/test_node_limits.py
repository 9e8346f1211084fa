"""A limit on heavy work holds for all processes of a run."""

import asyncio
import contextlib
import subprocess
import sys

import pytest

from forkgym.envs import node_limits
from forkgym.envs.sandbox import base

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX locks")

HOLD_ALL_BUT_ONE = """
import contextlib
from forkgym.envs import node_limits
from forkgym.envs.sandbox.base import _commands
with node_limits.shared_by("run"), contextlib.ExitStack() as held:
    for _ in range(_commands._size - 1):
        held.enter_context(_commands.blocking_place())
    print(flush=True)
    input()
"""


async def free_slots():
    count = 0
    async with contextlib.AsyncExitStack() as held:
        with contextlib.suppress(TimeoutError):
            while True:
                async with asyncio.timeout(0.1):
                    await held.enter_async_context(base.slot())
                count += 1
    return count


def test_a_run_shares_the_sandboxes_slots_and_gets_back_those_of_a_killed_process():
    every = asyncio.run(free_slots())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLD_ALL_BUT_ONE], **pipes) as other:
        assert other.stdout.readline()
        with node_limits.shared_by("another run"):
            assert asyncio.run(free_slots()) == every > 1
        with node_limits.shared_by("run"):
            assert [asyncio.run(free_slots()) for _ in range(2)] == [1, 1]
            other.kill()
            other.wait()
            assert asyncio.run(free_slots()) == every
