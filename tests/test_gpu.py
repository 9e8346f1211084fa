"""The CUDA paths, with tiny random models."""

import pytest
import torch

import forkgym
from forkgym.engine.network import Network
from forkgym.envs import read_tasks
from tests import kit, toy
from tests.test_memory import random_pack
from tests.test_ranks import CASES, assert_same, launch

pytestmark = kit.GPU


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_flex_attention_gives_the_gradient_of_the_blocks(dtype):
    model, gradients = kit.model(head_dim=32, initializer_range=0.05).to("cuda", dtype), []
    for attention in ("flex", "blocks"):
        network = Network(model, attention=attention)
        assert network.packs and network.flex == (attention == "flex")
        model.zero_grad()
        with network.attention():
            for seed in range(3):
                network.score(random_pack(seed)).sum().backward()
        gradients.append(torch.cat([p.grad.float().flatten() for p in model.parameters()]))
    error = (gradients[0] - gradients[1]).norm() / gradients[1].norm()
    assert error < (1e-3 if dtype == torch.float32 else 0.05)


def test_training_in_bfloat16_with_recomputed_activations_raises_the_reward(babbler):
    own = {"learner": {"lr": 0.03, "recompute": True}, "steps": 20, "out": "run"}
    summary = forkgym.train(**toy.settings(babbler) | own)
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.2
    assert max(row.get("logprob_gap", 0) for row in read_tasks("run/metrics.jsonl")) < 0.05


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_gpus_give_the_update_of_one(babbler, tmp_path, kind):
    case = CASES["coupled"] | {"compute": {"parallel": kind}}
    for ranks in (1, 2):
        launch(tmp_path, babbler, ranks, [case | {"out": str(ranks)}], device="auto")
    assert_same(tmp_path / "1", tmp_path / "2")
