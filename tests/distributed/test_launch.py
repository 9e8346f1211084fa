"""`--gpus` with the real torchrun. The cards are only listed, and the learners use the CPU."""

import json
import os
import socket
import subprocess
import sys
import time
import tomllib
from pathlib import Path

import pytest
import tomli_w

from forkgym.envs import read_tasks
from tests.distributed.test_vllm_servers import SIZES, VLLM
from tests.support import kit, launching
from tests.support.cards import list_cards

pytestmark = pytest.mark.timeout(900)
WITHOUT_SLEEP_MODE = """#!/bin/sh
for word; do shift; [ "$word" = --enable-sleep-mode ] || set -- "$@" "$word"; done
exec '{}' "$@"
"""
"""vLLM's CPU build refuses that flag. Without it, a server sleeps too, but frees no memory."""


@pytest.fixture(autouse=True)
def _a_node(monkeypatch, tmp_path):
    list_cards(monkeypatch, tmp_path, 80, 80, 80)
    settings = {"env": f"{launching.__file__}:Mishaps", "model": kit.save_model("model", **SIZES)}
    settings |= {"tasks_per_step": 2, "sampling": {"max_tokens": 8}, "max_context": 256}
    settings |= {"algo": "grpo", "validation": {"tasks": 0}, "compute": {"device": "cpu"}}
    Path("run.toml").write_text(tomli_w.dumps(settings))
    folder = Path.cwd()
    yield
    assert not launching.processes_left_in(folder)


def train(*flags):
    return kit.cli("train", "run.toml", *flags)


def steps_of(run):
    return [row["step"] for row in read_tasks(run / "metrics.jsonl")]


@pytest.mark.long
def test_a_lost_rank_is_followed_by_a_restart_in_the_same_folder():
    Path("kill_a_rank").touch()
    done = train("--gpus", 2, "--backend", "local", "--steps", 3)
    assert done.returncode == 0, done.stderr
    assert "2 learners on the CPU" in done.stdout and "Resuming after step 1" in done.stdout
    assert "Rank 1 was ended by SIGKILL" in done.stderr and "Traceback" not in done.stderr
    (run,) = Path("runs").iterdir()
    assert steps_of(run) == [1, 2, 3]


@pytest.mark.slow
def test_sigterm_saves_and_the_run_resumes_on_other_cards():
    Path("terminate_the_launcher").touch()
    flags = ("--out", "run", "--set", "checkpoint_every=2")
    done = train("--gpus", 2, "--backend", "local", "--steps", 1000, *flags)
    assert done.returncode == 1 and done.stderr.endswith("Interrupted.\n"), done.stderr
    saved = steps_of(Path("run"))[-1]
    assert f"Step {saved} is saved" in done.stdout and "Traceback" not in done.stderr
    done = train("--gpus", 1, "--steps", saved + 1, *flags)
    assert f"Resuming after step {saved}" in done.stdout and not done.returncode, done.stderr


@pytest.mark.slow
def test_a_usage_error_of_all_ranks_is_shown_once_and_not_restarted():
    Path("model/model.safetensors").unlink()
    done = train("--gpus", 2, "--backend", "local")
    assert done.returncode == 2
    assert done.stderr.startswith("Error: Cannot load the model") and done.stderr.count("\n") == 1
    assert not any(Path("runs").iterdir())


@pytest.mark.slow
def test_a_supervised_run_and_a_dry_run():
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "Gone"}]
    Path("chats.jsonl").write_text(json.dumps({"messages": chat}) + "\n")
    done = kit.cli("sft", "run.toml", "--gpus", 2, "--demonstrations", "chats.jsonl")
    assert "supervised run needs no servers" in done.stdout and not done.returncode, done.stderr
    before = set(Path().rglob("*"))
    done = train("--gpus", 2, "--backend", "local", "--dry-run")
    assert "Nothing was saved" in done.stdout and not done.returncode, done.stderr
    assert set(Path().rglob("*")) == before


