"""An environment that does harm at a chosen episode, for runs under `--gpus`."""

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
        return "Go"

    def score(self, answer):
        return len(answer) % 2


def kill_a_rank():
    ranks = psutil.Process().parent().children()
    next(rank for rank in ranks if rank.pid != os.getpid()).kill()


def terminate_the_launcher():
    psutil.Process().parent().parent().send_signal(signal.SIGTERM)


def processes_in(folder):
    """The command lines of the other processes that work in this folder."""
    found = psutil.process_iter(["cwd", "cmdline"])
    return [
        p.info["cmdline"] for p in found if p.info["cwd"] == str(folder) and p.pid != os.getpid()
    ]
