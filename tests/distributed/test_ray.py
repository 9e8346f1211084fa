"""Episodes on a real Ray cluster of two nodes, on the loopback address."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import forkgym
from forkgym.envs import Directory
from forkgym.envs.node_limits import NodeLimit
from tests.distributed.conftest import NODE
from tests.support import kit
from tests.support.serving import eventually
from tests.support.toy import Agree, one_step


class Placed(Directory):
    """Look facts up."""

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def start(self, task):
        import ray

        if ray.is_initialized():
            (self.folder / f"node-{ray.get_runtime_context().get_node_id()}").touch()
        if task.id == "test-5" and (fuse := self.folder / "fuse").exists():
            fuse.unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return f"{super().start(task)} {self.np_random.integers(10**6)}"


class Held(Directory):
    """Look facts up."""

    timeout = 1800  # the first worker is held until the last has started

    def __init__(self, folder):
        super().__init__()
        self.folder = Path(folder)

    def start(self, task):
        while (self.folder / "hold").exists():
            (self.folder / f"held-{os.getpid()}").touch()
            time.sleep(0.1)
        return super().start(task)


ONE_AT_A_TIME = NodeLimit("test", 1)


class Crowded(Placed):
    """Look facts up."""

    timeout = 1800  # the first worker waits until the second has started

    async def start(self, task):
        (self.folder / f"ready-{os.getpid()}").touch()
        async with ONE_AT_A_TIME.place():
            (self.folder / "busy").mkdir()  # which fails if another worker is here
            while len([*self.folder.glob("ready-*")]) < 2:
                await asyncio.sleep(0.05)
            await asyncio.sleep(0.2)
            (self.folder / "busy").rmdir()
        return Directory.start(self, task)


class Guarded(forkgym.Env):
    """Pays if the cluster that it runs on asks for a token."""

    def start(self, task):
        return "Go"

    def score(self, answer):
        from ray._private.authentication.authentication_utils import is_token_auth_enabled

        return is_token_auth_enabled()


def test_the_cluster_that_a_run_starts_asks_for_a_token():
    Path("run.py").write_text(
        f"import forkgym\nfrom {__name__} import Guarded\n"
        "run = forkgym.evaluate(env=Guarded, model=lambda *_: '', limit=1, ray={'workers': 1})\n"
        "assert run['mean_reward'] == 1"
    )
    variables = os.environ | {"PYTHONPATH": str(kit.ROOT)}
    done = subprocess.run([sys.executable, "run.py"], env=variables, capture_output=True, text=True)
    assert not done.returncode and "SIGTERM" not in done.stderr, done.stderr


def test_two_nodes_give_the_trees_of_one_process_although_a_worker_is_killed(cluster, caplog):
    settings = {"env": Placed, "env_args": {"folder": os.getcwd()}, "model": "oracle"}
    settings |= {"limit": 24, "samples": 2, "concurrency": 8, "quiet": True}
    forkgym.evaluate(out="here", **settings)
    Path("fuse").touch()
    forkgym.evaluate(out="there", ray=cluster, **settings)
    assert Path("there/trees.jsonl").read_text() == Path("here/trees.jsonl").read_text()
    assert "a worker has died" in caplog.text and len([*Path().glob("node-*")]) >= 2


def test_the_workers_on_one_host_share_its_limits(cluster):
    settings = {"env": Crowded, "env_args": {"folder": os.getcwd()}, "model": "oracle"}
    run = forkgym.evaluate(ray=cluster, limit=4, quiet=True, **settings)
    assert (run["errors"], run["mean_reward"]) == (0, 1)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_run_waits_for_a_node_when_all_its_workers_are_lost_with_theirs(lone_node, caplog):
    settings = {"env": Held, "env_args": {"folder": os.getcwd()}, "model": "oracle"}
    settings |= {"limit": 10, "quiet": True}
    forkgym.evaluate(out="here", **settings)
    Path("hold").touch()
    ray = {"workers": 5, "address": lone_node.address}  # more than a task may see die
    with ThreadPoolExecutor() as threads:
        run = threads.submit(forkgym.evaluate, out="there", ray=ray, **settings)
        try:
            assert eventually(lambda: run.done() or len([*Path().glob("held-*")]) == 5, 600)
            (node,) = lone_node.worker_nodes
            node.kill_all_processes(check_alive=False)
            lone_node.worker_nodes.remove(node)
            assert eventually(lambda: run.done() or "no node left" in caplog.text, 600)
        finally:
            Path("hold").unlink()
        lone_node.add_node(wait=False, **NODE)
        run.result()
    assert Path("there/trees.jsonl").read_text() == Path("here/trees.jsonl").read_text()


def test_training_grows_the_same_forked_trees_there(cluster, toy):
    def shape(out, **more):
        settings = {"env": Agree, "growth": {"name": "every_turn"}, "validation": {"tasks": 4}}
        trees, rows = one_step(toy, out, steps=2, **settings, **more)
        assert rows[0]["forks"] and rows[0].get("logprob_gap_max", 0) < 1e-4
        assert min(rows[0]["seconds_by"][part] for part in ("sampling", "tools", "grading")) > 0
        return [[(t.rank, t.action_ids, t.reward) for t in tree.turns()] for tree in trees]

    assert shape("there", ray=cluster) == shape("here")
    assert shape("ahead", ray=cluster, staleness=1)
