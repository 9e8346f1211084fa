"""The CUDA paths, with tiny random models.

FlexAttention needs heads of at least 16. With smaller ones forkgym falls back to other attention,
and a test would pass without reaching it. So each test here also asserts that it is used.
"""

from functools import partial
from unittest import mock

import pytest
import torch

import forkgym
from benchmarks.gpu import gradient
from forkgym.engine.flex import Flex
from forkgym.engine.network import Network
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.weights import load_model
from forkgym.envs import read_tasks
from tests.support import kit, toy
from tests.support.gradients import assert_exact
from tests.support.ranks import CASES, assert_same, launch

pytestmark = kit.GPU

HEAD_SIZE = 16


@pytest.fixture(scope="module")
def babbler(tmp_path_factory):
    """The usual toy model, with heads that are large enough."""
    with mock.patch.object(kit, "model", partial(kit.model, head_dim=HEAD_SIZE)):
        folder = toy.save_babbler(tmp_path_factory.mktemp("babbler"))
    network = Network(load_model(folder, Compute(device="cuda"), Learning()))
    assert network.packs and network.flex
    return folder


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Mistral"])
def test_flex_attention_gives_the_plain_gradient_for_any_split(family, seed, caplog):
    model = kit.model(family, head_dim=HEAD_SIZE, **kit.SLIDING.get(family, {})).to("cuda")
    assert gradient.flex_backward_kernels(lambda: assert_exact(model, seed, packs=True))
    assert "FlexAttention is not used" not in caplog.text


@pytest.mark.parametrize("pack_tokens", [gradient.WHOLE_TREE, gradient.SIZES["cuda"].small_budget])
@pytest.mark.parametrize("case", gradient.CASES, ids=str)
def test_and_in_each_precision_with_heads_of_real_sizes(case, pack_tokens):
    row = {}
    gradient.compare(case, pack_tokens, "cuda", row)
    assert row["kernels"]


def test_training_in_bfloat16_with_recomputed_activations_raises_the_reward(babbler, caplog):
    own = {"learner": {"lr": 0.03, "recompute": True}, "steps": 20, "out": "run"}
    with mock.patch.object(Flex, "__call__", autospec=True, side_effect=Flex.__call__) as flex:
        summary = forkgym.train(**toy.settings(babbler) | own)
    assert flex.call_count >= summary["updates"]
    assert "FlexAttention is not used" not in caplog.text
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.2
    assert max(row.get("logprob_gap", 0) for row in read_tasks("run/metrics.jsonl")) < 0.05


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="it needs two GPUs")
@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_two_gpus_give_the_update_of_one(babbler, tmp_path, kind):
    # In bfloat16, the rounding would depend on how the batch is split.
    case = CASES["coupled"] | {"compute": {"parallel": kind, "dtype": "float32"}}
    for ranks in (1, 2):
        launch(tmp_path, babbler, ranks, [case | {"out": str(ranks)}], device="auto")
    assert_same(tmp_path / "1", tmp_path / "2")
