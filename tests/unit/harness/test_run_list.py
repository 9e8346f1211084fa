"""Which runs the viewer finds, and what it says of their states and scores."""

import json
import shutil
import socket
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs import heartbeat
from forkgym.harness.runs.claim import claim
from forkgym.harness.viewer.report import write_report
from forkgym.harness.viewer.runs import discovery
from tests.support import scored_runs
from tests.support.scored_runs import RELEASE, Essay, Quiz, answer, cut_short, quiz


def lines(folder="."):
    return {line["name"]: line for line in answer(folder, "runs")["runs"]}


def stored(kind, to):
    shutil.copytree(RELEASE / kind, to)
    return Path(to)


def edit(path, old, new):
    text = Path(path).read_text()
    assert old in text
    Path(path).write_text(text.replace(old, new))


def claimed(folder):
    return claim(TrainConfig(env="forkgym/Directory-v0", model="m", out=folder), "train")


def test_runs_are_found_once_and_nothing_else_is():
    runs = ["checkpoints/first", "seeds/0", "seeds/0/on-gsm8k", "seeds/0/warm_start"]
    for name in (*runs, "node_modules/x", ".git/x", "venv/x", "seeds/0/checkpoints/x", "../beside"):
        stored("eval", f"a/top/{name}")
    stored("eval", "scratch/far")
    Path("a/top/venv/pyvenv.cfg").touch()
    for name, text in (("site", "title = 'blog'"), ("broken", "= ="), ("music", "[record]\na=1")):
        Path("a/top", name).mkdir()
        Path("a/top", name, "config.toml").write_text(text)
    links = {"again": "seeds/0", "loop": ".", "up": "..", "self": "self", "out": "../../scratch"}
    for name, target in links.items():
        Path("a/top", name).symlink_to(target)
    assert discovery.find_runs(Path("a/top")) == sorted([*runs, "out/far"])
    assert discovery.find_runs(Path("a/top/seeds/0")) == [".", "on-gsm8k", "warm_start"]


def test_a_search_that_stops_early_says_so(monkeypatch):
    for name in ("a", "b/c/d/e"):
        stored("eval", name)
    monkeypatch.setattr(discovery, "MOST_FOLDERS", len(Path.cwd().parents) + 3)
    found = answer(".", "runs")
    assert [line["name"] for line in found["runs"]] == ["a"]
    assert "runs may be missing" in found["notices"][0]


def test_a_run_that_cannot_be_read_is_listed_with_the_cause():
    stored("eval", "whole")
    edit(stored("eval", "newer") / "config.toml", "format = 1", "format = 2")
    (stored("eval", "bad-config") / "config.toml").write_text("= =")
    (stored("eval", "no-config") / "config.toml").unlink()
    (stored("eval", "cut-summary") / "summary.json").write_text("{")
    (stored("train", "odd-summary") / "summary.json").write_text('{"a": 1}')
    found = lines()
    assert found.pop("whole")["state"] == "finished"
    causes = {
        "newer": "newer forkgym",
        "bad-config": "not a run's own config",
        "no-config": "no config.toml",
        "cut-summary": "summary.json is damaged",
        "odd-summary": "KeyError",
    }
    assert {line["state"] for line in found.values()} == {"unreadable"}
    assert [name for name, cause in causes.items() if cause not in found[name]["note"]] == []


def test_a_suite_tells_of_an_evaluation_that_left_no_folder():
    stored("eval", "suite/oracle/Quiz")
    rows = [{"model": model, "env": "Quiz"} for model in ("oracle", "gone")]
    rows[1]["failure"] = "The server does not answer."
    Path("suite/summary.json").write_text(json.dumps({"format": 1, "runs": rows}))
    Path("suite/table.md").touch()
    expected = ["In suite, gone on Quiz failed: The server does not answer."]
    assert answer(".", "runs")["notices"] == expected


