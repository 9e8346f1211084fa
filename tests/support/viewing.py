"""Starting the viewer, and runs to look at. The browser is in its tests' conftest.py."""

import asyncio
import contextlib
import signal
import subprocess
import threading
import urllib.parse

import forkgym
from forkgym.harness.viewer import server
from forkgym.harness.viewer.workbench import Workbench
from tests.support import kit
from tests.support.envs import Sums

NASTY = "</script><script>window.hacked=1</script><img src=x onerror=window.hacked=1>"


@contextlib.contextmanager
def viewing(folder, *flags):
    """Run `forkgym view` as a user would, and yield the address that it prints."""
    command = kit.command("view", folder, *flags)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[3]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


@contextlib.contextmanager
def served(folder, forker=None):
    """Like `viewing`, but on a thread of this process, which saves a second."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    workbench = Workbench(folder, in_background=True)
    workbench.forker = forker
    serving = server.serving(workbench)
    try:
        yield asyncio.run_coroutine_threadsafe(serving.__aenter__(), loop).result()
    finally:
        asyncio.run_coroutine_threadsafe(serving.__aexit__(None, None, None), loop).result()
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


def at(url, **place):
    """The address of a place in the viewer."""
    return f"{url}#{urllib.parse.urlencode(place)}"


def tree_keys(folder, set_name="trees", step=None):
    """The keys of a run's trees, by their tasks' ids."""
    results = Workbench(folder).index(".").task_results(set_name, step)
    return {result.task: result.key for result in results}


def evaluated(out="run"):
    """An evaluation of 60 tasks by 2 samples, with markup in its text. Every fourth task fails."""

    def script(task, messages):
        if messages[-1].role != "tool":
            return kit.call("echo", {"text": NASTY})
        return str(task["n"]) if task["n"] % 4 else NASTY

    rows = [
        {"id": NASTY if n == 4 else f"t{n}", "n": n, "kind": (NASTY, "plain")[n % 2]}
        for n in range(60)
    ]
    forkgym.evaluate(env=Sums, model=script, data=rows, samples=2, out=out, quiet=True)
