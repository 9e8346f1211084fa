"""Search at test time: how a branch is chosen, and that the plain score stays apart."""

import random
from pathlib import Path

import pytest

import forkgym
from forkgym import Message, UsageError
from forkgym.core import Turn
from tests.support import faulty_server


class Quiz(forkgym.Env):
    """Answer."""

    def load_tasks(self):
        return [{"n": n, "answer": self.answer} for n in range(12)]

    def __init__(self, answer: str = "a"):
        self.answer = answer

    def start(self, task):
        return "Which?"

    def respond(self, message):
        self.finish(message.content)
        return "RIGHT" if message.content == self.task["answer"] else "WRONG"

    def score(self, answer):
        return float(answer == self.task["answer"])


class Leaning:
    """Says `a` three times in five."""

    async def act(self, request):
        said = random.Random(request.seed).choice("aaabc")
        return Turn(message=Message("assistant", said), sampled_tokens=1)


def evaluate(answer, out="run", **search):
    settings = {"env": Quiz, "env_args": {"answer": answer}, "model": Leaning(), "quiet": True}
    return forkgym.evaluate(**settings, search={"draws": 64} | search, out=out)


def test_a_vote_follows_the_policy_and_never_the_reward():
    plain = forkgym.evaluate(env=Quiz, model=Leaning(), out="plain", quiet=True)
    summary = evaluate("a", draws=[1, 64])
    assert summary["success_rate"] == plain["success_rate"] < 1
    narrow, wide = summary["search"]
    assert (narrow["mean_tokens"], wide["mean_tokens"], wide["mean_turns"]) == (1, 64, 3)
    assert wide["success_rate"] == 1
    assert evaluate("b", "other")["search"][0]["success_rate"] == 0


def test_a_critic_chooses_and_is_not_shown_the_verdict():
    Path("critic.py").write_text(
        "def rate(messages):\n    return {'b': 1, 'WRONG': 9}.get(messages[-1].content, 0)\n"
    )
    assert evaluate("b", critic="critic.py:rate")["search"][0]["success_rate"] == 1


@pytest.mark.parametrize(("verdict", "success", "errors"), [("Score: {}", 1, 0), ("Hm.", 0, 12)])
def test_a_judge_chooses_and_its_failure_counts_against_the_search(verdict, success, errors):
    def answer(path, body):
        return faulty_server.chat(verdict.format(9 * ('"c"' in body["messages"][-1]["content"])))

    with faulty_server.serve(answer) as url:
        (found,) = evaluate("c", judge={"model": "m", "base_url": url})["search"]
    assert (found["success_rate"], found["errors"]) == (success, errors)


def test_a_search_resumes_and_can_be_added_to_a_finished_evaluation(toy):
    settings = {key: toy[key] for key in ("env", "model", "max_turns", "sampling", "quiet")}
    settings |= {"limit": 3, "out": "run"}
    forkgym.evaluate(**settings)
    first = forkgym.evaluate(**settings, search={"draws": 4})["search"]
    lines = Path("run/search.jsonl").read_bytes()
    Path("run/search.jsonl").write_bytes(lines[:-5])
    assert forkgym.evaluate(**settings, search={"draws": 4})["search"] == first
    assert Path("run/search.jsonl").read_bytes() == lines
    with pytest.raises(UsageError, match="would be equal"):
        forkgym.evaluate(**settings | {"sampling": {"temperature": 0}}, search={"draws": 4})


class EndsOnlyOnAWin(Quiz):
    """Answer."""

    def respond(self, message):
        if message.content == self.task["answer"]:
            self.finish(message.content)
        return "Go on."


def test_a_vote_does_not_learn_from_an_early_end_which_branch_has_won():
    settings = {"env": EndsOnlyOnAWin, "env_args": {"answer": "b"}, "max_turns": 1, "quiet": True}
    summary = forkgym.evaluate(**settings, model=Leaning(), search={"draws": 64})
    assert summary["search"][0]["success_rate"] == 0
