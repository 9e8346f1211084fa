"""A finished run leaves no thread inside torch, which would abort the process as Python exits."""

import subprocess
import sys

# The model's thread is still in torch's C++ code after its last call, as it is in a real run when
# it is left with the last reference to a process group.
PROGRAM = """
import threading, torch
from forkgym.core.concurrency import run_sync
from forkgym.harness.backends.backend import Backend
from forkgym.harness.config.schema import RunConfig

class SlowToFree:
    def __del__(self):
        for _ in range(500):
            torch.ones(100, 100) @ torch.ones(100, 100)

held = threading.local()

def hold():
    held.value = SlowToFree()
    return threading.current_thread()

async def main():
    async with Backend(RunConfig.model_construct()) as backend:
        thread = await backend.run(hold)
    print("alive" if thread.is_alive() else "ended")

run_sync(main())
"""


def test_the_models_thread_has_ended_when_its_backend_has_closed():
    done = subprocess.run([sys.executable, "-c", PROGRAM], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "ended\n"), done.stderr
