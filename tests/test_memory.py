"""Running out of memory, a dry run, and FlexAttention's mask."""

import random
from pathlib import Path

import pytest
import torch

import forkgym
from forkgym import ForkgymError
from forkgym.core.tree import Turn
from forkgym.engine import flex
from forkgym.engine.network import Network
from forkgym.engine.packing import pack
from tests import kit
from tests.toy import one_step


def limited(monkeypatch, tokens):
    score = Network.score

    def failing(self, each, *more, **options):
        if len(each.trie) > tokens:
            torch.empty(2**50)
        return score(self, each, *more, **options)

    monkeypatch.setattr(Network, "score", failing)


def test_out_of_memory_the_learner_halves_its_packs_and_makes_the_same_update(
    toy, monkeypatch, caplog
):
    _, (usual,) = one_step(toy, "usual")
    limited(monkeypatch, 600)
    _, (halved,) = one_step(toy, "halved")
    assert "Going on with learner.pack_tokens" in caplog.text
    assert halved["grad_norm"] == pytest.approx(usual["grad_norm"], rel=1e-4)
    assert halved["packed_tokens"] > usual["packed_tokens"]
    limited(monkeypatch, 10)
    with pytest.raises(ForkgymError, match="One sequence alone"):
        one_step(toy, "hopeless")


def test_a_dry_run_tries_the_longest_sequence_and_saves_nothing(toy, monkeypatch):
    sizes, score = [], Network.score
    monkeypatch.setattr(
        Network,
        "score",
        lambda own, p, *a, **k: sizes.append(len(p.trie)) or score(own, p, *a, **k),
    )
    found = forkgym.train(**toy, dry_run=True, steps=100, max_context=1500, out="run")
    assert found["longest_sequence"] == 1500 == sizes[-1] + 1 and found["peak_gb"] > 0.1
    assert found["projected_seconds"] > 100 * found["step_seconds"] > 0
    assert not [*Path().iterdir()]


def random_pack(seed):
    rng, turns = random.Random(seed), []
    for _ in range(30):
        context, action = ([rng.randrange(3) for _ in range(rng.randint(1, 12))] for _ in "ab")
        turns.append(
            Turn(extends=rng.choice([None, *turns]), context_ids=context, action_ids=action)
        )
    return pack(turns, 10**6)[0]


@pytest.mark.parametrize("seed", range(5))
def test_flex_attentions_mask_lets_a_token_see_its_ancestors_alone(seed):
    each = random_pack(seed)
    size, paths = len(each.trie), [chain.path for chain in each.chains]
    expected = torch.zeros(size, size, dtype=torch.bool)
    for path in paths:
        for place, slot in enumerate(path):
            expected[slot, path[: place + 1]] = True
    mask, slots = flex.block_mask(paths, torch.device("cpu")), torch.arange(size)
    assert size > 128 and torch.equal(mask.mask_mod(0, 0, slots[:, None], slots[None]), expected)
    blocks = mask.to_dense()[0, 0].bool()
    assert blocks[slots[:, None] // 128, slots[None] // 128][expected].all()


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()
def test_and_gives_the_log_probabilities_of_the_blocks():
    model, each, scores = kit.model(), random_pack(0), []
    for attention in ("flex", "blocks"):
        network = Network(model, attention=attention)
        assert network.packs and network.flex == (attention == "flex")
        with network.attention():
            scores.append(network.score(each))
    assert torch.allclose(*scores, atol=1e-4)
