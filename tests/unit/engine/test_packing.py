"""Packed passes against plain transformers."""

import random
from unittest import mock

import peft
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from forkgym.algos import Clipped
from forkgym.core.batch import Path
from forkgym.core.tree import Turn
from forkgym.engine import blocks, head, linear, tiles, weights
from forkgym.engine.costs import Costs
from forkgym.engine.learner import PackedLearner
from forkgym.engine.linear import fuse_lora
from forkgym.engine.network import Network
from forkgym.engine.precision import compute_dtype
from forkgym.engine.settings import Compute, Learning
from tests.support import kit
from tests.support.activations import kept_for_the_backward_pass
from tests.support.gradients import assert_exact, random_paths, take_gradients


@pytest.mark.parametrize("device", kit.DEVICES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_packed_equals_plain_for_any_split(family, seed, device):
    model = kit.model(family, head_dim=16)  # the least that FlexAttention takes
    assert_exact(model.to(device), seed, packs=True)


@pytest.mark.long
@given(
    seed=st.integers(0, 10**6),
    budget=st.integers(8, 150),
    window=st.none() | st.integers(1, 30),
    few_keys=st.sampled_from([1, 6, 96]),
)
def test_the_gradient_is_the_plain_one_for_random_trees_budgets_and_windows(
    seed, budget, window, few_keys
):
    sizes = dict.fromkeys(("FEW_KEYS", "KEYS_IN_A_WINDOW", "_MOST_CAUSAL_QUERIES"), few_keys)
    with mock.patch.multiple(tiles, **sizes):
        assert_exact(
            kit.model("Mistral", sliding_window=window), seed, packs=True, budgets=[budget]
        )


@pytest.mark.parametrize("window", [None, 12])
def test_the_attention_for_any_device_gives_it_too(monkeypatch, window):
    monkeypatch.setattr(tiles, "fits", lambda *_: False)
    monkeypatch.setattr(blocks, "QUERIES_PER_BLOCK", 5)
    assert_exact(kit.model("Mistral", sliding_window=window), 2, packs=True, budgets=[25, 900])


def test_a_chain_longer_than_the_kernels_own_blocks():
    model, rng = kit.model(), random.Random(0)
    prompt = rng.choices(range(64), k=700)
    turns = [Turn(context_ids=prompt, action_ids=rng.choices(range(64), k=600)) for _ in range(2)]
    sum(kit.plain_logprobs(model, prompt, turn.action_ids).sum() for turn in turns).backward()
    expected = take_gradients(model)
    for budget in (650, 2000):
        own = PackedLearner(Network(model), Learning(pack_tokens=budget))
        own.backward([Path.per_turn([turn], [1.0]) for turn in turns], lambda b: b.logprobs.sum())
        for name, gradient in take_gradients(model).items():
            assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


@pytest.mark.parametrize("modules", [None, "all-linear", ["down_proj"], ["q_proj", "lm_head"]])
@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_small_chunks_and_recomputing_change_nothing(monkeypatch, modules):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 64 * 3)
    model = kit.model()
    if modules:
        config = peft.LoraConfig(r=2, target_modules=modules, init_lora_weights=False)
        fuse_lora(model := peft.get_peft_model(model, config).eval())
    assert_exact(model, 5, packs=True, budgets=[20, 90], recompute=True)


def test_the_last_feed_forward_block_runs_only_for_tokens_that_predict():
    model = kit.model()
    network, seen = Network(model), []
    for layer in model.model.layers:
        layer.mlp.down_proj.register_forward_pre_hook(lambda _, x: seen.append(x[0].shape[1]))
    network.logprobs(Turn(context_ids=[*range(3, 23)], action_ids=[4, 5, 6]))
    assert seen == [22, 3]
    model(torch.tensor([[3, 4, 5, 6, 7]]))  # by itself, the model is as it was
    assert seen[2:] == [5, 5]


def test_a_large_batch_evaluates_its_loss_once_and_not_after_every_pack(monkeypatch):
    monkeypatch.setattr(Costs, "loss", lambda self, tokens: 1e12 * tokens)
    assert_exact(kit.model(), 0, packs=True, budgets=[20])
    loss = mock.Mock(wraps=Clipped(), spec=["separable"], separable=True)
    PackedLearner(Network(kit.model()), Learning(pack_tokens=20)).backward(random_paths(0), loss)
    assert loss.call_count == 1


@pytest.mark.parametrize("family", kit.SLIDING)
def test_a_sliding_window_is_packed_and_right_beyond_its_window(family):
    assert max(len(turn.full_context()) for path in random_paths(2) for turn in path.turns) > 24
    assert_exact(kit.model(family, **kit.SLIDING[family]), 2, packs=True, budgets=[20, 10_000])


@pytest.mark.parametrize("family", kit.UNPACKABLE)
def test_a_model_that_cannot_share_a_mask_runs_in_batches_of_sequences(family, caplog):
    model, batches = kit.model(family, **kit.UNPACKABLE[family]), []
    model.get_input_embeddings().register_forward_hook(lambda _, ids, __: batches.append(len(*ids)))
    assert_exact(model, 2, packs=False, budgets=[300])
    assert "computed apart" in caplog.text and max(batches) > 1


