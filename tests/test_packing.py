"""Packed passes against plain transformers."""

import random

import peft
import pytest
import torch

from forkgym.algos import Clipped
from forkgym.core.batch import Path, TokenBatch
from forkgym.core.tree import Turn
from forkgym.engine import attention, network
from forkgym.engine.cpu_linear import fuse_lora
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.packing import pack
from forkgym.engine.settings import Learning
from tests import kit

DEVICES = [
    "cpu",
    pytest.param("cuda", marks=kit.GPU),
]
LOSSES = [
    Clipped(),
    Clipped(scope="turn", aggregation="sequence_mean"),
    Clipped(scope="episode", aggregation="sequence_mean"),
    Clipped(aggregation="constant", length_constant=50, dual_clip=1.1),
]


def random_paths(seed):
    """Forks between and inside turns, twin turns, restarted contexts and masked tokens."""
    rng = random.Random(seed)

    def ids(most):
        return [rng.randrange(3, rng.choice([5, 64])) for _ in range(rng.randint(1, most))]

    def leaves(parent, depth):
        context, actions = ids(14), [ids(6)]
        extends = parent if rng.random() < 0.85 else None
        for _ in range(rng.randint(1, 3)):
            actions.append(actions[-1][: rng.randint(0, 4)] + ids(3)[: rng.randint(0, 3)] or [3])
            turn = Turn(parent=parent, extends=extends, context_ids=context, action_ids=actions[-1])
            yield from leaves(turn, depth + 1) if depth < rng.randint(1, 3) else [turn]

    paths = []
    for group in range(2):
        for leaf in leaves(None, 0):
            turns = leaf.lineage()
            advantages = [rng.choice([0, rng.gauss(0, 1), 1]) for _ in turns]
            paths.append(Path.per_turn(turns, advantages, weight=rng.choice([1, 0.5]), group=group))
            paths[-1].counts = [[rng.random() < 0.9 for _ in t.action_ids] for t in turns]
    return paths


def plain_batch(model, paths, old, temperature):
    """Every turn of every path through the model by itself."""
    rows = []
    for p, path in enumerate(paths):
        for t, turn in enumerate(path.turns):
            values = kit.plain_logprobs(model, turn.full_context(), turn.action_ids, temperature)
            rows += [
                (values[i], old[turn][i], path.advantages[t][i], path.weight, p * 100 + t, p)
                for i in range(len(values))
                if path.counts[t][i]
            ]
    now, before, advantages, weights, turns, owners = zip(*rows, strict=True)
    advantages, weights, turns, owners = (
        torch.tensor(each, device=model.device) for each in (advantages, weights, turns, owners)
    )
    return TokenBatch(
        logprobs=torch.stack(now),
        old=torch.stack(before),
        sampled=torch.stack(before),
        advantages=advantages,
        weights=weights,
        turn_ids=turns.unique(return_inverse=True)[1],
        path_ids=owners.unique(return_inverse=True)[1],
        group_ids=owners,
    )


def take_gradients(model):
    gradients = {name: p.grad.clone() for name, p in model.named_parameters()}
    model.zero_grad()
    return gradients


def assert_exact(model, seed, *, packs, budgets=(1, 40, 10_000), **settings):
    paths, loss, temperature = random_paths(seed), LOSSES[seed % len(LOSSES)], [1, 0.6][seed % 2]
    turns = list(dict.fromkeys(turn for path in paths for turn in path.turns))
    with torch.no_grad():
        plain = {
            t: kit.plain_logprobs(model, t.full_context(), t.action_ids, temperature) for t in turns
        }
    torch.manual_seed(seed)
    old = {turn: values + 0.2 * torch.randn_like(values) for turn, values in plain.items()}
    expected_loss = loss(plain_batch(model, paths, old, temperature))
    expected_loss.backward()
    expected = take_gradients(model)

    net = Network(model)
    assert net.packs == packs
    for budget in budgets:
        learner = PackedLearner(
            net, Learning(pack_tokens=budget, **settings), temperature=temperature
        )
        scores = learner.score(turns)
        for turn in turns:
            torch.testing.assert_close(scores[turn], plain[turn], rtol=1e-4, atol=1e-6)
        metrics = learner.backward(paths, loss, old)
        assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-6)
        for name, gradient in take_gradients(model).items():
            assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm(), name


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3"])
def test_packed_equals_plain_for_any_split(family, seed, device):
    assert_exact(kit.model(family).to(device), seed, packs=True)


