import copy
import gzip
import json
import shutil
import threading
from pathlib import Path

import pytest

import forkgym
from forkgym import EnvError, Message, ToolCall, UsageError
from forkgym.envs import Retail, SimulatedUser
from forkgym.envs.builtin.tool_use.retail.files import Domain
from forkgym.envs.builtin.tool_use.retail.outputs import tells, tells_officially
from forkgym.envs.builtin.tool_use.retail.store import OfficialStore, Store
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
    assert summary["mean_details"]["official_success"] == 1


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
                assert reward == (state == gold) or "user_id" in task  # it also needs a look-up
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


def verdicts(env, task, *replies):
    """Our verdict on an episode, and the official one."""
    info = kit.episode(env, task, *replies)[-1][4]
    return info["success"], info["details"]["official_success"]


def test_doing_nothing_solves_tasks_only_officially(env, tasks):
    transfer = ("transfer_to_human_agents", {"summary": ""})
    for reply in ("Sorry.", transfer):
        found = {task.id: verdicts(env, task, reply) for task in tasks}
        assert not any(ours for ours, _ in found.values())
        solved = [id for id, (_, official) in found.items() if official]
        assert solved == [f"test-{number}" for number in (10, 12, 25, 50, 57, 65, 106)]
    mine, anothers = (("find_user_id_by_email", {"email": tasks[n]["email"]}) for n in (10, 50))
    look = ("get_order_details", {"order_id": "#W7387996"})
    assert verdicts(env, tasks[10], mine, look, transfer) == (True, 1)
    for replies in ([anothers, look, transfer], [mine, transfer], [mine, look, "Sorry."]):
        assert verdicts(env, tasks[10], *replies) == (False, 1)


def test_the_customer_to_identify_is_the_one_in_the_instruction(env):
    for task in filter(lambda task: "user_id" in task, prepare(env)):
        assert task["user_id"].split("_")[0] in task["instruction"].lower(), task.id


def test_the_agent_cannot_give_its_guesses_a_source(env, tasks):
    task = {"instruction": "How many?", "actions": [], "outputs": ["10"]}
    user = {"user_id": "noah_brown_6181"}
    address = env.domain.tables["users"][user["user_id"]]["address"]
    typed = [("modify_user_address", user | address | new) for new in ({"city": "9"}, {})]
    assert verdicts(env, task, *typed, "I see 10.") == (True, 1)
    for calls in (typed, [("calculate", {"expression": "4 + 5"})]):
        assert verdicts(env, task, *calls, "Is it 9?", "Then I see 10.") == (False, 1)


def changed_order(kind, old, new):
    """An order of the free items a, b and c, after some are changed for a, b, c, x, y or z."""
    prices = {"a": 0.0, "b": 0.0, "c": 0.0, "x": 0.1, "y": 0.2, "z": 0.3}
    variants = {
        id: {"item_id": id, "price": price, "options": {}, "available": True}
        for id, price in prices.items()
    }
    items = [variants[id] | {"product_id": "p"} for id in "abc"]
    tables = {
        "products": {"p": {"variants": variants}},
        "users": {"u": {"payment_methods": {"m": {"source": "paypal"}}}},
        "orders": {
            "o": {"user_id": "u", "status": "pending", "items": items, "payment_history": []}
        },
    }
    return kind(Domain(tables, "", "")).change_items("o", [*old], [*new], "m")


@pytest.mark.parametrize(("kind", "has_quirks"), [(Store, False), (OfficialStore, True)])
def test_only_the_official_verdict_has_the_originals_quirks(kind, has_quirks):
    assert (changed_order(kind, "abc", "xyz") != changed_order(kind, "cba", "zyx")) == has_quirks
    ids = "".join(item["item_id"] for item in changed_order(kind, "ab", "bx")["items"])
    assert ids == ("xbc" if has_quirks else "bxc")


def test_a_real_models_recorded_episodes_get_their_verdicts():
    path = kit.shared("data/tau2-bench/simulations/gpt-4.1_retail.json.gz")
    recorded = json.loads(gzip.decompress(path.read_bytes()))
    rows = {row["id"]: row["evaluation_criteria"] for row in recorded["tasks"]}
    for run in recorded["simulations"]:
        talk = run["messages"][1:]  # after the agent's fixed greeting
        lines = [m["content"].replace(STOP, "Bye.") for m in talk if m["role"] == "user"]
        replies = []
        for m in talk:
            if m["role"] == "assistant":
                calls = [ToolCall(c["name"], c["arguments"]) for c in m["tool_calls"] or ()]
                replies.append(Message("assistant", m["content"] or "", tuple(calls)))

        def user(brief, messages, lines=lines):
            return [*lines[:-1], STOP][len(messages) // 2]

        env = Retail(**kit.env_args(ID) | {"user": user})
        row = rows[run["task_id"]]
        task = {"instruction": "?", "actions": row["actions"], "outputs": row["communicate_info"]}
        env.reset(options={"task": task})
        info = next(step[4] for step in map(env.step, replies) if step[2])
        reward, details = run["reward_info"]["reward"], info["details"]
        if run["task_id"] in ("97", "111"):
            reward = 0  # they change an address after the items, which only tau2-bench allows
        assert (info["success"], details["official_success"]) == (reward, reward), run["task_id"]
        assert details["outputs_told"], run["task_id"]


def test_no_recorded_success_of_a_real_model_counts_as_a_guess():
    runs = forkgym.envs.read_tasks(kit.shared("data/tau-bench/airline/gpt-4o-airline.json.gz"))
    told = []
    for run in runs:
        found = ((run["info"]["reward_info"] or {}).get("info") or {}).get("outputs") or {}
        said, known = (
            [m["content"] or "" for m in run["traj"] if m["role"] in roles]
            for roles in (["assistant"], ["system", "tool", "user"])
        )
        assert {output: tells_officially(said, [output]) for output in found} == found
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
