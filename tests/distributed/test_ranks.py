"""The learner on several CPU ranks gives the update of one process."""

import json
from pathlib import Path

import pytest

from forkgym.engine.packing import Pass
from forkgym.engine.team import aligned
from tests.support import gradient_on_ranks as long
from tests.support import kit
from tests.support.ranks import CASES, LORA, assert_same, launch, torchrun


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


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_critics_learn_and_resume_on_all_ranks(babbler, tmp_path):
    few = {"warmup_steps": 0, "critic_steps": 2, "critic_batch": 8, "actor_batch": 6}
    cases = {
        "archer-critic": {"credit": few, "tasks_per_step": 8},  # it has a target network
        "sweet_rl": {"credit": {"warmup_steps": 0}, "tasks_per_step": 6},
    }
    for ranks, kinds in ((1, ["ddp"]), (2, ["ddp", "fsdp"])):
        plan = [
            case
            | {"algo": algo, "learner": LORA, "steps": steps, "out": f"{ranks}-{kind}-{algo}"}
            | {"compute": {"parallel": kind}}
            for algo, case in cases.items()
            for kind in kinds
            for steps in (1, 2)
        ]
        launch(tmp_path, babbler, ranks, plan)
    for algo in cases:
        for kind in ("ddp", "fsdp"):
            assert_same(tmp_path / f"1-ddp-{algo}", tmp_path / f"2-{kind}-{algo}")


def test_three_ranks_give_the_plain_gradient_and_each_is_sent_only_its_share():
    done = torchrun(3, "-m", "tests.support.gradient_on_ranks", cwd=kit.ROOT)
    sampled = (1 + long.TURNS) * long.ACTION
    tokens = long.PROMPT + long.TURNS * long.OBSERVATION + sampled
    # Each token has its id, and each sampled one its slope. The first rank may get less.
    most = 4 * (tokens + sampled) * (long.EPISODES // 3 + 1)
    for _, *others in json.loads(done.stdout.splitlines()[-1]).values():
        assert all(most / 2 < received < 1.2 * most for received in others)


def test_under_fsdp_all_ranks_make_the_same_kind_of_pass_at_a_time():
    by_rank = [[False, True, False, True, True, True], [True, False, False, True], []]
    kinds = set()
    for own in by_rank:
        passes = [Pass(object(), has_gradient) for has_gradient in own]
        steps = aligned(passes, by_rank)
        assert [step for step in steps if step.pack] == passes
        kinds.add(tuple(step.has_gradient for step in steps))
    assert kinds == {(False, True, False, False, True, True, True)}


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_probes_on_two_ranks_give_the_update_of_one(babbler, tmp_path):
    algos = ("spae", "laser")
    for ranks, kinds in ((1, ["ddp"]), (2, ["ddp", "fsdp"])):
        plan = [
            {"algo": algo, "learner": LORA, "out": f"{ranks}-{kind}-{algo}"}
            | {"compute": {"parallel": kind}}
            for algo in algos
            for kind in kinds
        ]
        launch(tmp_path, babbler, ranks, plan)
    for algo in algos:
        for kind in ("ddp", "fsdp"):
            assert_same(tmp_path / f"1-ddp-{algo}", tmp_path / f"2-{kind}-{algo}")
