"""An environment that does harm at a chosen episode, for runs under `--gpus`."""

import asyncio
import os
import signal
from pathlib import Path

import psutil

import forkgym


class Mishaps(forkgym.Env):
    """Once the run has a checkpoint, it does what a file in the working folder names, once."""

    system_prompt = ""

    def load_tasks(self):
        return [{"id": number} for number in range(64)]

    async def start(self, task):
        if any(Path().rglob("checkpoints/step-*")):
            for mishap in (kill_a_rank, terminate_the_launcher):
                if Path(mishap.__name__).exists():
                    Path(mishap.__name__).unlink()
                    mishap()
            if Path("wait").exists():  # for the test itself to do the harm
                Path("wait").rename("waiting")
                await asyncio.Event().wait()
        return "Go"

    def score(self, answer):
        return len(answer) % 2


def kill_a_rank():
    ranks = psutil.Process().parent().children()
    next(rank for rank in ranks if rank.pid != os.getpid()).kill()


def terminate_the_launcher():
    psutil.Process().parent().parent().send_signal(signal.SIGTERM)


def processes_left_in(folder):
    """The command lines of the other processes that work in this folder, and are not ending."""
    here = [each for each in psutil.process_iter(["cwd"]) if each.info["cwd"] == str(folder)]
    _, left = psutil.wait_procs([each for each in here if each.pid != os.getpid()], timeout=20)
    return [each.cmdline() for each in left if each.status() != psutil.STATUS_ZOMBIE]
