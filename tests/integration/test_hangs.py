"""Code of the user's that hangs stops neither the other episodes nor the command's end."""

import itertools
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from tests.support import kit
from tests.support.envs import Counter


def test_a_constructor_that_hangs_costs_one_episode():
    made, released = itertools.count(), threading.Event()

    class Hanging(Counter):
        timeout = 2

        def __init__(self):
            if next(made) == 2:
                released.wait()

    summary = forkgym.evaluate(env=Hanging, model=lambda *_: "3", limit=6, quiet=True)
    released.set()
    assert (summary["success_rate"], summary["errors"]) == (1, 1)
    assert "constructor failed: it took more than 2 s" in summary["first_error"]


def test_loading_tasks_has_a_deadline():
    class Hanging(Counter):
        load_timeout = 0.2

        def load_tasks(self):
            time.sleep(30)

    with pytest.raises(UsageError, match="load_timeout"):
        forkgym.evaluate(env=Hanging, model=lambda *_: "3")


PROGRAM = """
import atexit, pathlib, threading, time, forkgym
atexit.register(pathlib.Path("tidied").touch)

class Leaking(forkgym.Env):
    def start(self, task):
        threading.Thread(target=time.sleep, args=[600], daemon=False).start()
        return "Go"

    def score(self, answer):
        return 0

    @staticmethod
    def oracle(task, messages):
        return "x"

class Blocking(Leaking):
    async def start(self, task):
        pathlib.Path("blocked").touch()
        time.sleep(600)
"""


def command(name, *more):
    Path("own.py").write_text(PROGRAM)
    return kit.command("eval", "--env", f"own.py:{name}", "--model", "oracle", "--limit", 1, *more)


def test_a_leaked_thread_changes_neither_the_exit_status_nor_the_exit_handlers():
    done = subprocess.run(command("Leaking", "--require", "success_rate>0"), timeout=120)
    assert done.returncode == 3 and Path("tidied").exists()


@pytest.mark.long
def test_one_ctrl_c_ends_a_command_whose_event_loop_is_blocked():
    def hear_ctrl_c():
        signal.signal(signal.SIGINT, signal.default_int_handler)

    with subprocess.Popen(command("Blocking"), preexec_fn=hear_ctrl_c) as process:
        try:
            while not Path("blocked").exists() and process.poll() is None:
                time.sleep(0.1)
            process.send_signal(signal.SIGINT)
            assert process.wait(120) == 1 and Path("blocked").exists()
        finally:
            process.kill()
