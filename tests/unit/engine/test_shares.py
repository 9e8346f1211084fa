"""What a rank is sent: its own turns, in their own contexts, with each token once."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forkgym.core.tree import Turn
from forkgym.engine.division import Sequences
from forkgym.engine.packing import PlainPacking, numbered
from forkgym.engine.shares import assignments
from forkgym.engine.trie import Trie
from tests.support import strategies as s


def divide(turns, count, shared=True, attention_depth=1e9, budget=None):
    trie = Trie(numbered(turns))
    sequences = Sequences(trie, shared=shared, attention_depth=attention_depth)
    if budget:
        return assignments(trie, sequences.in_even_rounds(count, budget), count)
    return assignments(trie, sequences.in_equal_parts(count), count)


@given(
    st.lists(s.trees(), min_size=1, max_size=3),
    st.integers(1, 5),
    st.booleans(),
    st.sampled_from([None, 1, 16]),
)
def test_each_action_id_is_in_one_share_and_in_its_own_context(trees, count, shared, budget):
    turns = [turn for tree in trees for turn in tree.turns()]
    expected = [
        ([*turn.full_context(), *turn.action_ids[:place]], token)
        for turn in turns
        for place, token in enumerate(turn.action_ids)
    ]
    found = []
    for share, columns, _ in divide(turns, count, shared, budget=budget):
        packings = [PlainPacking(trie, budget=1) for trie in share.tries()]
        for each in (each for packing in packings for each in packing.forward_passes()):
            pack = each.pack()
            for column, prediction in zip(pack.columns, pack.predictions, strict=True):
                context = pack.tokens[0, : pack.rows[prediction] + 1].tolist()
                found.append((columns[column], (context, pack.ids[prediction])))
    assert sorted(found) == [*enumerate(expected)]


@pytest.mark.parametrize("shared", [True, False])
def test_ranks_get_equal_shares_of_whole_episodes(shared):
    firsts = [Turn(context_ids=[1] * 20, action_ids=[n, 5]) for n in range(12)]
    seconds = [Turn(extends=turn, context_ids=[2] * 200, action_ids=[3]) for turn in firsts]
    starts = numbered([*firsts, *seconds])
    for rank, (_, columns, _) in enumerate(divide([*starts], 3, shared)):
        own = slice(4 * rank, 4 * rank + 4)
        turns = (*firsts[own], *seconds[own])
        assert [*columns] == [starts[t] + place for t in turns for place in range(t.action_length)]


def test_a_long_episode_counts_for_its_attention_too():
    long = Turn(context_ids=[0] * 3000, action_ids=[1])
    short = [Turn(context_ids=[n] * 100, action_ids=[1]) for n in range(1, 72)]
    first, second = divide([long, *short], 2, attention_depth=1000)
    assert (len(first.columns), len(second.columns)) == (1, 71)


@pytest.mark.parametrize("is_rerendered", [False, True])
def test_a_prompt_and_a_history_are_sent_once_however_many_turns_hold_them(is_rerendered):
    turns = []
    for episode in range(8):
        last = Turn(context_ids=[1] * 4000, action_ids=[episode] * 20)
        for _ in range(30):
            turns.append(last)
            last = Turn(extends=last, context_ids=[2] * 80, action_ids=[3] * 20)
            if is_rerendered:
                last = Turn(context_ids=last.full_context(), action_ids=last.action_ids)
    ((share, *_),) = divide(turns, 1)
    distinct = 4000 + 8 * (20 + 29 * 100 - 1)
    assert len(share.tokens) == distinct
    assert all(array.dtype == np.int32 for array in share)
    assert sum(array.nbytes for array in share) < 1.1 * 4 * distinct


def test_sharded_ranks_get_passes_of_like_size_in_each_round():
    lengths = [600 + 10 * (n * 17 % 40) for n in range(40)]
    turns = [Turn(context_ids=[1] * 50 + [n] * lengths[n], action_ids=[1]) for n in range(40)]
    by_rank = [[*map(len, share.tries())] for share, *_ in divide(turns, 4, budget=1100)]
    in_order_of_rounds = [size for sizes in zip(*by_rank, strict=True) for size in sizes]
    assert in_order_of_rounds == [50 + length for length in sorted(lengths, reverse=True)]


def test_sharded_ranks_compute_a_long_common_prefix_only_once():
    turns = [
        Turn(context_ids=[task] * 800 + [episode] * 200, action_ids=[1])
        for task in range(10, 26)
        for episode in range(4)
    ]
    shares = divide(turns, 4, budget=1100)
    assert sum(len(share.tokens) for share, *_ in shares) == 16 * (800 + 4 * 200)


def test_the_first_rank_gets_less_for_evaluating_the_loss():
    trie = Trie(numbered(Turn(context_ids=[n] * 10, action_ids=[1]) for n in range(100)))
    division = Sequences(trie, shared=True, attention_depth=1e9).in_equal_parts(4, answering=0.12)
    assert np.bincount(division.parts).tolist() == [16, 28, 28, 28]
