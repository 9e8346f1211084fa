"""A teacher with a note, on several ranks."""

from pathlib import Path

import pytest

from forkgym import UsageError
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.training.build import build
from tests.support.ranks import FULL, LORA, assert_same, launch


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_models_own_teachers_give_one_update_on_any_ranks(babbler, tmp_path):
    cases = {
        "rlrt": {"learner": LORA | {"pack_tokens": 300}, "tasks_per_step": 8},
        "distilled_rl": {"learner": FULL, "teacher": "start", "note": "sibling"},
    }
    for ranks, kinds in ((1, ["ddp"]), (2, ["ddp", "fsdp"])):
        plan = [
            case | {"algo": algo, "out": f"{ranks}-{kind}-{algo}", "compute": {"parallel": kind}}
            for algo, case in cases.items()
            for kind in kinds
        ]
        launch(tmp_path, babbler, ranks, plan)
    for algo in cases:
        alone = read_tasks(f"1-ddp-{algo}/metrics.jsonl")
        assert all(row["teacher_kl"] for row in alone)
        for kind in ("ddp", "fsdp"):
            assert_same(Path(f"1-ddp-{algo}"), Path(f"2-{kind}-{algo}"))
            gaps = [row["teacher_kl"] for row in read_tasks(f"2-{kind}-{algo}/metrics.jsonl")]
            assert gaps == pytest.approx([row["teacher_kl"] for row in alone], abs=1e-3)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_so_do_whole_distributions_under_ddp(babbler, adapted, tmp_path):
    cases = {
        "opsd": {"learner": FULL | {"pack_tokens": 200}, "tasks_per_step": 9},
        "ssb": {"learner": LORA, "tasks_per_step": 6},  # many episodes have no note
        "dash": {"learner": LORA, "tasks_per_step": 1},  # a rank has nothing to do
        "direct_opd": {"learner": LORA, "teacher": str(adapted)},
        "eksft": {"learner": LORA},
    }
    for ranks in (1, 2):
        plan = [case | {"algo": algo, "out": f"{ranks}-{algo}"} for algo, case in cases.items()]
        launch(tmp_path, babbler, ranks, plan)
    for algo in cases:
        assert_same(Path(f"1-{algo}"), Path(f"2-{algo}"))


@pytest.mark.parametrize("algo", ["opsd", "cripo"])
def test_a_whole_distribution_with_a_note_is_refused_under_fsdp(algo, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    settings = {"env": "e", "model": "m", "algo": algo, "compute": {"parallel": "fsdp"}}
    config, _ = resolve.train_config(None, settings)
    with pytest.raises(UsageError, match="under FSDP"):
        build(config, LiveObjects())
