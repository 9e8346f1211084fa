import csv
import json
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.harness.viewer.report import write_report
from tests.support import kit, scored_runs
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


class Penalised(Sums):
    def score(self, answer):
        return 1.0 if answer == str(self.task["n"]) else -1.0


def with_outage(out, is_right, is_down, **settings):
    def script(task, messages):
        if is_down(task["n"]):
            raise ConnectionError("the server is down")
        return str(task["n"]) if is_right(task["n"]) else "no"

    forkgym.evaluate(**{"env": Penalised, "model": script, "out": out, "quiet": True} | settings)


def rewrite(path, change):
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in change(rows)))


def test_a_lost_episode_earns_the_lowest_reward_of_both_runs(capsys):
    with_outage("a", lambda n: n < 10, lambda n: False)
    with_outage("b", lambda n: n < 10, lambda n: n >= 10)
    (found,) = forkgym.compare("a", "b")["comparisons"]
    reward = found["mean_reward_with_errors"]
    assert (reward["baseline"], reward["run"], found["tasks"]) == (-0.5, -0.5, 40)
    assert "count as failures: 0 and 30" in capsys.readouterr().out


def test_a_gain_on_the_tasks_that_are_left_is_no_gain():
    with_outage("a", lambda n: n >= 15, lambda n: False)
    with_outage("b", lambda n: True, lambda n: n >= 15)
    (found,) = forkgym.compare("a", "b", quiet=True)["comparisons"]
    assert found["success_rate"]["low"] > 0 > found["success_rate_with_errors"]["difference"]
    assert set(found["verdicts"].values()) == {"not clear"} and len(found["lost"]) == 25


def test_the_baselines_outage_is_no_gain():
    with_outage("a", lambda n: True, lambda n: n >= 10)
    with_outage("b", lambda n: True, lambda n: False)
    with_outage("c", lambda n: n < 10, lambda n: False)
    outage, worse = forkgym.compare("b", "a", "c", quiet=True)["comparisons"]
    assert set(worse["verdicts"].values()) == {"lower"}
    (gain,) = forkgym.compare("a", "b", quiet=True)["comparisons"]
    assert {*gain["verdicts"].values(), *outage["verdicts"].values()} == {"not clear"}


def test_crashes_and_what_an_incomplete_run_lacks_count_as_failures():
    with_outage("a", lambda n: n < 20, lambda n: False, samples=2)
    with_outage("b", lambda n: True, lambda n: False, samples=2)
    crashed = {"rewards": [0.0], "successes": [False], "reasons": ["crash"]}
    rewrite("b/scores.jsonl", lambda rows: [*rows[:10], rows[10] | crashed])
    summary = Path("b/summary.json")
    summary.write_text(
        json.dumps(json.loads(summary.read_text()) | {"complete": False, "tasks": 11})
    )
    (found,) = forkgym.compare("a", "b", quiet=True)["comparisons"]
    assert found["success_rate_with_errors"]["run"] == 0.25
    assert (found["mean_reward_with_errors"]["run"], found["errors"]["run"]) == (-0.5, 60)


def test_curves_count_errors_against_the_model(letters):
    forkgym.train(**letters, steps=2, tasks_per_step=1, validation={"every": 1}, out="run")
    old = {"episodes": 4, "errors": 3, "mean_reward": 1.0, "mean_reward_with_errors": None}
    old |= {"success_rate": 1.0, "success_rate_with_errors": 0.25}
    new = old | {"mean_reward_with_errors": 0.25, "lowest_reward": 0.0}
    penalised = {"mean_reward": -0.5, "success_rate": 0.0, "lowest_reward": -1.0}
    rewrite("run/validation.jsonl", lambda r: [r[0] | penalised, r[1] | old, r[2] | new])

    def curve(metric):
        (group,) = forkgym.compare("run", metric=metric, quiet=True)["groups"]
        return [point["mean"] for point in group["points"]]

    assert curve(None) == [0, 0.25, 0.25]
    assert curve("validation/mean_reward") == [-0.5, -0.5, -0.5]


def test_validations_on_other_tasks_are_not_compared(letters):
    for out in "ab":
        forkgym.train(**letters, steps=0, eval_data=[{"prompt": out}], out=out)
    with pytest.raises(UsageError, match="validated on different tasks"):
        forkgym.compare("a", "b")


def test_a_comparison_and_a_report_replace_only_their_own_files():
    scored("a", bool)
    scored("b", bool)
    for name in ("mine.json", "mine.html"):
        Path(name).write_text("{}")
    with pytest.raises(UsageError, match="did not write it"):
        forkgym.compare("a", "b", out="mine.json", quiet=True)
    with pytest.raises(UsageError, match="did not write it"):
        write_report("a", "mine.html", 1)
    for _ in range(2):
        forkgym.compare("a", "b", out="new.json", quiet=True)
        write_report("a", "new.html", 1)
    assert Path("mine.json").read_text() == Path("mine.html").read_text() == "{}"


def test_crashes_give_no_success_rate_to_an_environment_without_one():
    for out in ("a", "b"):
        scored_runs.quiz(out, env=scored_runs.Essay, crashes=[1])
    (found,) = forkgym.compare("a", "b", quiet=True)["comparisons"]
    assert [*found["verdicts"]] == ["mean_reward"]


def test_a_file_of_scores_that_was_cut_short_is_refused():
    scored("a", bool)
    scored("b", bool)
    lines = Path("b/scores.jsonl").read_text().splitlines(keepends=True)
    Path("b/scores.jsonl").write_text("".join(lines[:7]))
    with pytest.raises(UsageError, match="has 7 of the run's 40 tasks"):
        forkgym.compare("a", "b", quiet=True)