def test_the_state_of_runs_that_the_release_stored():
    for name in ("done", "resuming", "died", "synced", "timed", "died/earlier-1"):
        stored("train", name)
    Path("died/summary.json").unlink()
    scored_runs.add_steps("synced", [3])
    edit("timed/summary.json", '"stopped_by": "steps"', '"stopped_by": "time_limit"')
    cut_short(stored("eval", "eval"), trees=1)
    before = {path: path.stat().st_mtime_ns for path in Path("died").rglob("*")}
    with claimed("resuming"):  # its old summary stays until the model has loaded
        found = lines()
    assert {name: (line["state"], line["progress"]["done"]) for name, line in found.items()} == {
        "done": ("finished", 2),
        "resuming": ("running", 2),
        "died": ("stopped", 2),
        "died/earlier-1": ("superseded", 2),
        "synced": ("stopped", 3),
        "timed": ("incomplete", 2),
        "eval": ("stopped", 1),
    }
    assert before == {path: path.stat().st_mtime_ns for path in Path("died").rglob("*")}


def test_a_run_on_another_host_and_a_copy_are_not_called_stopped(monkeypatch):
    (stored("train", "run") / "summary.json").unlink()
    with claimed("run"):
        shutil.copytree("run", "copy")
        beat = Path("run/.heartbeat").read_bytes()
    Path("run/.heartbeat").write_bytes(beat)  # as where the file system does not share its locks
    assert "process has died" in lines()["run"]["note"]
    monkeypatch.setattr(socket, "gethostname", lambda: "the login node")
    assert {name: line["state"] for name, line in lines().items()} == {
        "run": "running",
        "copy": "copied",
    }
    monkeypatch.setattr(heartbeat, "_SECONDS_UNTIL_STALE", 0)
    assert lines()["run"]["state"] == "stopped"


def test_an_evaluation_without_its_planned_tasks_resumes_and_compares():
    for out in ("old", "new"):
        forkgym.evaluate(env=Quiz, model="oracle", out=out, quiet=True)
        cut_short(out, trees=7)
    edit("old/config.toml", "planned_tasks = 30\n", "")
    assert [line["progress"]["planned"] for line in lines().values()] == [30, None]
    for out in ("old", "new"):
        forkgym.evaluate(env=Quiz, model="oracle", out=out, quiet=True)
    edit("old/config.toml", "planned_tasks = 30\n", "")
    assert forkgym.compare("old", "new", quiet=True)["comparisons"][0]["tasks"] == 30


def test_errors_count_against_the_model_in_the_release_too():
    summary = quiz("now", solves=range(20), errors=range(5))
    shutil.copytree("now", "release")
    later = ("with_errors", "mean_reward_with_errors", "lowest_reward", "crashes", "by_tag")
    earlier = {key: value for key, value in summary.items() if key not in later}
    Path("release/summary.json").write_text(json.dumps(earlier))
    now, release = (line["scores"] for line in lines().values())
    counted = summary["with_errors"]["estimates"]
    assert now["success_rate"]["value"] == 0.5 and now["mean_reward"]["value"] == 0.25
    assert now["mean_reward"]["low"] == counted["mean_reward"]["low"]
    assert release["success_rate"] == now["success_rate"]
    assert release["mean_reward"] == {"value": pytest.approx(0.25), "low": None, "high": None}
    assert "pass@2" not in release  # it was stored only without the errors


def test_there_is_no_success_rate_without_a_notion_of_success():
    summary = quiz("essay", env=Essay, stalls=range(0, 30, 3), attempts={"count": 2})
    assert summary["by_tag"]["level"]["0"]["success_rate"] == 0  # all of these were truncated
    quiz("live", env=Essay, stalls=[0, 1])
    cut_short("live", trees=2)
    for run in ("essay", "live"):
        found = answer(run, "scores", run=".")
        assert found["scores"]["mean_reward"] and "success" not in json.dumps(found)

    truncated = {"success_rate": 0.0, "truncated": 6}
    scored_runs.long_training("train", 3, lambda s: truncated if s > 1 else {"success_rate": None})
    Path("train/validation.jsonl").unlink()
    assert [*answer("train", "scores", run=".")["scores"]] == ["mean_reward"]
    metrics = answer("train", "curves", run=".")["metrics"]
    assert "train/mean_reward" in metrics and "success" not in str(metrics)