def test_a_layer_that_attends_twice_is_not_packed_although_rounding_would_hide_it(caplog):
    assert not Network(kit.model("DiffLlama", initializer_range=0.02).bfloat16()).packs
    assert "attends more than once" in caplog.text


def test_keys_and_values_of_different_widths():
    sizes = {"q_lora_rank": 8, "kv_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 8}
    model = kit.model("DeepseekV3", num_key_value_heads=4, v_head_dim=8, **sizes)
    assert_exact(model, 1, packs=True, budgets=[30])


def test_logits_that_are_scaled_after_the_output_layer():
    assert_exact(kit.model("Granite", logits_scaling=4.0), 1, packs=True, budgets=[60])


@pytest.mark.parametrize("onednn", [False, linear.HAS_ONEDNN])
def test_fused_lora_layers_give_pefts_own_gradients(monkeypatch, onednn):
    monkeypatch.setattr(linear, "_ONEDNN_IS_FASTER", onednn)
    monkeypatch.setattr(linear, "_MANY_ROWS", 1)
    config = peft.LoraConfig(
        r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False
    )
    model = peft.get_peft_model(kit.model("Qwen2"), config).eval()

    def gradients():
        total = kit.plain_logprobs(model, [1, 2], [3, 4]).sum()
        return torch.autograd.grad(total, [p for p in model.parameters() if p.requires_grad])

    expected = gradients()
    fuse_lora(model)
    assert not any(type(module) is peft.tuners.lora.Linear for module in model.modules())
    torch.testing.assert_close(gradients(), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    ("family", "options"), [("Llama", {}), ("Granite", {"logits_scaling": 4.0}), ("Gemma2", {})]
)
def test_the_backward_pass_keeps_one_chunk_of_logits(monkeypatch, family, options):
    vocabulary, rows = 5000, 16
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", vocabulary * rows)
    turn = Turn(context_ids=[1], action_ids=list(range(400)))

    def is_logits(tensor):
        return tensor.shape[-1:] == (vocabulary,) and tensor.shape[0] != 32  # not the weights

    model = kit.model(family, vocabulary, **options)
    kept = kept_for_the_backward_pass(model, [turn], 1000, is_logits)
    assert 0 < kept < 4 * 4 * vocabulary * rows  # kept by up to three operations


@pytest.mark.parametrize("branches", [1, 2])
def test_memory_grows_in_line_with_length_and_a_budget_bounds_it(branches):
    def kept(length, budget):
        turns = [Turn(context_ids=[1] * length, action_ids=[2 + b, 9]) for b in range(branches)]
        return kept_for_the_backward_pass(kit.model(), turns, budget)

    assert kept(1600, 9999) <= 4 * kept(400, 9999)
    assert kept(1600, 100) <= kept(1600, 9999) / 6


def test_full_weights_stay_in_float32_and_compute_in_bfloat16():
    def gradient(dtype):
        model, products = kit.model(initializer_range=0.05), set()
        layer = model.model.layers[0].mlp.up_proj
        own = PackedLearner(Network(model, dtype=dtype), Learning(lr=1e-6, pack_tokens=30))
        layer.register_forward_hook(lambda _, __, product: products.add(product.dtype))
        own.backward(random_paths(0), Clipped())
        assert own.network.packs and products == {dtype}
        found = torch.cat([each.flatten() for each in take_gradients(model).values()])
        before = layer.weight.clone()
        own.update(random_paths(0), Clipped())
        assert (layer.weight != before).all()  # bfloat16 would round such a step away
        return found

    exact, mixed = gradient(torch.float32), gradient(torch.bfloat16)
    assert mixed.dtype == torch.float32 and 0 < (mixed - exact).norm() < 0.03 * exact.norm()


@pytest.mark.parametrize(
    ("is_fast", "width", "rank", "stored", "computed"),
    [
        (True, 512, 8, torch.bfloat16, torch.bfloat16),
        (True, 512, 0, torch.float32, torch.bfloat16),
        (True, 32, 8, torch.float32, torch.float32),
        (False, 512, 8, torch.float32, torch.float32),
    ],
)
def test_a_cpu_takes_bfloat16_where_it_is_faster(
    monkeypatch, is_fast, width, rank, stored, computed
):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: is_fast)
    folder = kit.save_model("model", hidden_size=width)
    model = weights.load_model(folder, Compute(device="cpu"), Learning(lora_rank=rank))
    assert (model.dtype, compute_dtype("auto", model.device, model.config)) == (stored, computed)
    assert {p.dtype for p in model.parameters() if p.requires_grad} == {torch.float32}


def test_bfloat16_is_packed_too():
    model = kit.model(initializer_range=0.05).bfloat16()
    net, turns = Network(model), random_paths(0)[-1].turns
    assert net.packs
    for turn, scores in PackedLearner(net, Learning()).score(turns).items():
        expected = kit.plain_logprobs(model, turn.full_context(), turn.action_ids)
        torch.testing.assert_close(scores, expected, rtol=0, atol=0.03)


def test_a_context_is_kept_within_the_range_where_positions_have_one_encoding():
    factors = {"short_factor": [1.0] * 4, "long_factor": [9.0] * 4}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors}
    model = kit.model("Phi3", rope_parameters=rope, original_max_position_embeddings=32)
    assert Network(model).max_context == 32
