"""The learner on several CPU ranks gives the update of one process."""

from pathlib import Path

import pytest

from forkgym.engine.packing import Pass
from forkgym.engine.team import aligned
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


def test_under_fsdp_all_ranks_make_the_same_kind_of_pass_at_a_time():
    by_rank = [[False, True, False, True, True, True], [True, False, False, True], []]
    kinds = set()
    for own in by_rank:
        passes = [Pass(object(), has_gradient) for has_gradient in own]
        steps = aligned(passes, by_rank)
        assert [step for step in steps if step.pack] == passes
        kinds.add(tuple(step.has_gradient for step in steps))
    assert kinds == {(False, True, False, False, True, True, True)}
