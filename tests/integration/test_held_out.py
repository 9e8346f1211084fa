"""Whole runs: the tasks that a score is reported on are not trained on, and choose nothing."""

import json
from pathlib import Path

import pytest

import forkgym
from forkgym.envs import read_tasks
from forkgym.harness.tasksets.first_release import first_release_division

ROWS = [{"prompt": f"Go {n}", "split": "train" if n < 20 else "test"} for n in range(23)]
SMALL = {"tasks_per_step": 1, "growth": {"episodes": 2}}


def prompts(source):
    return {tree.task["prompt"] for tree in forkgym.read_trees(source)}


def test_the_best_checkpoint_is_scored_on_the_test_split_which_nothing_else_plays(letters):
    drawing = {"growth": {"name": "dynamic", "episodes": 2, "rounds": 6}, "curriculum": "mixed"}
    forkgym.train(**letters, **drawing, algo="grpo", data=ROWS, steps=2, out="run")
    summary = forkgym.evaluate(model="run/checkpoints/best", out="scores", quiet=True)
    trained, validated = prompts("run"), prompts("run/validation_trees.jsonl")
    assert prompts("scores") == {"Go 20", "Go 21", "Go 22"}
    assert len(validated) == 2 and not validated & trained
    assert not prompts("scores") & (trained | validated)
    assert (summary["tasks_trained_on"], summary["tasks_validated_on"]) == (0, 0)


def test_a_score_on_the_validation_tasks_says_so_in_its_headline(letters, capsys):
    forkgym.train(**letters, **SMALL, data=ROWS[:20], steps=1, out="run")
    assert forkgym.evaluate(model="run/checkpoints/best")["tasks_validated_on"] == 2
    lines = capsys.readouterr().out.splitlines()
    assert any(line.startswith("reward") and "VALIDATION SCORE: 2 of" in line for line in lines)


def test_a_run_that_holds_nothing_out_is_not_scored_on_its_training_tasks(letters):
    forkgym.train(**letters, steps=0, validation={"tasks": 0}, out="run")
    with pytest.raises(forkgym.UsageError, match="--split train"):
        forkgym.evaluate(model="run")


def test_a_run_that_validated_on_the_test_split_resumes_with_those_tasks(letters, monkeypatch):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    settings = letters | SMALL | {"data": "rows.jsonl", "out": "run"}
    with monkeypatch.context() as patch:
        patch.setattr(
            "forkgym.harness.tasksets.taskset.TaskSet.for_training", first_release_division
        )
        before = forkgym.train(**settings, steps=1)
    after = forkgym.train(**settings, steps=2)
    assert after["steps"] == 2 and after["eval_before"] == before["eval_before"]
    assert read_tasks("run/validation_tasks.jsonl") == ROWS[20:]
    assert forkgym.evaluate(model="run", quiet=True)["tasks_validated_on"] == 3


def test_an_exported_model_knows_its_tasks(letters):
    rows = ROWS[:20]
    forkgym.train(**letters, **SMALL, data=rows, steps=1, seed=5, out="run")
    forkgym.export("run", "model", "served", quiet=True)
    summary = forkgym.evaluate(**letters | {"model": "served"}, data=rows, split="all")
    seen = (summary["tasks_trained_on"], summary["tasks_validated_on"])
    assert seen == (len(prompts("run")), len(prompts("run/validation_trees.jsonl")))

    forkgym.train(**letters | {"model": "served"}, **SMALL, data=rows, steps=0, out="later")
    assert prompts("later/validation_trees.jsonl") == prompts("run/validation_trees.jsonl")
