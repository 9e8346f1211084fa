"""Evaluations of an endpoint that is flaky, fussy or costly."""

import json
import random
import signal
import subprocess
import time
from pathlib import Path

import pytest
from aiohttp import web

import forkgym
from forkgym import UsageError
from forkgym.core.llm_client import retries
from tests.support import kit
from tests.support.faulty_server import HANG, RESET, TRICKLE, chat, serve

SUMS = f"{kit.ENVS}:Sums"
PRICES = {"input_price": 50_000, "output_price": 250_000}  # so that a call costs 1


def model(path, body):
    """Calls a tool, and is then right or wrong by the request's seed."""
    said = body["messages"][-1]
    if said["role"] == "user":
        arguments = json.dumps({"text": said["content"].split()[1]})
        return chat(tool_calls=[{"id": "c", "function": {"name": "echo", "arguments": arguments}}])
    return chat(said["content"] if body["seed"] % 3 else "no")


def evaluate(url, out="run", **settings):
    usual = {"env": SUMS, "model": "m", "limit": 20, "samples": 3, "quiet": True}
    summary = forkgym.evaluate(base_url=url, out=out, **usual | settings)
    return {key: value for key, value in summary.items() if key != "out"}


def test_a_fifth_of_requests_failing_changes_no_score():
    rng, faults = random.Random(0), [(429, "slow down"), (500, "oops"), RESET, HANG]
    with serve(model) as url:
        clean = evaluate(url, "clean")
    with serve(lambda *a: rng.choice(faults) if rng.random() < 0.2 else model(*a)) as url:
        assert evaluate(url, server={"timeout": 2, "retries": 10}) == clean
    assert 0 < clean["pass^3"] < clean["success_rate"] < clean["pass@3"] and not clean["errors"]


@pytest.mark.long
def test_killed_at_random_points_it_ends_as_an_unbroken_run():
    rng, state = random.Random(0), {"left": 0}

    def answer(path, body):
        state["left"] -= 1
        if state["left"] == 0:
            state["run"].send_signal(state["signal"])
        return model(path, body)

    with serve(answer) as url:
        clean = evaluate(url, "clean")
        flags = ("--env", SUMS, "--model", "m", "--limit", 20, "--samples", 3, "--base-url", url)
        for stop in (signal.SIGKILL, signal.SIGINT, signal.SIGKILL):
            state.update(left=rng.randint(15, 35), signal=stop)
            state["run"] = subprocess.Popen(
                kit.command("eval", *flags, "--concurrency", 4, "--out", "run")
            )
            assert state["run"].wait() != 0
            with Path("run/trees.jsonl").open("a") as file:
                file.write('{"format": 1, "task')
        state["left"] = 0
        assert evaluate(url) == clean and -100 < state["left"] < 0
    for name in ("trees.jsonl", "scores.jsonl"):
        assert Path("run", name).read_text() == Path("clean", name).read_text()


@pytest.mark.parametrize("env", [f'env = "{SUMS}"', f'[[envs]]\nenv = "{SUMS}"'])
def test_ctrl_c_names_the_folder_that_resumes_the_run(env):
    asked = []

    def answer(path, body):
        asked.append(body)
        if len(asked) == 10:
            run.send_signal(signal.SIGINT)
        return model(path, body)

    Path("eval.toml").write_text(f'model = "m"\nlimit = 20\nconcurrency = 1\n{env}')
    with serve(answer) as url:
        command = kit.command("eval", "eval.toml", "--base-url", url)
        run = subprocess.Popen(command, stderr=subprocess.PIPE, text=True)
        hint, last = run.communicate()[1].splitlines()
        assert last == "Interrupted."
        again = subprocess.run([*command, *hint.split()[-2:]], capture_output=True, text=True)
    assert again.returncode == 0 and "of 20 tasks are in" in again.stdout


def test_only_the_sample_in_error_is_played_again():
    asked = []

    def answer(path, body):
        asked.append(body)
        is_failing = not mended and body["seed"] == asked[0]["seed"]
        return (400, "oops") if is_failing else model(path, body)

    with serve(answer) as url:
        mended = False
        first = evaluate(url, limit=2)
        mended = True
        before, again = len(asked), evaluate(url, limit=2)
        assert (len(asked) - before, again) == (2, evaluate(url, "clean", limit=2))
    assert list(first["errors_by"].values()) == [1] and "oops" in first["first_error"]


def test_a_cap_stops_the_run_and_a_higher_one_finishes_it():
    with serve(model) as url:
        whole = evaluate(url, "whole", server=PRICES)
        part = evaluate(url, server=PRICES, max_cost=30, concurrency=4, require="errors==0")
        assert not part["complete"] and 0 < part["episodes"] < 20 and 30 <= part["spent"] < 34
        assert not part["requirements"][0]["met"]
        assert evaluate(url, server=PRICES, max_cost=30)["spent"] == part["spent"]
        rest = evaluate(url, server=PRICES, max_cost=200)
    assert whole["cost"] == whole["spent"] == 120 <= rest["spent"] <= 128
    assert rest | {"spent": 120} == whole


