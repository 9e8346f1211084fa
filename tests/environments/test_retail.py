import copy
import shutil
import threading
from pathlib import Path

import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import Retail, SimulatedUser
from forkgym.envs.builtin.tool_use.retail.outputs import tells
from forkgym.envs.env import prepare
from forkgym.envs.wrappers.simulated_user import STOP
from tests.support import faulty_server, kit
from tests.support.envs import Counter

ID = "forkgym/Retail-v0"


@pytest.fixture(scope="module")
def env():
    return Retail(**kit.env_args(ID))


@pytest.fixture(scope="module")
def tasks(env):
    return [task for task in prepare(env) if task.split == "test"]


def played(env, task, actions, said=None):
    """The reward, and the database's changes."""
    calls = [(a["name"], a["kwargs"]) for a in actions if not a["name"].startswith("transfer")]
    said = " and ".join(task["outputs"]) if said is None else said
    reward = kit.episode(env, task, "think('')", *calls, said)[-1][1]
    return reward, copy.deepcopy(env.store.changes())


def test_the_gold_actions_earn_1_on_every_test_task():
    summary = forkgym.evaluate(env=ID, env_args=kit.env_args(ID), model="oracle", quiet=True)
    assert (summary["tasks"], summary["errors"], summary["mean_reward"]) == (115, 0, 1)


def test_dropping_or_adding_a_write_that_changes_the_state_earns_0(env, tasks):
    address = dict.fromkeys(("address1", "address2", "city", "state", "country", "zip"), "x")
    extra = {"name": "modify_user_address", "kwargs": address | {"user_id": "noah_brown_6181"}}
    mattered = 0
    for task in tasks:
        actions = task["actions"]
        _, gold = played(env, task, actions)
        assert played(env, task, [*actions, extra])[0] == 0
        for index, action in enumerate(actions):
            if action["name"].startswith(("cancel", "modify", "return", "exchange")):
                reward, state = played(env, task, actions[:index] + actions[index + 1 :])
                assert reward == (state == gold)
                mattered += state != gold
    assert mattered > 160


def test_an_output_must_be_told_whole(env, tasks):
    task = next(task for task in tasks if task["outputs"] == ["10"])
    replies = ("There are **10.00**.", "There are 110.", "It is 10.5", "")
    assert [played(env, task, task["actions"], said)[0] for said in replies] == [1, 0, 0, 0]


def test_money_moves_and_a_fork_copies_only_what_changed(env, tasks):
    tables = env.domain.tables
    order = next(
        o
        for o in tables["orders"].values()
        if o["status"] == "pending" and "gift" in o["payment_history"][0]["payment_method_id"]
    )
    (paid,), user = order["payment_history"], order["user_id"]

    def balance(of):
        return of.get_user_details(user)["payment_methods"][paid["payment_method_id"]]["balance"]

    env.reset(options={"task": tasks[0]})
    before, fork = balance(env), forkgym.fork(env)
    cancel = f"cancel_pending_order({order['order_id']!r}, 'no longer needed')"
    assert "cancelled" in fork.step(cancel)[0] and fork.step(cancel)[0].startswith("Error")
    assert (balance(fork), balance(env)) == (round(before + paid["amount"], 2), before)
    assert fork.domain.tables is tables and order["status"] == "pending"


def test_the_authors_python_file_of_tasks_is_read_and_not_run():
    shutil.copytree(
        kit.shared("data/tau-bench/retail"), "r", ignore=shutil.ignore_patterns("tasks*")
    )
    Path("r").chmod(0o755)
    Path("r/tasks_test.py").write_text(
        "import nowhere\nTASKS = [Task(instruction='Hi', outputs=['1'], "
        "actions=[Action(name='think', kwargs={'thought': ''})])]"
    )
    (task,) = prepare(Retail(folder="r", user="script"))
    assert (task.id, task["outputs"], task["actions"][0]["name"]) == ("test-0", ["1"], "think")
    with pytest.raises(UsageError, match=r"has no users\.json"):
        Retail(folder=".", user="script")


def test_an_endpoint_plays_the_user_and_its_failure_is_an_error(tasks):
    replies = [
        faulty_server.chat(text)
        for text in ("<think>Hm</think>Hello", "No ###STOP### yet.</think>Bo")
    ] + [(500, "down")]
    asked = []

    def answer(path, body):
        asked.append(body["messages"])
        return replies.pop(0)

    with faulty_server.serve(answer) as url:
        env = Retail(**kit.env_args(ID) | {"user": {"model": "m", "base_url": url, "retries": 0}})
        first, info = env.reset(options={"task": tasks[0]})
        assert (first, env.step("Your name?")[0]) == ("Hello", "Bo")
        with pytest.raises(EnvError, match="answered 500"):
            env.step("And?")
    assert tasks[0]["instruction"] in asked[0][0]["content"]
    assert tasks[0]["instruction"] not in str(info)
    assert [(m["role"], m["content"]) for m in asked[1][2:]] == [
        ("assistant", "Hello"),
        ("user", "Your name?"),
    ]


def test_the_wrapper_puts_a_user_before_any_environment():
    def user(brief, messages):
        return ["Count to 3.", "Go on.", STOP][len(messages) // 2]

    env = SimulatedUser(Counter(), user)
    assert env.reset(seed=0, options={"task": {}})[1]["messages"][-1]["content"] == "Count to 3."
    assert env.step("Shall I?")[:3] == ("Go on.", 0, False)
    env.step("add(amount=3)")
    fork = forkgym.fork(env)
    assert (env.step("3")[4]["success"], fork.step("4")[4]["success"]) == (True, False)


def test_a_list_of_guesses_tells_nothing(env, tasks):
    task = next(task for task in tasks if task["outputs"] == ["10"])
    replies = ("98765, 10 or 98766", "98765\n10", "10", "Sure, there are 10, madam.")
    assert [played(env, task, task["actions"], said)[0] for said in replies] == [0, 0, 1, 1]
    rows = [task for task in tasks if task["outputs"]][:6]
    assert forkgym.check(ID, env_args=kit.env_args(ID), data=rows, quiet=True).passed


def test_no_recorded_success_of_a_real_model_counts_as_a_guess():
    runs = forkgym.envs.read_tasks(kit.shared("data/tau-bench/airline/gpt-4o-airline.json.gz"))
    told = []
    for run in runs:
        found = ((run["info"]["reward_info"] or {}).get("info") or {}).get("outputs") or {}
        said, known = (
            [m["content"] or "" for m in run["traj"] if m["role"] in roles]
            for roles in (["assistant"], ["tool", "user"])
        )
        told += [tells(said, [output], known) for output, is_found in found.items() if is_found]
    assert told and all(told), told


def test_the_user_leaves_a_replays_randomness_alone():
    class Dice(forkgym.ToolEnv):
        fork_mode = "replay"

        def start(self, task):
            return "Roll."

        @forkgym.tool
        def roll(self) -> int:
            return int(self.np_random.integers(10**9))

    env = SimulatedUser(Dice(), "script")
    kit.episode(env, {}, "Now?", "roll()")
    assert forkgym.fork(env).step("roll()")[0] == env.step("roll()")[0]


def test_a_user_function_that_hangs_is_an_error(tasks, monkeypatch):
    def user(brief, messages):
        return threading.Event().wait(30) if messages else "Hello"

    env = Retail(**kit.env_args(ID) | {"user": user})
    env.reset(options={"task": tasks[0]})
    monkeypatch.setattr("forkgym.envs.wrappers.simulated_user.DEADLINE", 0.1)
    with pytest.raises(EnvError, match="user failed: it took more than"):
        env.step("Well?")
