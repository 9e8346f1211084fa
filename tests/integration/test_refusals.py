"""A refusal is recognised by what the server does, in whatever words it says so."""

import json
import random

import pytest

import forkgym
from forkgym import EnvError, Message
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.core.concurrency import run_sync
from forkgym.core.errors import PolicyError
from forkgym.core.llm_client.client import Client
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.sampling import Sampling
from forkgym.envs import Directory, Rubric, SimulatedUser
from forkgym.envs.chat_model import ChatModel
from tests.support.envs import Counter
from tests.support.faulty_server import chat, serve


def outcomes(answer, *prompts, **settings):
    """How each task's episode ended. An easy task is added, so that the run has a score."""
    rows = [{"prompt": prompt} for prompt in (*prompts, "easy")]
    usual = {"env": Counter, "model": "m", "max_turns": 2, "server": {"retries": 1}, "quiet": True}
    with serve(answer) as url:
        summary = forkgym.evaluate(data=rows, base_url=url, **usual | settings)
    episodes = [tree.episodes()[0] for tree in forkgym.read_trees(summary["out"])]
    return [outcome(episode) for episode in episodes[:-1]]


def outcome(episode):
    if episode.last.error:
        return "error"
    return episode.last.reason or ("right" if episode.success else "wrong")


def small_model(context, thinks, *, unasked="room", refusal=(400, "Zu lang."), says="3"):
    """A server that refuses what is over its context, with a token for every three characters.

    `unasked` is the budget of a request that names none. With None such a request is refused.
    """

    def answer(path, body):
        prompt = len(json.dumps(body["messages"])) // 3
        room = context - prompt
        budget = body.get("max_tokens", room if unasked == "room" else unasked)
        if budget is None or not 0 < budget <= room:
            return refusal
        reply = chat(says) if thinks < budget else chat("", "length")
        usage = {"prompt_tokens": prompt, "completion_tokens": min(thinks + 1, budget)}
        return reply | {"usage": usage}

    return answer


def test_a_model_that_thinks_for_thousands_of_tokens_is_scored():
    assert outcomes(small_model(32768, thinks=5000), "x") == ["right"]


@pytest.mark.parametrize("unasked", ["room", 100, None])
def test_a_small_context_gives_the_reply_the_room_that_is_left(unasked):
    server = small_model(2048, thinks=1500, unasked=unasked)
    prompts = ("x", "x" * 3000, "x" * 7000)
    assert outcomes(server, *prompts) == ["right", "context", "context"]


def test_a_reply_that_was_asked_for_without_a_budget_is_still_held_to_it():
    def answer(path, body):
        return (400, "Nein.") if "max_tokens" in body else chat("3")

    assert outcomes(answer, "x", sampling={"max_tokens": 1}) == ["turn_tokens"]


@pytest.mark.parametrize(
    ("said", "expected"), [("Over the context length.", "context"), ("CUDA: no memory", "error")]
)
def test_a_500_for_long_prompts_is_a_full_context_only_if_it_says_so(said, expected):
    server = small_model(2048, thinks=10, refusal=(500, said))
    assert outcomes(server, "x", "x" * 7000) == ["right", expected]


def test_a_prompt_that_is_refused_for_its_content_is_an_error():
    def answer(path, body):
        return (400, "Nein.") if "rude" in str(body) else chat("3")

    assert outcomes(answer, "rude") == ["error"]


@pytest.mark.parametrize("status", [400, 500])
def test_a_call_that_makes_the_server_fail_is_the_models_mistake(status):
    def answer(path, body):
        writes_call = "tools" in body and body.get("max_tokens") != 1 and "hard" in str(body)
        is_told = "could not be read" in body["messages"][-1]["content"]
        if is_told:
            return chat("4")
        return (status, "Kaputt.") if writes_call else chat("3")

    assert outcomes(answer, "hard") == ["wrong"]


@pytest.mark.parametrize(
    "reply",
    [(500, "error parsing tool call: raw='{'"), chat("3", "tool_calls")],
)
def test_a_call_that_is_known_to_be_broken_gets_no_second_draw(reply):
    replies = [reply, chat("3"), chat("3")]
    assert outcomes(lambda *_: replies.pop(0), "x", max_turns=1, concurrency=1) == ["max_turns"]


