"""The benchmark of a cluster-sized step, at a tiny size."""

import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import pytest

from benchmarks.cluster import projection
from benchmarks.cluster.step import FILES, Costs, Size
from tests.support import kit


@pytest.mark.long
def test_every_request_of_a_tiny_step_is_in_flight_and_answered():
    size = ["--tasks=4", "--episodes=4", "--turns=2", "--vocabulary=500", "--workers=1"]
    command = [sys.executable, "-m", "benchmarks.cluster", *size]
    variables = os.environ | {"PYTHONPATH": str(kit.ROOT)}
    ended = subprocess.run(command, cwd=kit.ROOT, env=variables, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    assert "16 episodes, 32 requests, 0 episodes failed" in ended.stdout
    assert "16 requests in flight" in ended.stdout
    assert ended.stdout.count("of the step waits on forkgym") == 3


def costs_of(model_seconds, credit):
    others = dict.fromkeys(["serial_seconds", "sending_seconds", "rank_cpu_seconds"], 0)
    update = SimpleNamespace(model_seconds=model_seconds, passes_seconds=model_seconds, **others)
    return Costs(
        cpu_seconds=Counter({"credit": credit, FILES: 0}),
        updates=dict.fromkeys([projection.GPUS, projection.ASYNCHRONOUS_LEARNERS], update),
        served=Counter(requests=61_440, generated_tokens=15_360_000, prefilled_tokens=0),
        row={"episodes": 2048, "prompt_tokens": 0},
    )


def test_serial_work_lengthens_a_projected_step_unless_the_servers_set_the_pace():
    def added(project, model_seconds):
        slow, fast = (project(costs_of(model_seconds, credit), Size()) for credit in (20, 0))
        assert slow.gpu_seconds == fast.gpu_seconds
        return slow.step_seconds - fast.step_seconds

    assert added(projection.synchronous, model_seconds=10) == pytest.approx(20)
    assert added(projection.asynchronous, model_seconds=300) == pytest.approx(20)
    assert added(projection.asynchronous, model_seconds=10) == 0
    assert projection.asynchronous(costs_of(10, credit=0), Size(), assumed=0).waiting_share == 0
