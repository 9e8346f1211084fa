import csv
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from tests.support import kit
from tests.support.envs import Counter, Sums


def scored(out, is_right, **settings):
    def script(task, messages):
        return str(task["n"]) if is_right(task["n"]) else "no"

    return forkgym.evaluate(**{"env": Sums, "model": script, "out": out, "quiet": True} | settings)


def test_differences_are_paired_on_the_common_tasks():
    scored("a", lambda n: n < 10 or n == 29, limit=30)
    scored("b", lambda n: n < 20, shuffle=True, max_turns=3)
    (found,) = forkgym.compare("a", "b", quiet=True)["comparisons"]
    assert (found["tasks"], found["left_out"]["only_in_run"]) == (30, 10)
    assert [task["id"] for task in found["lost"]] == ["t29"] and len(found["gained"]) == 10
    rate = found["success_rate"]
    assert rate["difference"] == pytest.approx(0.3) and 0 < rate["low"] < 0.3 < rate["high"] < 0.6
    said = kit.cli("compare", "a", "b").stdout
    assert "+0.300 [" in said and "Lost on 1: t29" in said and "max_turns is 16 and 3" in said


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"data": [{"id": "t1", "n": 99}]}, "the task t1 has other content"),
        ({"data": [{"id": "new", "n": 99}]}, "no task in common"),
        ({"env": Counter, "data": [{"n": 1}]}, "env is"),
        ({"wrappers": [{"name": "call_cost", "cost": 1}]}, "wrappers.0.cost is None and 1"),
    ],
)
def test_runs_on_other_data_are_refused(settings, why):
    scored("a", bool, limit=2)
    scored("b", bool, limit=2, **settings)
    with pytest.raises(UsageError, match=why):
        forkgym.compare("a", "b")


def test_a_sample_is_seeded_and_scores_are_broken_down_by_tag():
    def ids(out, **settings):
        scored(out, bool, shuffle=True, **settings)
        return [tree.task.id for tree in forkgym.read_trees(out)]

    assert ids("a", limit=5) == ids("b", limit=9)[:5] != ids("c", limit=5, seed=1)
    by_tag = scored("d", lambda n: n % 2)["by_tag"]
    assert {name: own["success_rate"] for name, own in by_tag.pop("level").items()} == {
        "0": 0,
        "1": 1,
    }
    assert not by_tag and scored("e", bool, by="tags")["by_tag"]["tags"]["any"]["tasks"] == 40
    with pytest.raises(UsageError, match="'levle' has 0 values"):
        scored("f", bool, by="levle")


def test_training_runs_are_grouped_by_all_but_their_seed(letters):
    runs = {f"{algo}{seed}": (algo, seed) for algo in ("grpo", "rloo") for seed in (0, 1)}
    for out, (algo, seed) in runs.items():
        forkgym.train(**letters, algo=algo, seed=seed, steps=2, validation={"tasks": 0}, out=out)
    paths = ["c.csv", "c.png", "c.pdf"]
    found = forkgym.compare(*runs, metric="train/mean_reward", out=paths, quiet=True)
    assert [(g["name"], len(g["runs"])) for g in found["groups"]] == [
        ("algo=grpo", 2),
        ("algo=rloo", 2),
    ]
    rewards = [
        forkgym.envs.read_tasks(f"grpo{seed}/metrics.jsonl")[1]["mean_reward"] for seed in (0, 1)
    ]
    row = list(csv.reader(Path("c.csv").read_text().splitlines()))[2]
    assert [*map(float, row[2:])] == pytest.approx([2, sum(rewards) / 2, *sorted(rewards)])
    assert [Path(path).read_bytes()[1:4] for path in paths[1:]] == [b"PNG", b"PDF"]
    assert forkgym.compare(*runs, x="tokens", quiet=True)["groups"][0]["points"][-1]["x"] > 100
    forkgym.train(**letters, data=[{"prompt": n} for n in "abc"], steps=1, out="other")
    with pytest.raises(UsageError, match="on different data"):
        forkgym.compare("grpo0", "other")


def test_errors_cannot_pass_for_a_gain():
    replies = iter(["0", "no", "0", "no", "0", None, "0", None])

    def script(task, messages):
        return next(replies).strip()  # which fails on None

    for out in "ab":
        settings = {"data": [{"n": 0}], "samples": 4, "out": out, "quiet": True}
        forkgym.evaluate(env=Sums, model=script, **settings)
    (found,) = forkgym.compare("a", "b", quiet=True)["comparisons"]
    assert (found["success_rate"]["difference"], found["errors"]["run"]) == (0.5, 2)
    assert found["success_rate_with_errors"]["difference"] == 0


def test_problems_that_are_drawn_from_the_seed_differ_by_it():
    for seed in (1, 2):
        forkgym.evaluate(env=Counter, model=lambda *_: "3", limit=2, seed=seed, out=f"s{seed}")
    with pytest.raises(UsageError, match="on different data"):
        forkgym.compare("s1", "s2")