def test_too_few_cards_and_nodes_without_cards_are_usage_errors():
    for flags, message in (
        (("--gpus", 4), "has 3, by nvidia-smi"),
        (("--nodes", 2), "needs --gpus"),
    ):
        done = train(*flags)
        assert done.returncode == 2 and message in done.stderr


@pytest.mark.vllm
def test_real_servers_are_started_and_the_run_resumes_on_shared_cards(monkeypatch):
    monkeypatch.setenv("VLLM_TARGET_DEVICE", "cpu")
    monkeypatch.setenv("VLLM_CPU_KVCACHE_SPACE", "1")
    python = Path("python").resolve()
    python.write_text(WITHOUT_SLEEP_MODE.format(VLLM["python"]))
    python.chmod(0o755)
    flags = ["--out", "run", "--set", f"vllm.python={python}"]
    flags += ["--set", f"vllm.args={json.dumps(VLLM['args'])}"]
    done = train("--gpus", 3, "--steps", 2, "--set", "vllm.devices=['2']", *flags)
    assert not done.returncode, done.stderr
    assert "2 learners" in done.stdout and "1 vLLM server on GPU 2" in done.stdout
    done = train("--gpus", 2, "--steps", 4, *flags)
    assert not done.returncode and "Resuming after step 2" in done.stdout, done.stderr
    assert tomllib.loads(Path("run/config.toml").read_text())["vllm"]["devices"] == ["0", "1"]
    assert "take turns" in done.stdout and "2 learners" in done.stdout
    rows = read_tasks("run/metrics.jsonl")
    assert [row["errors"] for row in rows] == [0] * 4
    assert max(row.get("logprob_gap_max", 0) for row in rows) < 1e-3
    log = Path("run/logs/vllm-0.log").read_text()
    assert "Starting vLLM server" in log and "fgkey" not in log and "POST /" not in log
    assert log.count("to fall asleep") >= 3  # at the start, and for each update

    flags[1] = "evaluated"
    tasks = ("--env", f"{launching.__file__}:Mishaps", "--model", "model", "--limit", 4)
    done = kit.cli("eval", *tasks, "--gpus", 1, "--set", "sampling.max_tokens=8", *flags)
    assert not done.returncode and "All sample" in done.stdout, done.stderr
    assert json.loads(Path("evaluated/summary.json").read_text())["complete"]


@pytest.mark.slow
def test_a_ray_job_goes_on_after_a_node_is_replaced(monkeypatch):
    pytest.importorskip("aiohttp_cors", reason="`ray job submit` needs ray[default]")
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # which keeps Ray on loopback
    monkeypatch.setattr("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    monkeypatch.setenv("RAY_raylet_start_wait_time_s", "180")  # a dashboard is slow to start
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    from ray.cluster_utils import Cluster

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    node = {"num_cpus": 0, "num_gpus": 1, "object_store_memory": 80 * 2**20}
    dashboard = {"include_dashboard": True, "dashboard_port": port}
    cluster = Cluster(initialize_head=True, head_node_args=node | dashboard)
    try:
        second = cluster.add_node(**node)
        command = [
            kit.ROOT / "examples/scale/ray_job.sh",
            "run.toml",
            "--nodes",
            "2",
            "--gpus",
            "1",
        ]
        command += ["--backend", "local", "--steps", "4", "--out", "the run's $name"]
        variables = os.environ | {"RAY_ADDRESS": f"http://127.0.0.1:{port}"}
        Path("wait").touch()
        with open("job.log", "w") as log:
            job = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        while job.poll() is None and not Path("waiting").exists():
            time.sleep(0.5)
        cluster.remove_node(second, allow_graceful=False)
        cluster.add_node(**node)
        job.wait()
    finally:
        cluster.shutdown()
    said = Path("job.log").read_text()
    assert job.returncode == 0 and "starts again from its last checkpoint" in said, said
    assert steps_of(Path("the run's $name")) == [1, 2, 3, 4]
