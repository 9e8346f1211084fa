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


@pytest.mark.parametrize("algo", ["opsd", "cripo"])
def test_a_whole_distribution_with_a_note_is_refused_on_several_ranks(algo, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    config, _ = resolve.train_config(None, {"env": "e", "model": "m", "algo": algo})
    with pytest.raises(UsageError, match="one learner only"):
        build(config, LiveObjects())
