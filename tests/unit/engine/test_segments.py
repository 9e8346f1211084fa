"""How turns become packs: each token once, in its own context, whatever the budget."""

import random

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkgym.core.tree import Turn
from forkgym.engine.attention import sees
from forkgym.engine.packing import PlainPacking, SharedPacking, numbered
from forkgym.engine.trie import Trie
from tests.support import strategies as s

TREES = st.lists(s.trees(), min_size=1, max_size=2)


def expected_targets(turns):
    """By column, each action id with all ids before it."""
    return [
        ((*turn.full_context(), *turn.action_ids[:place]), token)
        for turn in turns
        for place, token in enumerate(turn.action_ids)
    ]


def targets_of(pack, contexts):
    for column, prediction in zip(pack.columns, pack.predictions, strict=True):
        yield column, (contexts[pack.rows[prediction]], pack.ids[prediction])


@given(TREES, st.integers(1, 60))
def test_a_packed_token_stands_once_in_exactly_the_context_that_it_was_sampled_in(trees, budget):
    turns = [turn for tree in trees for turn in tree.turns()]
    trie = Trie(numbered(turns))
    targets, computed, written = [], [], set()
    for each in SharedPacking(trie, budget).backward_passes():
        pack = each.pack()
        ancestry, prefix = pack.ancestry, pack.ancestry.prefix
        above = [run.tokens for run in trie.run_at(pack.segment.start).lineage()]
        tokens = np.concatenate([np.concatenate(above)[:prefix], pack.tokens[0]])
        keys = np.arange(len(tokens))
        mask = sees(keys[prefix:], keys, ancestry.ends, ancestry.positions, None)
        contexts = [tuple(tokens[row]) for row in mask]
        assert [len(context) - 1 for context in contexts] == list(pack.positions)
        assert len(contexts) <= budget
        written.update(pack.columns)
        if each.has_gradient:
            # A loss may pool a turn's tokens, so all are scored before any gets its gradient.
            for turn, first in trie.columns.items():
                own = set(range(first, first + len(turn.action_ids)))
                assert own <= written or own.isdisjoint(pack.columns)
            targets += targets_of(pack, contexts)
            computed += contexts
    assert len(set(computed)) == len(computed)
    assert sorted(targets) == list(enumerate(expected_targets(turns)))


@given(TREES, st.integers(1, 60))
def test_so_does_each_action_id_of_plain_sequences_and_no_turn_is_split(trees, budget):
    turns = [turn for tree in trees for turn in tree.turns()]
    targets, columns = [], numbered(turns)
    for each in PlainPacking(Trie(columns), budget).backward_passes():
        pack = each.pack()
        for turn, first in columns.items():
            assert len(set(np.isin(first + np.arange(len(turn.action_ids)), pack.columns))) == 1
        assert pack.tokens.size <= budget or len(pack.tokens) == 1
        contexts = [tuple(row[: place + 1]) for row in pack.tokens for place in range(len(row))]
        targets += targets_of(pack, contexts)
    assert sorted(targets) == list(enumerate(expected_targets(turns)))


def flat_group(prompt, turns, episodes=8):
    """Each turn adds 100 tokens, and the episodes differ from their first token on."""
    rng, made = random.Random(0), []
    for episode in range(episodes):
        made.append(Turn(context_ids=[9] * prompt, action_ids=[episode] * 100))
        for _ in range(turns - 1):
            ids = rng.choices(range(1000), k=100)
            made.append(Turn(extends=made[-1], context_ids=ids[:75], action_ids=ids[75:]))
    return Trie(numbered(made))


@pytest.mark.parametrize(
    ("budget", "first_without_a_gradient"),
    [(10_000, 0), (1000, 800), (400, 800), (300, 800 + 8 * 99), (64, 800 + 8 * 335)],
)
def test_a_prompt_over_the_budget_is_still_shared_and_only_stems_run_twice(
    budget, first_without_a_gradient
):
    packing = SharedPacking(flat_group(800, turns=4), budget)
    sizes = {True: 0, False: 0}
    for each in packing.backward_passes():
        sizes[each.has_gradient] += each.pack().tokens.size
    assert sizes[True] == 800 + 8 * 399
    assert sizes[False] == packing.prefix_tokens == first_without_a_gradient


def test_many_short_forks_do_not_make_many_short_passes():
    turns = [None]
    for _ in range(500):
        parent = turns[-1]
        turns += [Turn(extends=parent, context_ids=[1] * 4, action_ids=[n, 0]) for n in (3, 2)]
    trie = Trie(numbered(turns[1:]))
    assert len(SharedPacking(trie, 800).sizes) <= 16 * len(trie) / 800 + 2
