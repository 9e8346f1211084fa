"""An adapter that is trained on two FSDP ranks, and sampled from a real vLLM server."""

import pytest

from forkgym.envs import read_tasks
from tests.distributed.test_vllm_servers import SIZES, VLLM, _on_a_cpu  # noqa: F401
from tests.support import kit
from tests.support.ranks import launch

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]


def test_the_trial_adapter_and_each_update_pass_the_weights_check(tmp_path):
    settings = {
        "env": f"{kit.ENVS}:Letters",
        "algo": "grpo",
        "sampling": {"max_tokens": 32},
        "learner": {"lr": 0.01, "lora_rank": 8},
        "compute": {"parallel": "fsdp", "dtype": "float32"},
        "vllm": VLLM | {"start": 1},
        "concurrency": 16,
        "out": "run",
    }
    launch(tmp_path, kit.save_model("model", **SIZES), 2, [settings])
    rows = read_tasks("run/metrics.jsonl")
    assert [bool(row["grad_norm"]) for row in rows] == [True, True]
    assert max(row["logprob_gap_max"] for row in rows) < 1e-3
