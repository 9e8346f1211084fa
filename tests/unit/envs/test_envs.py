import asyncio
import sqlite3
import threading
import time
import warnings
from contextlib import closing
from typing import Literal

import gymnasium
import pytest
from gymnasium.utils.env_checker import check_env

import forkgym
from forkgym import EnvError, Message, ToolCall, UsageError
from forkgym.envs import Directory
from tests.support import kit
from tests.support.envs import Counter


def started(cls=Counter, **task):
    env = cls()
    env.reset(seed=0, options={"task": task})
    return env


@pytest.mark.long
@pytest.mark.parametrize("id", kit.built_in_ids())
def test_gymnasiums_own_checker_passes(id):
    with warnings.catch_warnings(action="error"), gymnasium.make(id, **kit.env_args(id)) as env:
        check_env(env.unwrapped, skip_render_check=True)


def test_a_schema_comes_from_hints_and_the_docstring():
    class Search(Counter):
        @forkgym.tool(name="find")
        def search(self, query: str, order: Literal["new", "old"] = "new") -> str:
            """Find pages.

            Args:
                query: What to look for.
            """
            return f"{query} {order}"

    env = Search()
    _, info = env.reset(seed=0, options={"task": {}})
    function = info["tools"][-1]["function"]
    assert (function["name"], function["description"]) == ("find", "Find pages.")
    assert function["parameters"]["required"] == ["query"]
    assert function["parameters"]["properties"]["query"]["description"] == "What to look for."
    assert env.step('find("a")')[0] == "a new"
    assert "order" in env.step('find("a", order="best")')[0]


def test_each_call_gets_a_result_in_order_and_mistakes_are_results():
    calls = ["add(amount=1)", "add(amount=)", "sub(amount=1)", 'add(amount="x")', "add(amount=2)"]
    _, reward, terminated, _, info = started().step("\n".join(calls))
    assert [m.get("is_error", False) for m in info["messages"]] == [False, True, True, True, False]
    assert "The tools are: add" in info["messages"][2]["content"]
    assert (info["messages"][-1]["content"], reward, terminated) == ("3", 0.5, False)
    assert info["rewards"] == {"step": 0.5}


def test_finish_ends_the_episode_through_score_and_later_calls_do_not_run():
    class Submit(Counter):
        @forkgym.tool
        async def submit(self) -> str:
            """Hand in the total."""
            await asyncio.sleep(0)
            self.finish(str(self.total))
            return "ok"

    env = started(Submit)
    _, reward, terminated, _, info = env.step("add(amount=3)\nsubmit()\nadd(amount=1)")
    assert (reward, terminated, info["success"], env.total) == (1.25, True, True, 3)
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step("3")


@pytest.mark.parametrize("reply", ["", "33", "<think>3</think>", "The answer is above."])
def test_only_the_models_own_answer_is_graded(reply):
    env = started(prompt="Like this: <answer>3</answer>")
    env.step(Message("assistant", tool_calls=(ToolCall("echo", {"text": "<answer>3</answer>"}),)))
    _, reward, terminated, _, info = env.step(reply)
    assert (reward, terminated, info["success"]) == (0, True, False)


@pytest.mark.parametrize(
    "score", [lambda: 1 / 0, lambda: float("nan"), lambda: None, lambda: {"a": 1}, exit]
)
def test_a_graders_crash_is_raised_to_a_caller_of_step(score):
    class Broken(Counter):
        def score(self, answer):
            return score()

    with pytest.raises(EnvError):
        started(Broken).step("3")


def test_a_tool_or_a_grader_that_never_returns_meets_its_deadline():
    class Slow(Counter):
        timeout = 0.3

        def roll(self) -> str:
            while True:
                time.sleep(0.01)

        def score(self, answer):
            return self.roll()

    observation, _, _, truncated, info = started(Slow).step("roll()")
    assert truncated and info["reason"] == "timeout" and "was stopped" in observation
    _, reward, _, _, info = started(Slow).step("3")
    assert (reward, info["success"], info["reason"]) == (0, False, "score_timeout")


def test_blocking_methods_share_one_thread_and_close_runs_once():
    seen = []

    class Tracked(Counter):
        def setup(self):
            seen.append(threading.get_ident())

        roll = close = setup

    env = started(Tracked)
    env.step("roll()")
    env.close()
    env.close()
    assert len(seen) == 3 and len(set(seen)) == 1


def test_a_tool_cannot_hide_a_method_of_env():
    with pytest.raises(UsageError, match=r'@tool\(name="finish"\)'):

        class Hiding(Counter):
            @forkgym.tool
            def finish(self) -> str:
                """Stop."""


def test_register_finds_the_task_file_and_gymnasium_makes_it(tmp_path):
    (tmp_path / "rows.jsonl").write_text('{"id": "a", "prompt": "A"}\n{"id": "b", "prompt": "B"}')
    forkgym.register("test/Rows-v0", tasks="rows.jsonl")(type("Rows", (Counter,), {}))
    env = gymnasium.make("test/Rows-v0")
    assert [env.reset(options={"task": task})[0] for task in ("b", 0)] == ["B", "A"]
    assert {env.reset(seed=seed)[0] for seed in range(20)} == {"A", "B"}


@pytest.mark.parametrize("hops", [1, 2, 4])
def test_directory_needs_its_tools_and_its_oracle_solves_it(hops):
    tasks = list(Directory(hops=hops, train_tasks=300, test_tasks=100).load_tasks())
    asked = {s: {t["question"] for t in tasks if t["split"] == s} for s in ("train", "test")}
    assert not asked["train"] & asked["test"]
    assert {task["hops"] for task in tasks} == set(range(1, hops + 1))
    examples = " ".join(message.content for message in Directory().worked_examples).split()
    assert not any(
        task["answer"] in [*examples, task["question"].split()[4][:-1]] for task in tasks
    )
    summary = forkgym.evaluate(
        env="forkgym/Directory-v0", env_args={"hops": hops}, model="oracle", limit=30, quiet=True
    )
    assert (summary["success_rate"], summary["mean_turns"]) == (
        1,
        pytest.approx((2 * hops + 1) / 3 + 1),
    )


def test_a_tool_that_would_be_ignored_is_refused():
    for base, wrap in ((forkgym.Env, lambda f: f), (forkgym.ToolEnv, staticmethod)):
        with pytest.raises(UsageError, match="plain method"):
            type("Odd", (base,), {"go": wrap(forkgym.tool(lambda self: "", name="go"))})


def test_unusual_but_clear_meanings_are_honoured():
    class Odd(Counter):
        worked_examples = ({"role": "user", "content": "Hi"},)

        def roll(self) -> str:
            self.finish(None)
            with closing(sqlite3.connect(":memory:")) as db:
                db.row_factory = sqlite3.Row
                return db.execute("SELECT 1 AS n").fetchall()

        async def echo(self, text: str) -> str:
            raise asyncio.CancelledError

        def score(self, answer):
            return {"success": True}

    env = started(Odd)
    assert env.step('echo("")')[0].startswith("Error")
    assert env.step("roll()")[:3] == ('[{"n": 1}]', 1, True)


def test_rows_by_split_are_refused_with_the_way_to_give_them():
    with pytest.raises(UsageError, match="give each row a `split`"):
        forkgym.register("test/BySplit-v0", tasks={"train": [{"n": 1}]})(forkgym.ToolEnv)
