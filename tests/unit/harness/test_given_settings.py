"""`encoding` and numbered entries reach every place that reads them."""

import json
from pathlib import Path

import gymnasium
import pytest

import forkgym
from forkgym import UsageError
from forkgym.envs import Rubric, SimulatedUser
from forkgym.harness import resolve
from forkgym.harness.cli.main import app
from forkgym.harness.config.values import parse_assignments
from forkgym.harness.runs import inherited_settings, resume, trust
from forkgym.harness.runs.folder import VALIDATION_TASKS
from tests.support import kit

ENV = f"{kit.ENVS}:Counter"
RUN = {"model": lambda *_: "3", "out": "run", "quiet": True}


@pytest.fixture(autouse=True)
def _legacy_file():
    Path("t.csv").write_text("prompt,question,answer\nCafé?,Café?,3\n", "cp1252")


@pytest.mark.parametrize(
    "settings",
    [
        {"env": ENV, "data": "t.csv"},
        {"env": "forkgym/Search-v0", "env_args": {"data": "t.csv", "corpus": "a.txt"}},
    ],
)
@pytest.mark.parametrize("in_a_mix", [False, True])
def test_an_evaluation_takes_an_encoding(settings, in_a_mix):
    def evaluate(**own):
        forkgym.evaluate(**RUN, **({"mix": [own]} if in_a_mix else own))

    Path("a.txt").write_text("Un café.", "utf-8")
    with pytest.raises(UsageError, match="`encoding`"):
        evaluate(**settings)
    evaluate(**settings, encoding="cp1252")
    assert next(forkgym.read_trees("run")).task["question"] == "Café?"


def test_a_command_without_a_config_takes_an_encoding():
    words = ["export", ENV, "--format", "tasks", "--data", "t.csv", "--out", "out.jsonl"]
    app([*words, "--set", "encoding=cp1252"], standalone_mode=False)
    assert json.loads(Path("out.jsonl").read_bytes())["prompt"] == "Café?"
    assert forkgym.check(ENV, data="t.csv", encoding="cp1252", max_turns=2, quiet=True).findings


def trained(**settings):
    """The folder of a training run that has only its config and its held-out tasks."""
    config, _ = resolve.train_config(None, {"model": "m", **settings})
    described = resume.describe_run(config, "train", [], [])
    run = Path("trained").absolute()
    run.mkdir()
    resume.write_config(run, described)
    trust.remember(described)
    (run / VALIDATION_TASKS).touch()
    return run


def test_a_runs_encoding_holds_only_for_its_own_file():
    run = trained(env="e", data="t.csv", encoding="cp1252")
    assert inherited_settings.under_run(run, {"split": "test"})["encoding"] == "cp1252"
    assert "encoding" not in inherited_settings.under_run(run, {})
    assert "encoding" not in inherited_settings.under_run(run, {"data": "other.csv"})


def test_a_flag_changes_one_entry_of_a_runs_lists():
    run = trained(mix=[{"env": "a"}, {"env": "b"}], wrappers=[{"name": "turn_limit", "turns": 9}])
    flags = parse_assignments(["mix.1.env_args.hops=3", "wrappers.0.turns=2"])
    values = inherited_settings.under_run(run, flags)
    assert [(m["env"], m["env_args"]) for m in values["mix"]] == [("a", {}), ("b", {"hops": 3})]
    assert values["wrappers"] == [{"name": "turn_limit", "turns": 2}]
    assert "data" not in values


def test_a_flag_changes_one_entry_of_a_suite():
    Path("suite.toml").write_text('model = "oracle"\n[[envs]]\nenv = "forkgym/Directory-v0"')
    summary = forkgym.evaluate("suite.toml", quiet=True, **parse_assignments(["envs.0.limit=2"]))
    assert summary["runs"][0]["tasks"] == 2


def test_a_spec_makes_a_judge_and_a_user_again():
    judge = {"model": "m", "base_url": "http://localhost:1/v1"}
    env = SimulatedUser(gymnasium.make("forkgym/Directory-v0"), "script")
    again = gymnasium.make(Rubric(env, judge=judge, criteria={"kind": "Kind?"}, weight=2).spec)
    assert (again.weight, again.criteria, type(again.env)) == (2, {"kind": "Kind?"}, SimulatedUser)
