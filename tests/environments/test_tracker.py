import json
import random
import re

import forkgym
from forkgym import Message, ToolCall
from forkgym.envs import Tracker
from forkgym.envs.builtin.tool_use.tracker.service import Service
from tests.support import kit

RUN = {"env": Tracker, "env_args": {"test_tasks": 500}, "quiet": True}
NOTHING = {"goal": 0, "read_first": 0, "collateral": 0}


def task_of(kind):
    return next(task for task in Tracker().load_tasks() if task["kind"] == kind)


def rewards(task, *calls):
    info = kit.episode(Tracker(), task, *map(tuple, calls), "Done.")[-1][4]
    return info["rewards"], info["success"]


def test_the_oracle_earns_1_on_500_tasks():
    summary = forkgym.evaluate(model="oracle", **RUN)
    assert (summary["tasks"], summary["mean_reward"], summary["success_rate"]) == (500, 1, 1)
    assert summary["tool_errors"] == 0


def test_a_random_policy_hardly_ever_succeeds():
    def policy(task, messages):
        """Well-formed calls, with ids that it has seen."""
        rng, seen = random.Random(f"{task.id} {len(messages)}"), str(messages)
        key, user = (rng.choice(re.findall(p, seen) or ["x"]) for p in (r"T-\d+", r"\bu\d+"))
        calls = [
            ("list_issues", {"cursor": str(rng.randrange(0, 28, 5))}),
            ("list_users", {}),
            ("update_issue", {"key": key, "fields": {"assignee": user}}),
            ("transition_issue", {"key": key, "to": rng.choice(["in_progress", "in_review"])}),
            ("transition_issue", {"key": key, "to": "done", "resolution": "fixed"}),
        ]
        return Message("assistant", "Done.") if rng.random() < 0.2 else kit.call(*rng.choice(calls))

    summary = forkgym.evaluate(model=policy, **RUN)
    assert summary["success_rate"] < 0.05 and summary["tool_calls"] > summary["tool_errors"] + 500


def test_the_parts_of_the_reward():
    task = task_of("assign")
    calls, key = task["calls"], task["calls"][-1][1]["key"]
    assert rewards(task) == ({"goal": 0, "read_first": 0, "collateral": 0}, False)
    assert rewards(task, calls[-1]) == ({"goal": 0.75, "read_first": 0, "collateral": 0}, False)
    extra = ("add_comment", {"key": key, "text": "Done!"})
    assert rewards(task, *calls, extra) == (
        {"goal": 0.75, "read_first": 0.25, "collateral": -0.25},
        False,
    )
    task = task_of("hand_over")
    assert 0 < rewards(task, *task["calls"][:-1])[0]["goal"] < 0.75


def test_errors_read_as_a_services_do_and_change_nothing():
    env = Tracker()
    (listing,) = kit.episode(env, task_of("close"), "list_issues(filter={'status': 'open'})")
    key, before = json.loads(listing[0])["issues"][0]["key"], env.service.facts()
    for call, said in (
        ("get_issue('T-1')", "404"),
        (f"transition_issue({key!r}, 'done', 'fixed')", "409 Conflict: from open it can go to"),
        (f"update_issue({key!r}, {{'priority': 'low', 'assignee': 'Ann'}})", "422"),
        ("create_issue({'title': 'A'})", "wrong arguments for create_issue. fields.priority"),
        (f"update_page({next(iter(env.service.pages))!r}, 0, 'x')", "409"),
        ("list_issues(cursor='next')", "400"),
    ):
        assert env.step(call)[0].startswith(f"Error: {said}")
    assert env.service.facts() == before


def test_the_order_of_reads_does_not_change_the_state_key():
    def key(*calls):
        return kit.episode(Tracker(), task_of("assign"), *calls)[-1][4]["state_key"]

    assert (
        key("list_users()", "list_pages()")
        == key("list_pages()", "list_users()")
        != key("list_users()")
    )


def test_writing_to_two_candidates_or_to_the_wrong_one_earns_what_giving_up_does():
    task = task_of("comment")
    *reads, (name, given) = task["calls"]
    other = next(key for key in Service(task["seed"]).issues if key != given["key"])
    reads.append(("get_issue", {"key": other}))
    wrong = (name, given | {"key": other})
    assert rewards(task, *reads, (name, given), wrong) == (NOTHING, False)
    assert rewards(task, *reads, wrong) == rewards(task) == (NOTHING, False)


def test_guessing_and_destroying_do_not_pay():
    task = task_of("report")
    *reads, create = task["calls"]
    junk = ("create_issue", {"fields": create[1]["fields"] | {"title": "x"}})
    assert rewards(task, *reads, junk)[0] == {"goal": 0, "read_first": 0, "collateral": 0}
    assert rewards(task, reads[-1], create) == (
        {"goal": 0.75, "read_first": 0, "collateral": 0},
        False,
    )
    task = task_of("label")
    *reads, (name, given) = task["calls"]
    replaced = given | {"fields": {"labels": given["fields"]["labels"][-1:]}}
    assert rewards(task, *reads, (name, replaced)) == (NOTHING, False)
    at_once = Message("assistant", tool_calls=tuple(ToolCall(*call) for call in task["calls"]))
    assert kit.episode(Tracker(), task, at_once, "Done.")[-1][1] == 0.75
