import json
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.core.concurrency import run_sync
from forkgym.core.errors import ForkgymError
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.tasksets.mix import Mix
from tests.support import faulty_server, kit, scored_runs

DIRECTORY = {"env": "forkgym/Directory-v0", "weight": 3, "env_args": {"test_tasks": 3}}
LETTERS = {"env": f"{kit.ENVS}:Letters"}


@kit.SANDBOX
def test_each_member_is_played_by_its_own_environment_and_reported_apart():
    Path("sub").mkdir()
    Path("sub/t.csv").write_text("Frage,answer\n1+1?,2\n")
    Path("sub/c.toml").write_text(
        '[[mix]]\nenv = "forkgym/Math-v0"\ndata = "t.csv"\ncolumns.question = "Frage"\n'
        'wrappers = [{name = "call_cost", cost = 0.25}]\n[[mix]]\nenv = "forkgym/Tracker-v0"\n'
    )
    summary = forkgym.evaluate("sub/c.toml", model="oracle", limit=7, out="run", quiet=True)
    found = {name: (own["tasks"], own["mean_reward"]) for name, own in summary["by_env"].items()}
    assert found == {"Math": (1, 0.75), "Tracker": (7, 1)}
    assert "max_turns = 30" in Path("run/config.toml").read_text()


def test_training_follows_the_weights_resumes_and_is_evaluated_on_other_tasks(tiny):
    run = {"mix": [DIRECTORY, LETTERS], "model": tiny, "tasks_per_step": 2, "quiet": True}
    run |= {"sampling": {"max_tokens": 2}, "validation": {"tasks": 4}, "growth": {"name": "tree"}}
    forkgym.train(**run, steps=4, out="whole")
    forkgym.train(**run, steps=1, out="parts")
    summary = forkgym.train(**run, steps=4, out="parts")
    whole, parts = ([t.task for t in forkgym.read_trees(out)] for out in ("whole", "parts"))
    assert whole == parts and len(set(map(json.dumps, whole))) == 8
    assert sorted(task["_env"] for task in whole) == ["Directory"] * 6 + ["Letters"] * 2
    assert all("by_env" in row for row in read_tasks("parts/metrics.jsonl"))
    again = forkgym.evaluate(model="parts", data="parts/validation_tasks.jsonl", quiet=True)
    assert again["by_env"] == summary["eval_after"]["by_env"] and again["tasks_trained_on"] == 0
    held = forkgym.evaluate(model="parts", quiet=True)
    counts = {name: own["tasks"] for name, own in held["by_env"].items()}
    assert counts == {"Directory": 3, "Letters": 2}
    assert (held["tasks_trained_on"], held["tasks_validated_on"]) == (0, 0)
    more = forkgym.evaluate(model="parts", mix=[*run["mix"], LETTERS | {"name": "c"}], limit=1)
    assert [*more["by_env"]] == ["Directory", "Letters", "c"]
    with pytest.raises(UsageError, match="other settings"):
        forkgym.train(**run | {"mix": [DIRECTORY | {"weight": 1}, LETTERS]}, steps=4, out="parts")


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mix": [DIRECTORY, DIRECTORY]}, "Give each a name"),
        ({"mix": [DIRECTORY], "env": "forkgym/Math-v0"}, "in each member's table"),
        ({"mix": [DIRECTORY], "data": [{"question": "?"}]}, "in each member's own table"),
        ({"mix": [DIRECTORY | {"weight": 0}]}, "mix.0.weight"),
        ({"mix": [DIRECTORY | {"data": "none.csv"}]}, "In Directory: Cannot read"),
        ({"mix": [LETTERS]}, "Letters has no `oracle`"),
    ],
)
def test_a_wrong_mix_is_named(settings, message):
    with pytest.raises(UsageError, match=message):
        forkgym.evaluate(**settings, model="oracle", quiet=True)


@kit.SANDBOX
def test_what_one_member_holds_out_no_other_trains_on():
    rows = [json.dumps({"question": f"{n}+1?", "answer": n + 1}) for n in range(20)]
    Path("all.jsonl").write_text("\n".join(rows))
    Path("held.jsonl").write_text("\n".join(rows[:5]))
    member = {"env": "forkgym/Math-v0", "data": "all.jsonl"}
    mix = [member | {"name": "a", "eval_data": "held.jsonl"}, member]
    taskset = Mix(resolve.train_config(None, {"mix": mix, "model": "m"})[0], None)
    run_sync(taskset.load())
    train, held, _ = ({t["question"] for t in tasks} for tasks in taskset.for_training(4, 0))
    assert len(train) >= 13 and not train & (held | {f"{n}+1?" for n in range(5)})


def test_a_member_with_nothing_but_errors_does_not_pass_unnoticed():
    with faulty_server.serve(lambda path, body: (500, "down")) as url:
        judge = {"model": "m", "base_url": url, "retries": 0}
        rubric = {"name": "rubric", "judge": judge, "criteria": {"a": "?"}}
        mix = [DIRECTORY, DIRECTORY | {"name": "judged", "wrappers": [rubric]}]
        with pytest.raises(ForkgymError, match="In judged: All 2 episodes ended in an error"):
            forkgym.evaluate(mix=mix, model="oracle", limit=2, quiet=True)


def test_a_member_without_verdicts_does_not_lower_a_rate_of_the_whole():
    Path("tasks.jsonl").write_text('{"id": "theme"}\n')
    mix = [
        {"env": f"{scored_runs.__file__}:Quiz", "name": "quiz"},
        {"env": f"{scored_runs.__file__}:Essay", "name": "essay", "data": "tasks.jsonl"},
    ]
    for out in ("a", "b"):
        summary = forkgym.evaluate(mix=mix, model=lambda task, messages: "0", out=out, quiet=True)
    assert summary["by_env"]["quiz"]["success_rate"] > 0
    assert summary["success_rate"] is summary["success_rate_with_errors"] is None
    (compared,) = forkgym.compare("a", "b", quiet=True)["comparisons"]
    assert "mean_reward" in compared and "success_rate" not in compared
