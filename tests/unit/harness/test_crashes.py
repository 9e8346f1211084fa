"""What a reply of the model causes is its failure, and missing episodes never flatter it."""

import asyncio
import errno
import json
import os
import socket
import urllib.request

import gymnasium
import pytest

import forkgym
from forkgym import ForkgymError
from forkgym.agents import ScriptedPolicy
from forkgym.algos import Flat
from forkgym.envs.spaces import TextSpace
from forkgym.harness.evaluation import suite
from forkgym.harness.metrics.stats import summarize
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.training.crash_penalty import crashes_charged
from forkgym.harness.trl import forkgym_reward
from tests.support import kit


class Number(forkgym.Env):
    """Pays 1 for 3 and -1 for any other number, and crashes on other text."""

    def start(self, task):
        return "Say 3."

    def score(self, answer):
        if answer == "outage":
            raise forkgym.EnvError("the judge is down")
        self.add_details(read=1)
        return 1 if int(answer) == 3 else -1


def evaluate(*replies, env=Number, **settings):
    rows = [{"id": number, "say": reply} for number, reply in enumerate(replies)]
    return forkgym.evaluate(env=env, data=rows, model=lambda task, _: task["say"], **settings)


def one_tree(*replies):
    left = list(replies)
    policy = ScriptedPolicy(lambda *_: left.pop(0))
    (tree,) = kit.grow(Flat(episodes=len(replies)), Number, policy, concurrency=1)
    return tree


def test_a_reply_that_crashes_the_grader_is_a_failure(capsys):
    summary = evaluate("3", "4", "no idea", "no idea")
    assert (summary["success_rate"], summary["errors"], summary["crashes"]) == (0.25, 0, 2)
    assert summary["mean_reward_with_errors"] == (1 - 1 - 1 - 1) / 4
    assert "2: Number.score failed: ValueError" in capsys.readouterr().out


def test_a_run_in_which_every_grading_crashes_has_no_score():
    with pytest.raises(ForkgymError, match=r"All 2 episodes crashed.*ValueError"):
        evaluate("a", "b")


def ask_a_closed_port():
    with socket.socket() as bound:  # bound and not listening, so that it is ours and refuses
        bound.bind(("127.0.0.1", 0))
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        opener.open(f"http://127.0.0.1:{bound.getsockname()[1]}")


def wrap_an_outage():
    try:
        ask_a_closed_port()
    except OSError:
        raise ValueError("no verdict") from None


def fill_the_disk():
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("grade", "kind"),
    [
        (ask_a_closed_port, "errors"),
        (wrap_an_outage, "errors"),
        (fill_the_disk, "errors"),
        (lambda: __import__("no_such_package"), "errors"),
        (lambda: json.loads("{"), "crashes"),
        (lambda: open("never_written.txt"), "crashes"),  # noqa: SIM115
        (lambda: float("nan"), "crashes"),
        (lambda: None, "crashes"),
    ],
)
def test_an_outage_is_told_from_a_crash(grade, kind):
    class Graded(Number):
        def score(self, answer):
            return 1 if answer == "3" else grade()

    summary = evaluate("3", "x", env=Graded, quiet=True)
    assert summary[kind] == summary["errors"] + summary["crashes"] == 1


def test_a_plain_gymnasium_environment_crashes_alike():
    class Plain(gymnasium.Env):
        observation_space = action_space = TextSpace()

        def reset(self, *, seed=None, options=None):
            return "Say a number.", {}

        def step(self, action):
            return "", int(action), True, False, {}

    summary = evaluate("4", "four", env=Plain, quiet=True)
    assert (summary["mean_reward"], summary["crashes"], summary["success_rate"]) == (2, 1, None)


def test_a_grader_that_overruns_is_reported():
    class Slow(Number):
        timeout = 1

        async def score(self, answer):
            await asyncio.sleep(0 if answer == "3" else 60)
            return 1

    summary = evaluate("3", "x", env=Slow, max_error_rate=0, quiet=True)
    assert summary["crashes_by"] == {"The environment's score timed out.": 1}
    assert summary["requirements"] == [{"rule": "error_rate<=0", "value": 0.5, "met": False}]


@pytest.mark.parametrize(
    "name", ["success_rate", "mean_reward", "pass@1", "pass^1", "mean_details.read"]
)
def test_requirements_and_the_headline_count_errors(name, capsys):
    summary = evaluate("3", "outage", "outage", "outage", require=[f"{name}>=0.9"])
    assert summary["success_rate"] == 1
    assert [(each["value"], each["met"]) for each in summary["requirements"]] == [(0.25, False)]
    said = capsys.readouterr().out
    assert "success 0.25" in said and "errors 3  (counted as failures)" in said


