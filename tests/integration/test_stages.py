"""A run in stages, each with its own mix, budgets and group size."""

import shutil
from collections import Counter
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.core import tree_format
from forkgym.envs import read_tasks
from tests.support import kit

ENV = f"{kit.ROOT}/tests/support/toy.py:Agree"
STAGES = [
    {"steps": 1, "weights": {"a": 1}, "max_turns": 1, "episodes": 2},
    {"steps": 2, "weights": {"b": 3, "a": 1}},
]


@pytest.fixture
def staged(toy):
    del toy["env"]
    mix = [{"env": ENV, "name": name} for name in "ab"]
    return toy | {"mix": mix, "stages": STAGES, "algo": "rloo", "validation": {"tasks": 4}}


@pytest.mark.parametrize("staleness", [0, 1])
def test_each_stage_has_its_mix_its_budget_and_its_group_size(staged, staleness):
    forkgym.train(**staged, staleness=staleness, out="run")
    trees = list(forkgym.read_trees("run"))
    found = Counter((t.meta["step"], t.task["_env"], len(t.roots)) for t in trees)
    assert found == {(1, "a", 2): 4, (2, "a", 4): 1, (2, "b", 4): 3, (3, "a", 4): 1, (3, "b", 4): 3}
    longest = [max(len(e.turns) for e in tree.episodes()) for tree in trees]
    assert (max(longest[:4]), max(longest[4:])) == (1, 2)
    assert [row["stage"] for row in read_tasks("run/metrics.jsonl")] == [1, 2, 2]
    assert all(row["by_env"].keys() == {"a", "b"} for row in read_tasks("run/validation.jsonl"))


@pytest.mark.long
def test_further_tasks_come_from_the_stage_too(staged):
    forkgym.train(**staged | {"algo": "dynamic", "stages": STAGES[:1]}, out="run")
    members = [tree.task["_env"] for tree in forkgym.read_trees("run")]
    assert len(members) > 4 and set(members) == {"a"}


@pytest.mark.long
def test_a_run_resumes_inside_a_stage_from_its_own_config(staged):
    forkgym.train(**staged | {"checkpoint_every": 1, "concurrency": 1}, out="run")
    whole = [*map(tree_format.dumps, forkgym.read_trees("run"))]
    shutil.rmtree("run/checkpoints/step-3")
    Path("run/summary.json").unlink()
    forkgym.train("run/config.toml", out="run", quiet=True)
    assert [*map(tree_format.dumps, forkgym.read_trees("run"))] == whole


@pytest.mark.long
def test_a_run_in_stages_raises_the_reward(staged):
    stages = [{"steps": 6, "weights": {name: 1}, "episodes": 8} for name in "ab"]
    summary = forkgym.train(**staged | {"stages": stages, "validation": {"tasks": 64, "every": 0}})
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.4


@pytest.mark.parametrize(
    ("stage", "settings", "complaint"),
    [
        ({"weights": {"c": 1}}, {}, "stage 2: the mix has no 'c'"),
        ({"max_turns": 3}, {}, "over the run's 2"),
        ({"episodes": 4}, {"algo": "tree_grpo"}, "no setting `episodes`"),
        ({"episodes": 2}, {"algo": "soup"}, "less than episodes"),
        ({"episodes": 2}, {"algo": "passk"}, "k = 4 needs"),
        ({}, {"algo": "auto"}, "patience"),
        ({}, {"algo": "semantic_entropy"}, "survey"),
        ({}, {"epochs": 1}, "no epochs"),
    ],
)
def test_a_stage_that_cannot_run_is_refused_at_the_start(staged, stage, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        forkgym.train(**staged | settings | {"stages": [{"steps": 1}, {"steps": 1} | stage]})