def test_judges_and_users_are_paid_from_the_same_cap():
    def answer(path, body):
        if body["model"] == "user":
            return chat("Say 1" if len(body["messages"]) == 2 else "###STOP###")
        return chat("YES") if body["model"] == "judge" else model(path, body)

    with serve(answer) as url:
        user, judge = ({"model": name, "base_url": url} for name in ("user", "judge"))
        wrappers = [
            {"name": "simulated_user", "user": user | PRICES},
            {"name": "rubric", "judge": judge | PRICES, "criteria": {"a": "?", "b": "?"}},
        ]
        settings = {"wrappers": wrappers, "server": PRICES, "samples": 1, "limit": 4}
        assert evaluate(url, "whole", **settings)["cost"] == 4 * 6
        part = evaluate(url, max_cost=10, concurrency=1, **settings)
        assert (part["episodes"], part["errors"], part["spent"]) == (1, 0, 10)
        wrappers[1]["judge"] = judge
        with pytest.raises(UsageError, match="needs the prices of judge"):
            evaluate(url, "unpriced", max_cost=99, **settings)


def test_prices_are_not_taken_for_free_where_no_tokens_are_counted():
    reply = chat("1") | {"usage": None}
    with serve(lambda *_: reply) as url, pytest.raises(UsageError, match="counts no tokens"):
        evaluate(url, server=PRICES)


def test_exit_statuses():
    def status(url, *more):
        flags = ("--env", SUMS, "--model", "m", "--limit", 4, "--base-url", url)
        return kit.cli("eval", *flags, *more).returncode

    with serve(lambda _, body: (400, "no") if "Say 0" in str(body) else chat("1")) as url:
        assert status(url, "--require", "success_rate>=0.25", "--max-error-rate", 0.25) == 0
        assert status(url, "--require", "success_rate>=0.3") == 3  # a third, without the error
        assert status(url, "--require", "by_tag.level.1.mean_reward>0.5") == 3
        assert status(url, "--max-error-rate", 0.2) == 3
        assert status(url, "--max-cost", 0, "--set", "server={input_price=1,output_price=1}") == 1


@pytest.mark.parametrize(
    ("rule", "said"),
    [
        ("sucess_rate>0", "Did you mean 'success_rate'"),
        ("pass@4>0", "no figure"),
        ("errors", "looks like"),
    ],
)
def test_a_wrong_requirement_is_refused_before_any_call(rule, said):
    with serve(None) as url, pytest.raises(UsageError, match=said):
        evaluate(url, require=[rule])


@pytest.mark.parametrize(
    "fault",
    [
        lambda: TRICKLE,
        lambda: web.Response(text="<html>Bad gateway</html>"),
        lambda: web.Response(text='{"choi', content_type="application/json"),
        lambda: {"error": {"message": "upstream failed"}},
        lambda: (529, "overloaded"),
    ],
)
def test_what_is_tried_again(fault):
    replies = [fault(), chat("0")]
    with serve(lambda *_: replies.pop(0)) as url:
        assert evaluate(url, limit=1, samples=1, server={"timeout": 2})["success_rate"] == 1


@pytest.mark.parametrize(
    "reply",
    [
        (403, "Invalid API key"),
        (400, "m is not a valid model ID"),
        (404, "The model m does not exist"),
        (429, "insufficient_quota"),
        (402, "Insufficient credits"),
        (400, "Your credit balance is too low"),
    ],
)
def test_what_stops_the_run_at_once(reply):
    asked = []
    with (
        serve(lambda *_: asked.append(1) or reply) as url,
        pytest.raises(UsageError, match=reply[1]),
    ):
        evaluate(url, concurrency=2)
    assert len(asked) <= 2


@pytest.mark.parametrize(
    "error",
    [
        {"message": "The input token count (9) exceeds the maximum number of tokens allowed (8)."},
        {"message": "Input is too long for requested model."},
        {"message": "Reduce the messages.", "code": "context_length_exceeded"},
        {"message": "Failed.", "code": "tool_use_failed", "failed_generation": "api key("},
    ],
)
def test_what_is_the_models_failure_and_no_error(error):
    def answer(path, body):
        return (
            chat("0") if "Say 0" in str(body) else web.json_response({"error": error}, status=400)
        )

    with serve(answer) as url:
        summary = evaluate(url, limit=2, samples=1, max_turns=2)
    assert (summary["success_rate"], summary["errors"], summary["truncated"]) == (0.5, 0, 1)


def test_a_key_in_place_of_its_variable_is_neither_stored_nor_shown():
    with serve(None) as url, pytest.raises(UsageError, match="name of a variable") as caught:
        evaluate(url, server={"api_key_env": "sk-secret"})
    assert "sk-secret" not in str(caught.value)


