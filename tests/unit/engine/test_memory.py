"""Budgets from free memory, running out of it, and a dry run."""

from pathlib import Path

import pytest
import torch

import forkgym
from forkgym import ForkgymError
from forkgym.core.tree import Turn
from forkgym.engine import memory
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from tests.support import kit
from tests.support.activations import kept_for_the_backward_pass
from tests.support.toy import one_step


def limited(monkeypatch, tokens):
    """A pass with a gradient over more tokens runs out of memory, or thrice as many if it
    recomputes its activations."""
    score = Network.score

    def failing(self, pack, *more, **options):
        if torch.is_grad_enabled() and pack.tokens.size > tokens * (3 if self.recomputes else 1):
            torch.empty(2**50)
        return score(self, pack, *more, **options)

    monkeypatch.setattr(Network, "score", failing)


@pytest.mark.parametrize(("packing", "cure"), [(True, "pack_tokens"), (False, "recompute")])
def test_out_of_memory_the_learner_makes_the_same_update_in_less(
    toy, monkeypatch, caplog, packing, cure
):
    toy["compute"] = {"packing": packing}
    _, (usual,) = one_step(toy, "usual")
    limited(monkeypatch, 300 if cure == "recompute" else 100)  # less than one sequence
    _, (cramped,) = one_step(toy, "cramped")
    assert f"Going on with learner.{cure}" in caplog.text
    assert cramped["grad_norm"] == pytest.approx(usual["grad_norm"], rel=1e-4)
    assert cramped["packed_tokens"] <= usual["packed_tokens"]
    limited(monkeypatch, 5)
    with pytest.raises(ForkgymError, match="One sequence alone"):
        one_step(toy, "hopeless")


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Olmo3", "Gemma3Text"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_estimate_of_activations_is_above_what_is_kept_but_not_twice_that(
    monkeypatch, family, dtype
):
    # The estimate is for the worst case, in which every token predicts and so takes every layer.
    monkeypatch.setattr("forkgym.engine.last_layer._last_dense_block", lambda model: None)
    sizes = {"hidden_size": 64, "intermediate_size": 192, "head_dim": 16, "num_hidden_layers": 6}
    model = kit.model(family, **sizes).to(dtype)

    def kept(length):
        turns = [Turn(context_ids=[1] * length, action_ids=[2 + b, 9]) for b in range(2)]
        return kept_for_the_backward_pass(model, turns, 9999, lambda _: True)

    measured = (kept(300) - kept(100)) / 200
    assert measured < memory.activation_bytes(Network(model), recompute=False) < 2 * measured


def test_the_budget_follows_free_memory_and_the_longest_sequence(monkeypatch):
    def budget(free, length, **settings):
        network = Network(kit.model())
        monkeypatch.setattr(memory, "free_bytes", lambda _: 2 * network.head.peak_bytes + free)
        learner = PackedLearner(network, Learning(**settings))
        learner.score([Turn(context_ids=[1] * length, action_ids=[2])])
        return learner.pack_tokens

    assert budget(0, 10) == memory.LEAST_PACK_TOKENS < budget(2e7, 10) < budget(2e8, 10)
    # With memory to spare, a CPU takes larger packs only to keep longer sequences whole.
    assert budget(1e12, 10) == budget(1e13, 10) < budget(1e12, 20_000) == memory.MOST_PACK_TOKENS
    assert budget(6e7, 5000) < budget(6e7, 10)
    assert budget(0, 10, pack_tokens=5000) == 5000


@pytest.mark.parametrize("packing", [True, False])
def test_where_little_of_a_sequence_fits_activations_are_recomputed_unasked(monkeypatch, packing):
    monkeypatch.setattr(memory, "free_bytes", lambda _: 0)
    for length, expected in ((100, False), (1000, True)):
        network = Network(kit.model(), packing=packing)
        PackedLearner(network, Learning()).score([Turn(context_ids=[1] * length, action_ids=[2])])
        assert network.recomputes == expected


@pytest.mark.parametrize("key", [{"learner": {"pack_tokens": 0}}, {"compute": {"cache_gb": "all"}}])
def test_a_budget_that_makes_no_sense_gets_one_message(toy, key):
    with pytest.raises(forkgym.UsageError, match="'auto' or a positive number") as refused:
        forkgym.train(**toy | key)
    assert "literal" not in str(refused.value)


def test_the_samplers_cache_follows_free_memory(monkeypatch):
    network = Network(kit.model())  # 2 layers, with 2 heads of 8 keys and values: 256 bytes
    monkeypatch.setattr(memory, "free_bytes", lambda _: 2**30)
    assert memory.cache_tokens(network, "auto") == 2**30 / 4 / 256
    assert memory.cache_tokens(network, 2.0) == 2**31 / 256


@pytest.mark.parametrize(
    ("files", "left"),
    [
        ({"memory.max": "1000\n", "memory.stat": "anon 300\nfile 600\n"}, [700]),
        ({"memory.max": "max\n", "memory.stat": "anon 300\n"}, []),
        ({"memory/memory.limit_in_bytes": "900\n", "memory/memory.stat": "total_rss 50\n"}, [850]),
        ({}, []),
    ],
)
def test_a_containers_limit_counts(tmp_path, files, left):
    (tmp_path / "memory").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert memory.free_in_container(tmp_path) == left


def test_a_dry_run_tries_the_longest_sequence_and_saves_nothing(toy, monkeypatch):
    depths, score = [], Network.score

    def noting(self, pack, *more, **options):
        depths.append(pack.positions.max() if pack.ancestry else 0)
        return score(self, pack, *more, **options)

    monkeypatch.setattr(Network, "score", noting)
    found = forkgym.train(**toy, dry_run=True, steps=100, max_context=1500, out="run")
    assert found["longest_sequence"] == 1500 == depths[-1] + 2 and found["peak_gb"] > 0.1
    assert found["projected_seconds"] > 100 * found["step_seconds"] > 0
    assert not [*Path().iterdir()]
