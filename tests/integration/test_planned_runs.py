"""The planner in whole runs of the default recipe, with a model that never succeeds."""

from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.envs import read_tasks
from forkgym.harness.runs import checkpoints
from tests.support import faulty_server
from tests.support.stored_runs import assert_same_run


class Lockers(forkgym.ToolEnv):
    """Look up the code."""

    def load_tasks(self):
        return [{"locker": f"L{number}", "code": str(7000 + number)} for number in range(64)]

    def start(self, task):
        return f"Open {task['locker']}."

    @forkgym.tool
    def code_of(self, locker: str) -> str:
        """A locker's code."""
        if locker != self.task["locker"]:
            raise LookupError("No such locker.")
        return self.task["code"]

    def score(self, answer):
        return float(answer == self.task["code"])


def train(tiny, out, **settings):
    usual = {"env": Lockers, "model": tiny, "algo": "auto", "steps": 1, "tasks_per_step": 2}
    usual |= {"max_turns": 2, "sampling": {"max_tokens": 32}, "validation": {"tasks": 0}}
    return forkgym.train(**usual | {"quiet": True} | settings, out=out)


def planned(run):
    return [tree.meta.get("planned") for tree in forkgym.read_trees(run)]


def test_a_plan_is_trained_on_but_enters_no_score_and_no_export(tiny, capsys):
    summary = train(tiny, "run", validation={"tasks": 4}, quiet=False)
    shown = " ".join("".join(capsys.readouterr()).split())
    assert "Chose a search with the planner" in shown
    for tree in forkgym.read_trees("run"):
        (plan,) = (episode for episode in tree.episodes() if episode.solved)
        assert [turn.marks["guided"] for turn in plan.turns] == ["plan", "plan"]
        assert all(turn.advantages for turn in plan.turns)
    (row,) = read_tasks("run/metrics.jsonl")
    assert row["success_rate"] == row["mean_reward"] == summary["eval_after"]["success_rate"] == 0
    with pytest.raises(UsageError, match="has no"):
        forkgym.export("run", "sft", "rows.jsonl")


def test_a_run_with_plans_resumes_exactly(tiny):
    train(tiny, "whole", steps=3)
    train(tiny, "parts", steps=2)
    train(tiny, "parts", steps=3)
    assert planned("parts") == [True] * 6
    assert_same_run("whole", "parts")


class Backwards(Lockers):
    """Look up the code, and give it backwards."""

    def score(self, answer):
        return float(answer == self.task["code"] + " backwards")


def test_the_planner_is_given_up_where_it_has_never_succeeded(tiny):
    settings = {"env": Backwards, "tasks_per_step": 8, "sampling": {"max_tokens": 4}}
    train(tiny, "run", **settings, steps=1)
    train(tiny, "run", **settings, steps=3)
    assert planned("run") == [False] * 16 + [None] * 8


class Shared(Lockers):
    """Look up the code."""

    def start(self, task):
        self.tries = Path(f"tries-{id(self)}-{self.np_random.random()}")  # its forks share it
        self.tries.write_text("")
        return super().start(task)

    def score(self, answer):
        self.tries.write_text(self.tries.read_text() + "x")
        return float(len(self.tries.read_text()) > 1)

    @forkgym.tool
    def code_of(self, locker: str) -> str:
        """A locker's code."""
        return "Try 12 or 34"


def test_a_plan_that_fails_from_a_reset_is_not_learnt_and_ends_the_search(tiny):
    train(tiny, "run", env=Shared)
    state = checkpoints.read_state(Path("run/checkpoints/last"))
    assert "luck" in state.parts["growth"]["why_groups"]
    assert not any(turn.advantages for tree in forkgym.read_trees("run") for turn in tree.turns())


def test_the_planner_stops_at_the_first_call_of_a_judge(tiny):
    def judged(out, plan_tries):
        requests = []

        def answer(path, body):
            requests.append(body)
            return faulty_server.chat("No")

        with faulty_server.serve(answer) as url:
            judge = {"model": "judge", "base_url": url}
            rubric = {"name": "rubric", "judge": judge, "criteria": {"kind": "It is kind."}}
            growth = {"search": {"plan_tries": plan_tries}}
            train(tiny, out, wrappers=[rubric], growth=growth, tasks_per_step=1, env=Backwards)
        return len(requests)

    assert judged("with", 512) == judged("without", 0) + 1