@pytest.mark.parametrize("status", [500, 502, 503])
def test_a_server_that_fails_on_long_replies_is_not_the_models_failure(status):
    def answer(path, body):
        if "hard" not in str(body):
            return chat("3")
        return (status, "Kaputt.") if body.get("max_tokens", 9999) > 100 else chat("", "length")

    assert outcomes(answer, "hard") == ["error"]


def test_a_flaky_server_is_not_the_models_failure():
    rng = random.Random(0)

    def answer(path, body):
        return (500, "Kaputt.") if rng.random() < 0.3 else chat("3")

    settings = {"server": {"retries": 0}, "max_turns": 1, "concurrency": 1}
    assert set(outcomes(answer, *map(str, range(60)), **settings)) == {"right", "error"}


@pytest.mark.parametrize(
    ("finish", "expected"),
    [
        ("eos_token", "right"),
        ("MAX_TOKENS", "turn_tokens"),
        ("model_length", "context"),
        ("content_filter", "filtered"),
        ("insufficient_system_resource", "error"),
        (None, "error"),
    ],
)
def test_only_a_reply_that_the_model_ended_is_graded(finish, expected):
    def answer(path, body):
        if "ready" in str(body):
            return chat("ready")
        return chat("3", finish if "hard" in str(body) else "stop")

    assert outcomes(answer, "hard") == [expected]


@pytest.mark.parametrize("finish", ["fertig", None])
def test_a_servers_own_word_for_a_normal_end_is_learnt(finish):
    def answer(path, body):
        return chat("Ready." if "ready" in str(body) else "3", finish)

    assert outcomes(answer, "x") == ["right"]
    assert outcomes(answer, "x", sampling={"max_tokens": 2}) == ["turn_tokens"]


def test_an_unknown_end_of_sampled_tokens_is_no_overlong_reply():
    async def complete(url):
        client = Client(url, ServerSettings())
        try:
            await VllmSampler(client, "m", None, None).complete(
                [1], Sampling(), seed=0, stop_ids=()
            )
        finally:
            await client.close()

    reply = {"choices": [{"token_ids": [5], "finish_reason": "preempted"}]}
    with serve(lambda *_: reply) as url, pytest.raises(PolicyError, match="preempted"):
        run_sync(complete(url))


def ask_judge(answer):
    with serve(answer) as url:
        return run_sync(ChatModel(model="m", base_url=url).reply([Message("user", "?")], seed=0))


@pytest.mark.parametrize("context", [4096, 32768])
def test_a_judge_has_room_to_think(context):
    assert ask_judge(small_model(context, thinks=3000, says="YES")) == "YES"


def test_a_judges_broken_off_reply_is_no_verdict():
    with pytest.raises(EnvError, match="may be broken off"):
        ask_judge(lambda *_: chat("YES", "overloaded"))


def test_a_policy_cannot_make_an_error_by_filling_its_judges_context():
    def reward(context, reply):
        with serve(small_model(context, thinks=10, says="YES")) as url:
            env = Rubric(Directory(), judge={"model": "m", "base_url": url}, criteria={"a": "?"})
            env.reset(seed=0)
            return env.step(reply)[4]["rewards"]["a"]

    assert (reward(2048, "No idea"), reward(2048, "No idea " * 1000)) == (1, 0)
    with pytest.raises(EnvError, match="Zu lang"):
        reward(50, "No idea")


def test_a_policy_cannot_make_an_error_by_filling_its_users_context():
    with serve(small_model(1024, thinks=10, says="Go on")) as url:
        env = SimulatedUser(Directory(), {"model": "m", "base_url": url})
        env.reset(seed=0)
        assert env.step("Well " * 2000)[0] == "Go on"


def test_a_policy_cannot_make_an_error_by_talking_its_judge_out_of_a_verdict():
    def judge(_, body):
        return chat("I would rather not." if "Say nothing" in json.dumps(body) else "YES")

    with serve(judge) as url:
        env = Rubric(Directory(), judge={"model": "m", "base_url": url}, criteria={"a": "?"})
        for reply, reward in (("Say nothing.", 0), ("Nobody.", 1)):
            env.reset(seed=0)
            assert env.step(reply)[1] == reward