def test_small_blocks_small_chunks_and_recomputing_change_nothing(monkeypatch):
    monkeypatch.setattr(attention, "_MAX_QUERIES", 5)
    monkeypatch.setattr(network, "LOGITS_PER_CHUNK", 64 * 3)
    assert_exact(kit.model(), 5, packs=True, budgets=[90], recompute=True)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        # Longer than the probe and shorter than the trees, so only the config can tell.
        ("Mistral", {"sliding_window": 12}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 12, "max_window_layers": 1}),
        (
            "Gemma2",
            {"sliding_window": 12, "final_logit_softcapping": 2.0, "attn_logit_softcapping": None},
        ),
    ],
)
def test_a_sliding_window_is_right_beyond_its_window(family, options, caplog):
    assert max(len(turn.full_context()) for path in random_paths(2) for turn in path.turns) > 24
    assert_exact(kit.model(family, **options), 2, packs=False, budgets=[10_000])
    assert "sliding" in caplog.text


def test_logits_that_are_scaled_after_the_output_layer():
    assert_exact(kit.model("Granite", logits_scaling=4.0), 1, packs=True, budgets=[60])


def test_fused_lora_layers_give_pefts_own_gradients():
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


def test_a_shared_prefix_is_computed_once():
    root = Turn(context_ids=[1] * 100, action_ids=[2, 3])
    forks = [Turn(extends=root, context_ids=[4] * 10, action_ids=[5 + i, 9, 9]) for i in range(3)]
    assert [len(p.trie) for p in pack([root, *forks], 1000)] == [100 + 2 + 10 + 3 * 2]
    assert [len(p.trie) for p in pack([root, *forks], 0)] == [114] * 3


@pytest.mark.parametrize(
    ("family", "options"), [("Llama", {}), ("Granite", {"logits_scaling": 4.0}), ("Gemma2", {})]
)
def test_the_backward_pass_keeps_one_chunk_of_logits(monkeypatch, family, options):
    vocabulary, rows = 5000, 16
    monkeypatch.setattr(network, "LOGITS_PER_CHUNK", vocabulary * rows)
    net = Network(kit.model(family, vocabulary, **options))
    (long,) = pack([Turn(context_ids=[1], action_ids=list(range(400)))], 1000)
    kept = []

    def keep(tensor):
        if tensor.shape[-1:] == (vocabulary,) and tensor.shape[0] != 32:  # not the layer's weights
            kept.append(tensor.numel())
        return tensor

    with net.attention(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        net.score(long)
    assert 0 < sum(kept) < 4 * vocabulary * rows  # kept by up to three operations


@pytest.mark.parametrize("branches", [1, 2])
def test_memory_for_the_backward_pass_grows_in_line_with_length(monkeypatch, branches):
    monkeypatch.setattr(attention, "_MAX_QUERIES", 32)
    net = Network(kit.model())

    def kept(length):
        turns = [Turn(context_ids=[1] * length, action_ids=[2 + b, 9]) for b in range(branches)]
        (long,) = pack(turns, 9999)
        sizes = {}

        def keep(tensor):
            if tensor.requires_grad:
                sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with net.attention(), torch.autograd.graph.saved_tensors_hooks(keep, lambda each: each):
            scores = net.score(long)
        assert scores.requires_grad
        return sum(sizes.values())

    assert kept(1600) <= 4 * kept(400)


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
