"""Plans that are found with forks of the environment alone."""

import asyncio

import pytest

import forkgym
from forkgym.core.errors import EnvError
from forkgym.core.llm_client.spending import Meter
from forkgym.envs import Directory
from forkgym.envs.driver import Driver
from forkgym.envs.forking import saving
from forkgym.harness.rollout import planner
from forkgym.harness.rollout.planner import Planner


def plan(env, task, turns=30):
    async def run():
        driver = Driver(env)
        await driver.reset(0, forkgym.Task(task))
        try:
            return await Planner(driver, Meter(None)).plan(turns)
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


class Notes(forkgym.ToolEnv):
    """Answer from the notes."""

    calls = 0
    on_call = staticmethod(lambda: None)

    def start(self, task):
        return task["question"]

    @forkgym.tool
    async def read(self, title: str) -> dict[str, str]:
        """Read a note."""
        Notes.calls += 1
        Notes.on_call()
        if title != "Bank of Graz":
            raise LookupError(f"Nothing on {title}.")
        return {"rival": "Lyon Mills", "opened": "12 March 1950"}

    def score(self, answer):
        return float(answer == self.task["answer"])


WHEN = {"question": "When was the famous Bank of Graz opened?", "answer": "12 March 1950"}


def test_a_name_is_copied_whole_and_the_answer_is_the_field_that_the_task_names():
    assert plan(Notes(), WHEN) == [("read", "Bank of Graz"), "12 March 1950"]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("How old is the famous Bank of Graz?", "12 March 1950"),
        ("Which came later, Bank of Graz or Lyon Mills?", "Lyon Mills"),
    ],
)
def test_no_answer_is_found_by_trying_which_is_paid(question, answer):
    assert plan(Notes(), {"question": question, "answer": answer}) == []


class Refund(forkgym.ToolEnv):
    """Approve the refund if the order is under 30 days old."""

    def start(self, task):
        self.is_decided = False
        return "Decide on order A1."

    @forkgym.tool
    def days_since(self, order: str) -> int:
        """An order's age."""
        return self.task["age"]

    @forkgym.tool
    def decide(self, order: str, approve: bool) -> str:
        """Record the decision."""
        if approve != (self.task["age"] < 30):
            raise ValueError("That is against the rules.")
        self.is_decided = True
        return "Recorded"

    def score(self, answer):
        return float(self.is_decided)


@pytest.mark.parametrize("age", [3, 45])
def test_a_decision_that_the_errors_give_away_is_no_plan(age):
    assert plan(Refund(), {"age": age}) == []


class Careless(Notes):
    """Answer from the notes."""

    @forkgym.tool
    def delete(self, title: str) -> str:
        """Delete a note."""
        return "Deleted"


def test_a_plan_has_no_call_that_its_answer_does_not_need():
    task = WHEN | {"question": f"{WHEN['question']} Do not delete the rest."}
    assert all(reply[0] != "delete" for reply in plan(Careless(), task))


def test_a_plan_fits_the_episodes_turns():
    task = next(task for task in Directory(hops=3).load_tasks() if task["hops"] == 3)
    assert [len(plan(Directory(hops=3), task, turns)) for turns in (1, 3, 4)] == [0, 0, 4]


class Endless(Notes):
    """Answer from the notes."""

    @forkgym.tool
    def links(self, title: str) -> str:
        """The notes that a note links to."""
        return f"{title}a {title}b {title}c"


def test_it_holds_few_states_at_once_and_none_at_the_end(monkeypatch):
    held, save, release = [0], saving.save, saving.Saved.release

    async def counted_save(env):
        held.append(held[-1] + 1)
        return await save(env)

    async def counted_release(saved):
        held.append(held[-1] - 1)
        await release(saved)

    monkeypatch.setattr(saving, "save", counted_save)
    monkeypatch.setattr(saving.Saved, "release", counted_release)
    plan(Endless(), WHEN)
    assert len(held) > 100
    assert max(held) <= 16
    assert held[-1] == 0


def test_it_gives_up_in_an_outage(monkeypatch):
    def fail():
        raise EnvError("the service is down")

    monkeypatch.setattr(Notes, "calls", 0)
    monkeypatch.setattr(Notes, "on_call", fail)
    assert (plan(Notes(), WHEN), Notes.calls) == ([], 1)


def test_it_gives_up_at_the_first_slow_call(monkeypatch):
    monkeypatch.setattr(Notes, "calls", 0)
    monkeypatch.setattr(planner, "_SLOW_SECONDS", 0)
    assert (plan(Notes(), WHEN), Notes.calls) == ([], 1)


class Files(forkgym.ToolEnv):
    """Answer from the file system."""

    def start(self, task):
        return "Who is the owner of F28? Do not delete it."

    @forkgym.tool
    def delete(self, file: str) -> dict[str, str]:
        """Delete a file."""
        self.reward(-self.task["penalty"])
        return self.task["after_deleting"]

    @forkgym.tool
    def owner(self, file: str) -> str:
        """A file's owner."""
        if file != "F28":
            raise LookupError("No such file.")
        return "Bob"

    def score(self, answer):
        return float(answer == "Bob")


def test_a_call_whose_result_only_echoes_the_task_is_no_link_of_a_chain():
    task = {"penalty": 0, "after_deleting": {"gone": "F28"}}
    assert all(step[0] != "delete" for step in plan(Files(), task))


@pytest.mark.parametrize(("penalty", "is_planned"), [(0, True), (5, False)])
def test_a_plan_with_a_penalised_call_fails(penalty, is_planned):
    task = {"penalty": penalty, "after_deleting": {"owner": "Bob"}}
    assert bool(plan(Files(), task)) == is_planned


def test_the_tool_that_the_task_names_is_tried_among_fifty():
    class Crowded(Files):
        def _tool_schemas(self):
            *_, owner = super()._tool_schemas()
            others = [{"function": owner["function"] | {"name": f"tool{n}"}} for n in range(49)]
            return [*others, owner]

    assert plan(Crowded(), {}) == [("owner", "F28"), "Bob"]