def test_a_cap_that_keeps_errors_from_being_played_again_leaves_the_run_incomplete():
    with serve(lambda _, body: chat("0") if "Say 0" in str(body) else (400, "no")) as url:
        assert evaluate(url, limit=2, server=PRICES)["complete"]
        assert not evaluate(url, limit=2, server=PRICES, max_cost=1)["complete"]


def test_in_a_suite_requirements_add_up_and_models_stay_apart():
    envs = [{"env": "forkgym/Directory-v0", "require": "success_rate>1"}]
    suite = {"envs": envs, "models": [{"model": "oracle", "require": "errors==0"}], "limit": 1}
    summary = forkgym.evaluate(**suite, require=["truncated_by.max_tokens<=0"], quiet=True)
    assert [each["met"] for each in summary["requirements"]] == [False, True, False]
    with pytest.raises(UsageError, match="would make all models one"):
        forkgym.evaluate(**suite, server={"model": "z"})


def test_retry_after_and_the_rate_limit_are_kept():
    times = []

    def answer(path, body):
        times.append(time.monotonic())
        return (
            chat("0") if len(times) > 1 else web.Response(status=429, headers={"Retry-After": "2"})
        )

    with serve(answer) as url:
        evaluate(url, limit=1, samples=1)
        assert times[1] - times[0] >= 2
        started = time.monotonic()
        evaluate(url, "paced", limit=2, server={"requests_per_minute": 240})
        assert times[-1] - started >= 5 * 0.25
    dates = ("Wed, 21 Oct 2015 07:28:00 GMT", "Wed, 21 Oct 2099 07:28:00 GMT", "soon", "-1")
    past, future, *unread = (retries.asked_wait({"retry-after": each}) for each in dates)
    assert past == 0 and future > retries.LONGEST_WAIT and unread == [None, None]


def test_a_rejected_field_is_dropped_only_where_that_changes_nothing():
    accepted = []

    def answer(path, body):
        if "max_tokens" in body:
            return 400, "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
        for name in body.keys() & {"seed", "top_p", "temperature"}:
            return 400, f'Unknown name "{name}": Cannot find field.'
        accepted.append(body)
        return chat("0")

    with serve(answer) as url:
        assert evaluate(url, limit=1)["success_rate"] == 1
        assert accepted[0]["max_completion_tokens"] == 8192
        with pytest.raises(UsageError, match=r'server.omit=\["temperature"\]'):
            evaluate(url, "cold", sampling={"temperature": 0})
        evaluate(
            url, "cold", limit=1, sampling={"temperature": 0}, server={"omit": ["temperature"]}
        )


@pytest.mark.parametrize(
    "reply",
    [
        chat("0", reasoning="hm"),
        chat("0", reasoning_content="hm"),
        chat("<think>hm</think>0"),
        chat("hm</think>0"),
        chat([{"type": "text", "text": "0"}], reasoning="hm"),
    ],
)
def test_reasoning_is_kept_apart_from_the_answer(reply):
    with serve(lambda *_: reply) as url:
        episode = forkgym.run(SUMS, "m", {"n": 0}, base_url=url)
    assert (episode.success, episode.last.message.reasoning) == (True, "hm")


def test_a_suite_is_one_table_under_one_cap():
    with serve(model) as good, serve(lambda *_: (401, "who?")) as locked:
        Path("s.toml").write_text(f"""
            limit = 4
            concurrency = 1
            out = "suite"
            [[envs]]
            env = "{SUMS}"
            [[envs]]
            env = "{SUMS}"
            name = "Sums | <b>twice</b>"
            samples = 2
            [[models]]
            model = "locked"
            base_url = "{locked}"
            server = {{ input_price = 0, output_price = 0 }}
            [[models]]
            model = "org/m"
            base_url = "{good}"
            server = {{ input_price = 50000, output_price = 250000 }}
        """)
        part = forkgym.evaluate("s.toml", max_cost=12, quiet=True)
        assert [run.get("episodes") for run in part["runs"]] == [None, None, 4, 2]
        assert (part["spent"], part["complete"]) == (12, False) and "401" in part["runs"][0][
            "failure"
        ]
        done = kit.cli("eval", "s.toml")
    assert done.returncode == 1 and "pass^2" in done.stdout
    *_, line = Path("suite/table.md").read_text().splitlines()
    assert (
        line.startswith(r"| Sums \| \<b\>twice\</b\> | m | 1.000 [0.510, 1.000] |")
        and "| 4 | 8 | 0 | 0 | 16.000 |" in line
    )
    assert json.loads(Path("suite/summary.json").read_text())["spent"] == 24
    with pytest.raises(UsageError, match="takes no --model"):
        forkgym.evaluate("s.toml", model="x")


def test_one_folder_never_mixes_the_answers_of_two_servers():
    with serve(model) as first, serve(model) as second:
        summary = evaluate(first, limit=2)
        with pytest.raises(UsageError, match="base_url was"):
            evaluate(second, limit=2)
        config = Path("run/config.toml")
        config.write_text(config.read_text().replace(first, second))
        assert evaluate(second, limit=2)["success_rate"] == summary["success_rate"]
