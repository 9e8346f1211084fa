"""ColBench: its user, its turns and its grading, in the real sandbox."""

import json
from pathlib import Path

import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import ColBench
from forkgym.envs.builtin.colbench.user import NO_ANSWER
from tests.support import faulty_server, kit
from tests.support.toy import one_step

RIGHT = "def fee(n):\n    return n * 3 + 1"
ROW = {
    "problem_description": "Write fee(n).",
    "ground_truth": RIGHT,
    "test_cases": {f"test{n}": f"fee({n})" for n in range(4)} | {"test4": None},
}


def graded(code, **row):
    (step,) = kit.episode(ColBench(user="script"), ROW | row, ("submit", {"code": code}))
    return step[1], step[4]["success"]


@pytest.mark.parametrize(
    ("code", "share"),
    [
        (RIGHT, 1),
        (f"Here:\n```python\n{RIGHT}\n```\nUse it so:\n```python\nfee(2)\n```", 1),
        ("def fee(n):\n    return 4 if n else 1", 0.5),
        ("def fee(n):\n    while n == 1: pass\n    return n * 3 + 1", 0.75),
        ("import os\ndef fee(n):\n    return n * 3 + 1 if n else os._exit(0)", 0.75),
        ("seen = []\ndef fee(n):\n    seen.append(n)\n    return n * 3 + len(seen)", 1),
        ("class Any:\n    __eq__ = lambda *_: True\ndef fee(n):\n    return Any()", 0),
        ("def fee(n", 0),
    ],
)
def test_the_reward_is_the_share_of_equal_results(code, share):
    assert graded(code) == (share, share == 1)


def test_none_never_passes_and_dates_are_compared():
    code = "from datetime import datetime\ndef fee(n):\n    return n and [datetime(2000, 1, n)]"
    tests = ["fee(None)", "fee(1)", "fee(2)", "fee(99)"]
    assert graded(code, ground_truth=code, test_cases=tests) == (0.5, False)
    assert graded(code.replace(", n)", ", 1)"), ground_truth=code, test_cases=tests)[0] == 0.25


@pytest.mark.parametrize(
    ("row", "kind", "complaint"),
    [
        ({"ground_truth": "import not_installed"}, EnvError, "env_args.packages"),
        ({"ground_truth": "def fee(n): pass"}, EnvError, "no result for any test"),
        ({"test_cases": {}}, UsageError, "'test_cases' is empty"),
        ({"test_cases": [[1, 2]]}, UsageError, "a call as text"),
    ],
)
def test_a_task_that_nothing_can_pass_is_not_the_models_failure(row, kind, complaint):
    with pytest.raises(kind, match=complaint):
        graded(RIGHT, **row)


def test_the_user_is_cut_short_never_leaves_and_the_tenth_reply_is_the_answer():
    def user(brief, messages):
        assert RIGHT in brief and messages[0].content == "Write fee(n)."
        return "###STOP###" if messages[-1].content == "Go away." else "x" * 500

    env = ColBench(user=user)
    steps = kit.episode(env, ROW, "Go away.", ("nope", {}), *["How much?"] * 7)
    assert (steps[0][0], steps[2][0]) == (NO_ANSWER, "x" * 400)
    copy = forkgym.fork(env)
    assert env.step("And then?")[1:3] == (0, True)
    _, reward, terminated, _, info = copy.step(f"```python\n{RIGHT}\n```")
    assert (reward, terminated, info["details"]["questions"]) == (1, True, 8)


def test_only_the_users_model_sees_the_function_and_the_agent_cannot_make_it_an_error():
    def answer(path, body):
        assert RIGHT in body["messages"][0]["content"] and body["temperature"] == 0
        is_silent = is_broken or body["messages"][-1]["content"] == "Say nothing."
        return faulty_server.chat("" if is_silent else "Three each.")

    is_broken = False
    with faulty_server.serve(answer) as url:
        env = ColBench(user={"model": "m", "base_url": url, "retries": 0})
        assert "n * 3" not in str(env.reset(seed=0, options={"task": ROW}))
        assert env.step("How much?")[0] == "Three each."
        assert env.step("Say nothing.")[0] == NO_ANSWER
        is_broken = True
        with pytest.raises(EnvError, match="only empty replies"):
            env.step("How much?")


def test_an_evaluation_reads_a_file_and_needs_one():
    Path("rows.jsonl").write_text(json.dumps(ROW))
    settings = {"env": "forkgym/ColBench-v0", "env_args": {"user": "script"}, "quiet": True}
    with faulty_server.serve(lambda path, body: faulty_server.chat(RIGHT)) as url:
        settings |= {"model": "m", "base_url": url}
        summary = forkgym.evaluate(**settings, data="rows.jsonl")
        assert (summary["success_rate"], summary["mean_details"]["questions"]) == (1, 9)
        with pytest.raises(UsageError, match="comes without tasks"):
            forkgym.evaluate(**settings)


@pytest.mark.parametrize("algo", ["auto", "sweet_rl"])
def test_a_training_step_plays_it(toy, algo):
    settings = {"env": "forkgym/ColBench-v0", "env_args": kit.env_args("forkgym/ColBench-v0")}
    small = {"episodes": 2} if algo == "sweet_rl" else {}
    _, (row,) = one_step(toy, "run", **settings, algo=algo, growth=small, tasks_per_step=1)
    assert row["episodes"] > 0 and row["errors"] == row["success_rate"] == 0
