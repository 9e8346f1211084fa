"""The wrapper `rubric` with each task's own criteria."""

import json

import pytest

import forkgym
from forkgym import UsageError
from forkgym.agents.scripted import ScriptedPolicy
from forkgym.algos.parts import Flat
from forkgym.core.criteria import unmet_criteria
from forkgym.envs import Rubric
from tests.support import faulty_server, kit


class Letter(forkgym.Env):
    def start(self, task):
        return "Write."

    def score(self, answer):
        return 0.0


def judge(path, body):
    return faulty_server.chat("YES" if "Met" in body["messages"][0]["content"] else "NO")


def test_each_task_is_paid_the_weighted_share_of_its_own_criteria():
    first = [
        {"criterion": "Met?", "weight": 5},
        {"description": "Missed?", "points": 2},
        "Met too?",
    ]
    with faulty_server.serve(judge) as url:
        env = Rubric(Letter(), judge={"model": "m", "base_url": url}, field="rubric", weight=2)
        for criteria, share in ((first, 6 / 8), (json.dumps(["Met?", "No?", "No?"]), 1 / 3)):
            env.reset(seed=0, options={"task": {"rubric": criteria}})
            info = forkgym.fork(env).step("Dear all")[4]
            assert info["rewards"] == pytest.approx({"score": 0, "rubric": 2 * share})


@pytest.mark.parametrize(
    ("task", "complaint"),
    [
        ({"id": 7}, "the task 7 has only"),
        ({"rubric": []}, "no criterion"),
        ({"rubric": [3]}, "neither a text"),
        ({"rubric": [{"criterion": "Rude?", "weight": -1}]}, "must be a positive number"),
        ({"rubric": [{"criterion": "Kind?", "wieght": 3}]}, "'wieght' is not read"),
    ],
)
def test_criteria_that_cannot_be_read_are_refused(task, complaint):
    with pytest.raises(UsageError, match=complaint):
        kit.episode(Rubric(Letter(), judge={"model": "m"}, field="rubric"), task)


@pytest.mark.parametrize("given", [{}, {"field": "rubric", "criteria": {"kind": "Kind?"}}])
def test_a_rubric_takes_one_source_of_criteria(given):
    with pytest.raises(UsageError, match="either criteria or field"):
        Rubric(Letter(), judge={"model": "m"}, **given)


class Unsigned(Letter):
    def score(self, answer):
        self.add_details(unmet_criteria=["Signed?"])
        return 0.0


def test_a_rubric_keeps_the_environments_own_unmet_criteria():
    with faulty_server.serve(judge) as url:
        settings = {"judge": {"model": "m", "base_url": url}, "criteria": {"kind": "Kind?"}}
        policy = ScriptedPolicy(lambda task, messages: "Dear all")
        (tree,) = kit.grow(Flat(episodes=1), lambda: Rubric(Unsigned(), **settings), policy)
    assert unmet_criteria(tree.scored()[0]) == ["Signed?", "Kind?"]
