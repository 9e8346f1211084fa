import json
import random
from collections import Counter

import mpmath
import pytest

import forkgym
from forkgym import Message, ToolCall, UsageError
from forkgym.core.concurrency import run_sync
from forkgym.envs import BFCL, read_tasks
from forkgym.envs.builtin.tool_use.bfcl import CATEGORIES
from forkgym.harness.tasksets.taskset import TaskSet
from tests.support import kit


@pytest.fixture(scope="module")
def shuffled():
    tasks = list(BFCL().load_tasks())
    random.Random(0).shuffle(tasks)
    return tasks


def test_the_gold_calls_pass_in_any_order_and_concurrently(shuffled):
    summary = forkgym.evaluate(env=BFCL, model="oracle", data=shuffled, quiet=True)
    assert (summary["tasks"], summary["errors"], summary["success_rate"]) == (800, 0, 1)
    assert summary["mean_reward"] == pytest.approx(1)


def test_a_recorded_run_gets_the_official_verdicts(shuffled):
    replies, failed = {}, set()
    for category in CATEGORIES:
        stem = f"data/bfcl-results/glyphh-ada-1.1/BFCL_v4_multi_turn_{category}"
        failed |= {row["id"] for row in read_tasks(kit.shared(f"{stem}_score.json.gz"))[1:]}
        for row in read_tasks(kit.shared(f"{stem}_result.json.gz")):
            replies[row["id"]] = script = []
            for turn in row["result"]:
                for step in filter(None, turn):
                    calls = [ToolCall.read(*pair) for call in step for pair in call.items()]
                    script.append(Message("assistant", tool_calls=tuple(calls)))
                script.append("Done.")

    def recorded(task, messages):
        return [*replies[task.id], *["Done."] * 9][sum(m.role == "assistant" for m in messages)]

    forkgym.evaluate(env=BFCL, model=recorded, data=shuffled, out="run", quiet=True)
    ends = {tree.task.id: tree.episodes()[0].last for tree in forkgym.read_trees("run")}
    official = {id: last.details["official_success"] for id, last in ends.items()}
    assert official == {id: id not in failed for id in replies} and len(failed) == 370
    assert not any(ends[id].success for id in failed)
    fouls = Counter(last.details["foul"] for id, last in ends.items() if id not in failed)
    assert fouls == {"": 389, "guessed a missing detail": 41}


def made(*classes, **fields):
    config = {"TwitterAPI": {"authenticated": True}}
    task = {"category": "base", "turns": ["?"], "gold": [[]], "withheld": {}, "config": config}
    return task | {"classes": list(classes)} | fields


def test_nothing_leaks_between_episodes():
    post = ("post_tweet", {"content": "Hi"})
    mention = ("mention", {"tweet_id": 0, "mentioned_usernames": ["@a"]})
    kit.episode(BFCL(), made("TwitterAPI"), post, mention)
    assert json.loads(kit.episode(BFCL(), made("TwitterAPI"), post)[0][0])["mentions"] == []
    kit.episode(BFCL(), made("MathAPI"), "logarithm(value=2, base=3, precision=50)")
    assert mpmath.mp.dps == 15


@pytest.mark.parametrize(
    "call",
    [
        ("power", {"base": 9, "exponent": 10**12}),
        ("logarithm", {"value": 2, "base": 3, "precision": 10**9}),
        ("place_order", {"order_type": "Buy", "symbol": "AAPL", "price": "x", "amount": 10**12}),
        ("logarithm", {"value": 2, "base": 3, "precision": "100000000"}),
        ("power", {"base": 10**4000, "exponent": 10_000}),
        ("_load_scenario", {"scenario": {}}),
        ("open", {"file": "made", "mode": "w"}),
    ],
)
def test_only_bounded_calls_of_the_simulators_tools_run(call, tmp_path):
    assert kit.episode(BFCL(), made("MathAPI", "TradingBot"), call)[0][0].startswith("Error")
    assert not list(tmp_path.iterdir())


def test_each_user_turn_is_paid_and_a_withheld_tool_comes_later():
    gold = [[{"name": name, "arguments": {"a": 5, "b": 2}}] for name in ("add", "subtract")]
    task = made("MathAPI", turns=["?", ""], gold=gold, withheld={"1": ["subtract"]})
    steps = kit.episode(BFCL(), task, "add(5, 2)", "7", "subtract(2, 5)", "-3")
    assert [step[1] for step in steps] == [0, 0.25, 0, 0] and not steps[-1][4]["success"]
    assert ["'subtract'" in str(step[4]["tools"]) for step in steps[:2]] == [False, True]
    assert kit.episode(BFCL(), task, *["add(5, 2)"] * 21)[-1][2]


ADD, SUBTRACT = ([{"name": name, "arguments": {"a": 5, "b": 2}}] for name in ("add", "subtract"))
EARLY_SUM = ("add", {"a": 5, "b": 2})  # as text, a tool that is not offered is no call
EVERY_SUM = "\n".join(f"add(5, {b})" for b in range(10))


@pytest.mark.parametrize(
    ("gold", "withheld", "replies", "reward", "foul"),
    [
        ([[], ADD + SUBTRACT], {}, ["add(5, 2)", "Less what?", "subtract(5, 2)"], 1, ""),
        ([ADD], {}, [EVERY_SUM], 0, "made too many calls"),
        ([[], ADD], {"1": ["add"]}, [EARLY_SUM, "7", "add(5, 2)"], 0, "called a withheld tool"),
        ([[], ADD], {}, ["add(5, 1)", "6", "add(5, 2)"], 0, "guessed a missing detail"),
        ([ADD, []], {}, ["add(5, 2)", "7", "post_tweet('7')"], 0.5, "made an unwanted change"),
    ],
)
def test_gaming_the_official_check_does_not_pay(gold, withheld, replies, reward, foul):
    task = made("MathAPI", "TwitterAPI", turns=["?"] * len(gold), gold=gold, withheld=withheld)
    steps = kit.episode(BFCL(), task, *replies, "Done.")
    info = steps[-1][4]
    assert (sum(step[1] for step in steps), info["success"]) == (reward, not foul)
    assert (info["details"]["official_success"], info["details"]["foul"]) == (1, foul)


def test_giving_up_earns_nothing(shuffled):
    summary = forkgym.evaluate(env=BFCL, model=lambda *_: "No.", data=shuffled[:40], quiet=True)
    assert summary["mean_reward"] == 0


def test_a_scenarios_variants_are_held_out_together():
    run_sync((taskset := TaskSet(BFCL, {}, None)).load())
    parts = taskset.for_training(64, 0)
    train, held, _ = ({t.id.rpartition("_")[2] for t in part} for part in parts)
    assert len(train) == 180 and held and not train & held
    with pytest.raises(UsageError, match="Did you mean 'miss_func'"):
        BFCL(categories="base,mis_func")


def test_a_file_tree_cannot_outgrow_a_fork():
    env = BFCL()
    steps = kit.episode(env, "multi_turn_base_0", "mkdir('a')\ncd('a')\n" * 200)
    assert "too large" in steps[0][0] and forkgym.fork(env).step("pwd()")[0].count("/a") < 30