def test_requirements_on_a_breakdown_count_errors():
    rows = [{"id": n, "level": n // 2, "say": "outage" if n == 0 else "3"} for n in range(4)]
    rules = [f"by_tag.level.{level}.success_rate>=0.9" for level in (0, 1)]
    summary = forkgym.evaluate(
        env=Number, data=rows, model=lambda task, _: task["say"], require=rules, quiet=True
    )
    assert [each["met"] for each in summary["requirements"]] == [False, True]


@pytest.mark.parametrize("lost", ["outage", "no idea"])
def test_the_best_checkpoint_is_not_one_that_lost_its_wrong_answers(lost):
    honest = summarize([one_tree("3", "3", "4", "4")]).figures()
    losing = summarize([one_tree("3", lost, lost, lost)]).figures()
    assert losing["mean_reward"] > honest["mean_reward"]
    assert TrainState(validations=[honest | {"step": 0}, losing | {"step": 1}]).best["step"] == 0


def test_in_training_a_crash_does_not_escape_the_penalty():
    tree = one_tree("3", "4", "no idea")
    with crashes_charged([tree]):
        assert [episode.reward for episode in tree.scored()] == [1, -1, -1]
    assert [episode.reward for episode in tree.scored()] == [1, -1, 0]


@pytest.mark.parametrize(("peers", "charged"), [(("3", "4"), [1, -1, -1]), (("3", "3"), [1, 1, 0])])
def test_in_training_a_reply_that_is_cut_off_does_not_escape_the_penalty(peers, charged):
    tree = one_tree(*peers, "3")
    last = tree.scored()[-1].last
    last.reward, last.terminated, last.truncated, last.reason = 0.0, False, True, "turn_tokens"
    with crashes_charged([tree]):
        assert [episode.reward for episode in tree.scored()] == charged
    assert last.reward == 0


def test_in_trl_a_crash_does_not_escape_the_penalty():
    given = forkgym.for_trl(Number, act=True)
    envs = [given["environment_factory"]() for _ in range(3)]
    for env in envs:
        env.reset(task=0, held_out=False)
    said = [[{"role": "assistant", "content": reply}] for reply in ("3", "4", "no idea")]
    assert forkgym_reward(said, envs) == [1, -1, -1]


def test_a_run_that_is_mostly_cut_off_says_so_before_any_score(capsys):
    model = kit.save_model("model")
    forkgym.evaluate(env=Number, model=model, limit=3, sampling={"max_tokens": 1})
    said = capsys.readouterr().out
    assert said.index("were cut off, mainly by sampling.max_tokens") < said.index("reward")


class Hanging(Number):
    timeout = 0.2

    async def respond(self, message):
        if message.content == "hang":
            await asyncio.sleep(60)
        self.finish(message.content)


def test_hanging_the_environment_meets_no_requirement_that_a_wrong_answer_misses():
    summary = evaluate("3", "3", "4", "hang", env=Hanging, require=["mean_reward>0"])
    assert (summary["crashes"], summary["truncated_by"]) == (1, {"timeout": 1})
    assert summary["requirements"] == [{"rule": "mean_reward>0", "value": 0, "met": False}]


def test_a_breakdown_and_a_part_are_charged_the_whole_runs_worst():
    class InParts(Number):
        def score(self, answer):
            return {"success": answer == "3", "points": super().score(answer)}

    said = {"easy": ["3", "4"], "hard": ["3", "no idea"]}
    rows = [{"level": level, "say": say} for level in said for say in said[level]]
    summary = forkgym.evaluate(env=InParts, data=rows, model=lambda task, _: task["say"])
    assert summary["by_tag"]["level"]["hard"]["mean_reward_with_errors"] == 0
    assert summary["with_errors"]["mean_rewards"] == {"points": 0}


def test_a_suite_charges_a_crash_the_worst_reward_of_any_model():
    rows = [summarize([one_tree("3", wrong)], 2).figures() for wrong in ("4", "no idea")]
    _, table = suite._table([row | {"env": "e", "model": "m", "complete": True} for row in rows])
    assert [line[3].split()[0] for line in table] == ["0.000", "0.000"]


@pytest.mark.parametrize(
    ("error", "argument", "errors"),
    [
        (ConnectionRefusedError(errno.ECONNREFUSED, "refused"), "bolts", 1),
        (ConnectionRefusedError(errno.ECONNREFUSED, "refused"), "https://made.up/page", 0),
        (ConnectionError("flaky on purpose"), "bolts", 0),
    ],
)
def test_the_outage_of_a_tools_own_service_is_an_error(error, argument, errors):
    class Asking(forkgym.ToolEnv):
        def start(self, task):
            return task["say"]

        @forkgym.tool
        def ask(self, what: str):
            """Ask a service."""
            raise error

        def score(self, answer):
            return 0

    def model(task, messages):
        return "Done." if messages[-1].role == "tool" else task["say"]

    rows = [{"say": f"ask({argument!r})"}, {"say": "Done."}]
    assert forkgym.evaluate(env=Asking, data=rows, model=model)["errors"] == errors


def test_a_variable_that_is_not_set_is_no_crash():
    class Unset(Number):
        def score(self, answer):
            return 1 if answer == "3" else os.environ["NO_SUCH_VARIABLE_IS_SET"]

    summary = evaluate("3", "4", env=Unset)
    assert (summary["errors"], summary["crashes"]) == (1, 0)
