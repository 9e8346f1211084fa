"""Plans that are found with forks of the environment alone."""

import asyncio

import pytest

import forkgym
from forkgym.core.errors import EnvError
from forkgym.core.llm_client.spending import Meter
from forkgym.core.loading import load_object
from forkgym.envs import Directory
from forkgym.envs.driver import Driver
from forkgym.harness.rollout.planner import Planner
from tests.support import kit


def plan(env, task, tries=256, turns=30):
    async def run():
        driver = Driver(env)
        await driver.reset(0, forkgym.Task(task))
        try:
            return await Planner(driver, Meter(None)).plan(tries, turns)
        finally:
            await driver.close()

    return [
        (reply.tool_calls[0].name, *reply.tool_calls[0].arguments.values())
        if reply.tool_calls
        else reply.content
        for reply in asyncio.run(run())
    ]


def test_it_finds_the_look_ups_that_were_asked_for_and_not_a_lucky_short_cut():
    tasks = [*Directory(hops=3, train_tasks=36, test_tasks=1).load_tasks()]
    lucky = [
        t
        for t in tasks
        if t["hops"] > 1 and t["facts"]["team"].get(t["lookups"][0][1]) == t["answer"]
    ]
    assert lucky
    for task in tasks:
        assert plan(Directory(hops=3), task) == [*map(tuple, task["lookups"]), task["answer"]]


def test_it_fills_nested_arguments_from_the_fields_of_earlier_results():
    parcels = load_object(f"{kit.ROOT}/examples/parcels/parcels.py:Parcels")
    task = next(task for task in parcels().load_tasks() if task["kind"] == "standard")
    *looks, ship = plan(parcels(), task)
    assert sorted(looks) == [("address_of", task["customer"]), ("order_of", task["customer"])]
    to = {"street": task["street"], "city": task["city"]}
    assert ship == ("ship", task["order"], {"to": to, "express": False})


class Notes(forkgym.ToolEnv):
    """Answer from the notes."""

    calls = 0
    on_call = staticmethod(lambda: None)

    def start(self, task):
        return task["question"]

    @forkgym.tool
    async def read(self, title: str) -> str:
        """Read a note."""
        Notes.calls += 1
        Notes.on_call()
        if title != "Bank of Graz":
            return f"Nothing on {title}."
        return f"{'Founded long ago. ' * 20}It opened on 12 March 1950, before Lyon Mills did."

    def score(self, answer):
        return float(answer == self.task["answer"])


WHEN = {"question": "When did the famous Bank of Graz open?", "answer": "12 March 1950"}


def test_names_and_dates_are_copied_whole():
    assert plan(Notes(), WHEN) == [("read", "Bank of Graz"), "12 March 1950"]


def test_an_answer_that_stands_in_the_question_is_not_found_by_trying():
    task = {"question": "Which came later, Bank of Graz or Lyon Mills?", "answer": "Lyon Mills"}
    assert plan(Notes(), task) == []


class Quiz(Notes):
    """Choose."""

    @forkgym.tool
    def choose(self, option: str) -> str:
        """Give the answer."""
        self.finish(option)
        return "Done."


def test_nothing_is_planned_where_a_single_call_can_be_right():
    assert plan(Quiz(), {"question": "Is it A, B or C?", "answer": "B"}) == []


@pytest.mark.parametrize(("tries", "turns"), [(12, 30), (256, 1)])
def test_it_keeps_to_its_tries_and_to_the_episodes_turns(monkeypatch, tries, turns):
    monkeypatch.setattr(Notes, "calls", 0)
    assert plan(Notes(), WHEN, tries, turns) == []
    assert 0 < Notes.calls <= 12


def test_it_gives_up_in_an_outage(monkeypatch):
    def fail():
        raise EnvError("the service is down")

    monkeypatch.setattr(Notes, "calls", 0)
    monkeypatch.setattr(Notes, "on_call", fail)
    assert (plan(Notes(), WHEN), Notes.calls) == ([], 1)
