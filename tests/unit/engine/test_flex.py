"""FlexAttention over a trie, as far as a CPU runs it: the mask and the forward pass."""

import random
import tracemalloc

import numpy as np
import pytest
import torch

from forkgym.algos import Clipped
from forkgym.core.batch import Path
from forkgym.core.tree import Turn
from forkgym.engine import flex, probes
from forkgym.engine.attention import Ancestry, sees
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.packing import SharedPacking, numbered
from forkgym.engine.settings import Learning
from forkgym.engine.trie import Trie
from tests.support import kit

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
CPU = torch.device("cpu")


def random_turns(seed, longest=12):
    rng, turns = random.Random(seed), []
    for _ in range(30):
        context, action = (rng.choices(range(3), k=rng.randint(1, longest)) for _ in range(2))
        extends = rng.choice([None, *turns])
        turns.append(Turn(extends=extends, context_ids=context, action_ids=action))
    return turns


def listed(counts, indices):
    """[query blocks, key blocks]: the blocks that one of a mask's lists names."""
    chosen = np.zeros(indices.shape[2:], dtype=bool)
    for row, count, order in zip(chosen, counts[0, 0], indices[0, 0], strict=True):
        row[order[:count].numpy()] = True
    return chosen.repeat(flex.BLOCK, 0).repeat(flex.BLOCK, 1)


@pytest.mark.parametrize("window", [None, 50, 400])
@pytest.mark.parametrize("budget", [700, 10_000])
def test_the_mask_lets_a_token_see_its_ancestors_alone(budget, window):
    whole_blocks = 0
    for each in SharedPacking(Trie(numbered(random_turns(0, 200))), budget).forward_passes():
        ancestry = each.pack().ancestry
        keys = np.arange(len(ancestry))
        expected = sees(keys[ancestry.prefix :], keys, ancestry.ends, ancestry.positions, window)
        mask = flex.block_mask(ancestry, window, CPU)
        rows, columns = map(torch.arange, mask.seq_lengths)
        # As the kernel reads it: no test in a whole block, and nothing outside the two lists.
        whole = listed(mask.full_kv_num_blocks, mask.full_kv_indices)
        partial = listed(mask.kv_num_blocks, mask.kv_indices)
        found = whole | partial & mask.mask_mod(0, 0, rows[:, None], columns).numpy()
        padded = np.pad(expected, [(0, 0), (0, len(columns) - len(keys))])
        assert not (whole & partial).any() and (found[: len(expected)] == padded).all()
        whole_blocks += whole.any()
    assert bool(whole_blocks) == (window != 50)


def test_a_mask_of_32k_tokens_takes_little_memory_and_skips_other_sequences():
    size, length = 32768, 4096
    slots = np.arange(size)
    ancestry = Ancestry(0, (slots // length + 1) * length, slots % length)
    tracemalloc.start()
    mask = flex.block_mask(ancestry, None, CPU)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10e6
    assert (mask.kv_num_blocks.sum(), mask.full_kv_num_blocks.sum()) == (256, 8 * 32 * 31 / 2)


@pytest.mark.parametrize("budget", [60, 10_000])
def test_it_gives_the_models_log_probabilities(budget):
    model, turns = kit.model("Olmo3", **kit.SLIDING["Olmo3"]), random_turns(0)
    network = Network(model, attention="flex")
    assert network.packs and network.flex
    scores = PackedLearner(network, Learning(pack_tokens=budget)).score(turns)
    for turn in turns:
        expected = kit.plain_logprobs(model, turn.full_context(), turn.action_ids)
        torch.testing.assert_close(scores[turn], expected, rtol=0, atol=1e-4)


def test_a_backward_pass_that_fails_in_the_probe_leaves_no_gradient(monkeypatch, caplog):
    def fail(gradient):
        raise RuntimeError("out of resource: shared memory")

    def attend(self, query, key, value, scale, real=flex.Flex.__call__):
        output = real(self, query.detach(), key.detach(), value.detach(), scale)
        if torch.is_grad_enabled():
            output.requires_grad_().register_hook(fail)
        return output

    monkeypatch.setattr(flex.Flex, "__call__", attend)
    monkeypatch.setattr(probes, "_FORWARD_ONLY", ())
    turns = [Turn(context_ids=[1, 2], action_ids=[n, 5, 9]) for n in (3, 4)]
    paths, norms = [Path.per_turn([turns[0]], [1.0]), Path.per_turn([turns[1]], [-1.0])], []
    for attention in ("flex", "blocks"):
        network = Network(kit.model(), attention=attention)
        assert network.packs and not network.flex
        norms.append(PackedLearner(network, Learning()).update(paths, Clipped())["grad_norm"])
    assert "shared memory" in caplog.text and norms[0] == norms[1]
