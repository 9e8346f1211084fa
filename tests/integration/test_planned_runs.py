"""The planner in whole runs of the default recipe, with a model that never succeeds."""

import uuid
from typing import Literal

import pytest

import forkgym
from forkgym import UsageError
from forkgym.envs import read_tasks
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


class Cheapest(Lockers):
    """Give the code of the cheaper locker."""

    @forkgym.tool
    def code_of(self, locker: str) -> dict[str, str]:
        """The codes that go with a locker."""
        return {"upper": "11", "lower": "22"}

    def score(self, answer):
        is_upper_cheaper = int(self.task["code"]) % 4
        return float(answer == ("11" if is_upper_cheaper else "22"))


def test_plans_that_are_right_three_times_in_four_are_never_imitated(tiny):
    train(tiny, "run", env=Cheapest, tasks_per_step=4)
    train(tiny, "run", env=Cheapest, tasks_per_step=4, steps=2)
    assert planned("run") == [False] * 4 + [None] * 4
    turns = [turn for tree in forkgym.read_trees("run") for turn in tree.turns()]
    assert "plan" not in {turn.marks.get("guided") for turn in turns}


def test_the_planner_ends_with_the_first_call_of_a_judge(tiny):
    def judged(out, planner):
        requests = []

        def answer(path, body):
            requests.append(body)
            return faulty_server.chat("No")

        with faulty_server.serve(answer) as url:
            judge = {"model": "judge", "base_url": url}
            rubric = {"name": "rubric", "judge": judge, "criteria": {"kind": "It is kind."}}
            train(tiny, out, wrappers=[rubric], growth={"planner": planner})
        return len(requests)

    assert judged("with", True) == judged("without", False) + 1


class Alarms(Lockers):
    """Look up the code, and then reset the alarm."""

    @forkgym.tool
    def reset_alarm(self) -> str:
        """Reset the alarm."""
        self.finish("reset")
        return "Done."

    @forkgym.tool
    def code_of(self, locker: str) -> str:
        """A locker's code."""
        self.has_looked = True
        return self.task["code"]

    def score(self, answer):
        return float(answer == "reset" and hasattr(self, "has_looked"))


def test_a_step_without_a_find_teaches_the_form_and_the_next_one_looks_harder(tiny):
    for steps in (1, 2):
        train(tiny, "run", env=Alarms, steps=steps, sampling={"max_tokens": 64})
    trees = list(forkgym.read_trees("run"))
    assert [any(e.solved for e in tree.episodes()) for tree in trees] == [False, False, True, True]
    assert all(any(turn.advantages for turn in tree.roots) for tree in trees)


def trained_calls(run):
    turns = (turn for tree in forkgym.read_trees(run) for turn in tree.turns() if turn.advantages)
    return [call for turn in turns for call in turn.message.tool_calls]


class Doors(Lockers):
    """Look up the code, and open the door whose number ends it."""

    def start(self, task):
        return f"Open door 1, 2 or 3 for {task['locker']}."

    @forkgym.tool
    def open(self, door: Literal["1", "2", "3"]) -> str:
        """Open a door."""
        self.finish(door)
        return "Open."

    def score(self, answer):
        return float(answer == "3")


def test_made_up_calls_do_not_guess_until_one_is_paid(tiny):
    train(tiny, "run", env=Doors, growth={"planner": False})
    episodes = [episode for tree in forkgym.read_trees("run") for episode in tree.episodes()]
    assert {episode.last.dropped for episode in episodes if episode.solved} == {"a guess"}
    assert {"door": "3"} not in [call.arguments for call in trained_calls("run")]


class Breakable(Lockers):
    """Look up the code."""

    @forkgym.tool
    def smash(self) -> str:
        """Break the locker."""
        self.reward(-5)
        return "Broken."


def test_a_penalised_call_does_not_teach_the_form(tiny):
    train(tiny, "run", env=Breakable, growth={"planner": False})
    assert {call.name for call in trained_calls("run")} == {"code_of"}


def test_an_environment_that_shares_outside_state_is_never_forked(tiny):
    class Shared(Lockers):
        exclusive = True

    train(tiny, "run", env=Shared, growth={"episodes": 2})
    assert read_tasks("run/metrics.jsonl")[0]["forks"] == 0


def test_an_oracle_is_imitated_although_each_result_has_a_new_id(tiny):
    class Receipts(Lockers):
        @forkgym.tool
        def code_of(self, locker: str) -> dict[str, str]:
            """A locker's code."""
            return {"code": self.task["code"], "request": uuid.uuid4().hex}

        @staticmethod
        def oracle(task, messages):
            has_looked = messages[-1].role == "tool"
            return task["code"] if has_looked else f'code_of(locker="{task["locker"]}")'

    train(tiny, "run", env=Receipts, steps=2)
    assert len(trained_calls("run")) == 4