def test_in_a_mix_only_the_members_with_verdicts_have_a_success_rate():
    Path("tasks.json").write_text(json.dumps(scored_runs.TASKS))
    mix = [
        {"env": f"{scored_runs.__file__}:Quiz", "name": "quiz"},
        {"env": f"{scored_runs.__file__}:Essay", "name": "essay", "data": "tasks.json"},
    ]
    quiz("mix", env=None, mix=mix, stalls=range(0, 30, 3))
    breakdowns = answer("mix", "scores", run=".")["breakdowns"]
    rated = [
        r["name"] for each in breakdowns for r in each["rows"] if "success_rate" in r["scores"]
    ]
    assert rated == ["quiz", "quiz: 0", "quiz: 1", "quiz: 2"]


def test_only_new_rows_are_sent_until_a_resumed_run_has_replaced_some():
    def losses(known=None):
        query = {"version": known["version"], "since": known["rows"]} if known else {}
        return answer("run", "columns", run=".", file="train", names='["loss"]', **query)

    scored_runs.long_training("run", 3, lambda step: {"loss": step})
    first = losses()
    scored_runs.add_steps("run", [4], lambda step: {"loss": float("nan")})
    with Path("run/metrics.jsonl").open("a") as file:
        file.write('{"step": 5, "lo')
    second = losses(first)
    assert (first["columns"]["loss"], second["columns"]["loss"]) == ([1, 2, 3], ["not finite"])
    path = Path("run/metrics.jsonl")
    path.write_text(path.read_text().splitlines(keepends=True)[0])
    scored_runs.add_steps("run", range(2, 6), lambda step: {"loss": -step})
    assert losses(second)["columns"]["loss"] == [1, -2, -3, -4, -5]


def test_a_projects_own_config_does_not_make_its_folder_a_run():
    stored("eval", "runs/a")
    Path("config.toml").write_text('env = "Mine-v0"\n')
    assert not answer(".", "folder")["is_run"]
    assert answer("runs/a", "folder")["is_run"]


def test_files_that_an_editor_has_saved_lose_no_row():
    def shown():
        validations = answer(".", "columns", run="train", file="validation")["columns"]
        line = lines()["train"]
        figures = [line[name] for name in ("step", "scores", "progress")]
        return validations, figures, answer(".", "task_scores", run="eval")["tasks"]

    stored("eval", "eval")
    (stored("train", "train") / "summary.json").unlink()
    expected = shown()
    for path in map(Path, ("eval/scores.jsonl", "train/validation.jsonl", "train/metrics.jsonl")):
        path.write_text(path.read_text().rstrip(), encoding="utf-8-sig", newline="\r\n")
    assert shown() == expected


def test_a_copy_that_was_cut_short_says_what_it_lacks():
    quiz("run", limit=5)
    assert answer(".", "endings", run="run")["problems"] == []
    for path in (Path("run/trees.jsonl"), Path("run/scores.jsonl")):
        path.write_bytes(path.read_bytes()[:-20])
    assert "only 4 of the 5 tasks" in answer(".", "endings", run="run")["problems"][0]
    with pytest.raises(UsageError, match="has 4 of the run's 5 tasks"):
        answer(".", "task_scores", run="run")


def test_a_report_goes_on_past_trees_that_only_another_user_may_read(monkeypatch, caplog):
    stored("train", "runs/mine")
    stored("train", "runs/theirs")
    open_file = Path.open

    def refusing(path, *how, **options):
        if path.match("theirs/trees.jsonl"):
            raise PermissionError(f"Permission denied: {path}")
        return open_file(path, *how, **options)

    monkeypatch.setattr(Path, "open", refusing)
    assert "with 2 of" in write_report("runs", "report.html", 2)
    assert "lacks the episodes of theirs" in caplog.text
