"""The learner on several CPU ranks gives the update of one process."""

import pickle
from pathlib import Path

import pytest

from forkgym.core.tree import Turn
from forkgym.engine.packing import Pass, divided, numbered
from forkgym.engine.ranks import _slim
from forkgym.engine.team import aligned
from forkgym.engine.trie import Trie
from tests.support.ranks import CASES, assert_same, launch


@pytest.fixture(scope="module")
def runs(babbler, tmp_path_factory):
    """Each case on one process and on two, and one that changes its ranks at every step."""
    folder = tmp_path_factory.mktemp("ranks")
    moving, fsdp = CASES["coupled"] | {"out": "moving"}, {"compute": {"parallel": "fsdp"}}
    plan = [
        case | {"out": f"{kind}-{name}", "compute": case.get("compute", {}) | {"parallel": kind}}
        for kind in ("ddp", "fsdp")
        for name, case in CASES.items()
    ]
    launch(folder, babbler, 2, [*plan, moving | fsdp | {"steps": 1}])
    launch(folder, babbler, 3, [moving | fsdp | {"steps": 2}, moving | {"steps": 3}])
    plan = [case | {"out": f"one-{name}"} for name, case in CASES.items()]
    launch(
        folder, babbler, 1, [*plan, moving | {"steps": 4}, moving | {"steps": 4, "out": "still"}]
    )
    return folder


@pytest.mark.timeout(900)
def test_two_ranks_give_the_update_of_one_and_a_checkpoint_resumes_on_any_number(runs):
    for name in CASES:
        for kind in ("ddp", "fsdp"):
            assert_same(runs / f"one-{name}", runs / f"{kind}-{name}")
    assert_same(runs / "still", runs / "moving")
    shards = Path(runs, "fsdp-coupled/checkpoints/last").glob("optimizer*")
    assert sorted(path.stem for path in shards) == ["optimizer-0-of-2", "optimizer-1-of-2"]


@pytest.mark.parametrize("shared", [True, False])
def test_ranks_get_equal_shares_of_whole_episodes(shared):
    firsts = [Turn(context_ids=[1] * 20, action_ids=[n, 5]) for n in range(12)]
    seconds = [Turn(extends=turn, context_ids=[2] * 200, action_ids=[3]) for turn in firsts]
    columns = numbered([*firsts, *seconds])
    shares = divided(Trie(columns), 3, shared=shared)
    for rank, share in enumerate(shares):
        own = slice(4 * rank, 4 * rank + 4)
        assert share == {turn: columns[turn] for turn in (*firsts[own], *seconds[own])}


def test_under_fsdp_all_ranks_make_the_same_kind_of_pass_at_a_time():
    by_rank = [[False, True, False, True, True, True], [True, False, False, True], []]
    kinds = set()
    for own in by_rank:
        passes = [Pass(object(), has_gradient) for has_gradient in own]
        steps = aligned(passes, by_rank)
        assert [step for step in steps if step.pack] == passes
        kinds.add(tuple(step.has_gradient for step in steps))
    assert kinds == {(False, True, False, False, True, True, True)}


def test_a_long_episode_is_sent_to_the_ranks_with_each_token_once():
    turns = [None]
    for _ in range(3000):
        turns.append(Turn(extends=turns[-1], context_ids=[1] * 100, action_ids=[2]))
    sent = pickle.dumps([*_slim(turns[:0:-1]).values()])
    assert len(sent) < 3000 * 600
    assert pickle.loads(sent)[-1].full_context() == turns[-1].full_context()
