"""Chat completions, Anthropic's Messages and OpenAI's Responses, against a strict provider."""

import dataclasses
import json
import tomllib
from pathlib import Path

import pytest
from aiohttp import web

import forkgym
from forkgym import Message, ToolCall, UsageError
from forkgym.agents.chat_policy import ChatPolicy
from forkgym.agents.settings import Chat
from forkgym.core import tree_format
from forkgym.core.concurrency import run_sync
from forkgym.core.llm_client import notices
from forkgym.core.llm_client.client import Client
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.sampling import Request
from forkgym.core.task import Task
from forkgym.envs import SimulatedUser
from forkgym.envs.chat_model import ChatModel
from tests.support import kit
from tests.support.envs import Counter
from tests.support.faulty_server import chat, serve
from tests.support.hosted import BACKENDS, THOUGHT, Provider, Says, said
from tests.support.toy import one_step

SUMS = f"{kit.ENVS}:Sums"
each_backend = pytest.mark.parametrize("backend", BACKENDS)


def echoes(seen):
    """Calls a tool twice, then once more, and answers rightly unless 3 divides the number."""
    number = seen.texts[-1].split()[-1]
    call = ("echo", {"text": number})
    if len(seen.results) < 3:
        return Says("I will ask.", (call,) if seen.results else (call, call))
    return seen.results[-1] if int(number) % 3 else "no"


def evaluate(answer, backend, out="run", **settings):
    usual = {"env": SUMS, "model": "m", "limit": 6, "quiet": True}
    with serve(answer) as url:
        return forkgym.evaluate(backend=backend, base_url=url, out=out, **usual | settings)


def play(answer, backend, env=Counter, task=None, **settings):
    with serve(answer) as url:
        return forkgym.run(env, "m", task or {}, backend=backend, base_url=url, **settings)


def in_turn(*replies):
    """A script that gives these replies, one after another."""
    left = list(replies)
    return lambda seen: left.pop(0)


def act(url, backend, messages, model="m"):
    """The turn that a new policy samples after these messages."""

    async def ask():
        client = Client(url, ServerSettings(), backend)
        try:
            request = Request(task=Task(), prompt=tuple(messages))
            return await ChatPolicy(client, model, Chat()).act(request)
        finally:
            await client.close()

    return run_sync(ask())


def test_one_agent_has_the_same_episodes_score_and_cost_through_all_three_apis():
    prices = {"input_price": 1e6, "cached_input_price": 1e5, "cache_write_price": 2e6}
    prices |= {"output_price": 3e6, "reasoning_price": 5e6}
    played = []
    for backend in BACKENDS:
        provider = Provider(echoes)
        summary = evaluate(provider, backend, backend, server=prices)
        assert (summary["success_rate"], summary["errors"]) == (pytest.approx(4 / 6), 0)
        assert provider.verified == 6 * (2 + 3)
        turns = [turn for tree in forkgym.read_trees(backend) for turn in tree.turns()]
        for turn in turns:
            uncached = turn.prompt_tokens - 300
            assert turn.cost == pytest.approx(uncached + 100 * 0.1 + 200 * 2 + 9 * 3 + 1 * 5)
            assert turn.message.reasoning == THOUGHT
        played.append([what_happened(turn) for turn in turns])
    assert played[0] == played[1] == played[2]


def what_happened(turn):
    calls = [(call.name, call.arguments) for call in turn.message.tool_calls]
    results = [message.content for message in turn.observation]
    return turn.message.content, calls, results, turn.reward, turn.prompt_tokens, turn.cost


@each_backend
def test_signatures_come_back_in_every_fork(backend):
    provider = Provider(echoes)
    summary = evaluate(provider, backend, limit=2, search={"draws": 2})
    rows = [json.loads(line) for line in Path("run/search.jsonl").read_text().splitlines()]
    assert [row["error"] for row in rows] == [None, None] and not summary["errors"]
    assert provider.verified > 2 * 2 * (2 + 3)
    assert not any("signature" in refusal for refusal in provider.refusals)


@each_backend
def test_a_stored_reply_gives_its_data_back_to_its_own_provider_alone(backend):
    provider = Provider(echoes)
    with serve(provider) as url, serve(provider) as other_url:
        forkgym.evaluate(env=SUMS, model="m", limit=1, backend=backend, base_url=url, out="run")
        (tree,) = forkgym.read_trees("run")
        assert tree_format.dumps(tree) + "\n" == Path("run/trees.jsonl").read_text()
        messages = tree.roots[0].conversation()
        provider.verified = 0
        assert act(url, backend, messages).message.tool_calls and provider.verified == 2

        def sent(url, backend, messages, model="m"):
            act(url, backend, messages, model)
            return json.dumps(provider.accepted[-1])

        provider.demands_signatures = False
        assert "signed" in sent(url, backend, messages)
        reply = next(message for message in messages if message.role == "assistant")
        edited = dataclasses.replace(reply, content="Edited.")
        strangers = [
            sent(other_url, backend, messages),
            sent(url, backend, messages, model="another"),
            sent(url, backend, [edited if m is reply else m for m in messages]),
            *(sent(url, api, messages) for api in BACKENDS if api != backend),
            json.dumps(reply.to_dict()),
        ]
    assert not any("signed" in each for each in strangers)
    assert not any(THOUGHT in each for each in strangers[:-1]) and "Edited." in strangers[2]


@each_backend
def test_a_guide_gets_its_signatures_back_after_its_reply_was_written_in_tokens(backend, toy):
    def agrees(seen):
        return "YES." if seen.results else Says(calls=(("read_skill", {"name": "a"}),))

    provider = Provider(agrees)
    with serve(provider) as url:
        guide = {"endpoint": {"model": "m", "backend": backend, "base_url": url}}
        sampling = toy["sampling"] | {"max_tokens": 64}  # for the guide's reasoning
        trees, _ = one_step(toy, "run", algo="jump_start", guide=guide, sampling=sampling)
    assert provider.verified and not any("guide_error" in tree.meta for tree in trees)


@pytest.mark.parametrize("backend", ["anthropic", "responses"])
def test_a_simulated_user_speaks_through_any_api(backend):
    provider = Provider(in_turn("Count to three.", "Are you sure?", "###STOP###"))
    with serve(provider) as url:
        env = SimulatedUser(Counter(), {"model": "m", "backend": backend, "base_url": url})
        first, _ = env.reset(seed=0, options={"task": {}})
        second, *_ = env.step("3")
        _, _, terminated, *_ = env.step("3")
        env.close()
    assert (first, second, terminated) == ("Count to three.", "Are you sure?", True)


class Dotted(forkgym.Env):
    """Has tools with names that MCP allows, and answers a call with the name that it got."""

    NAMES = ("stock.count", "stock_count", "stock/count", "a.b", "x" * 70, "x" * 71)

    def start(self, task):
        return "Go."

    def _tool_schemas(self):
        return [{"type": "function", "function": {"name": name}} for name in self.NAMES]

    async def _respond(self, message):
        if not message.tool_calls:
            self.finish(message.content)
        return [Message("tool", c.name, name=c.name, tool_call_id=c.id) for c in message.tool_calls]

    def score(self, answer):
        return float(answer == " ".join(self.NAMES))


@each_backend
def test_tools_with_any_names_are_told_apart_and_keep_their_names_in_the_tree(backend):
    def calls_each(seen):
        if seen.results:
            return " ".join(seen.results)
        assert (seen.tools[1], seen.tools[3]) == ("stock_count", "a_b")
        return Says(calls=tuple((name, {}) for name in seen.tools))

    episode = play(Provider(calls_each), backend, Dotted)
    assert episode.success
    assert tuple(call.name for call in episode.turns[0].message.tool_calls) == Dotted.NAMES


class Patient(forkgym.Env):
    """Has no tools, and says nothing until it hears `3`."""

    def start(self, task):
        return ""

    def respond(self, message):
        return self.finish("3") if message.content == "3" else ""

    def score(self, answer):
        return 1.0


@each_backend
@pytest.mark.parametrize(
    ("env", "first"),
    [
        (Counter, Says(calls=(("no such.tool", {}),))),
        (Counter, Says(" \n", (("add", {"amount": float("nan")}),))),
        (Counter, Says('<tool_call>{"name": "roll", "arguments": {}}</tool_call>')),
        (Patient, Says("")),
        (Patient, Says("Hm.")),
        (Patient, Says(calls=(("roll", {}),))),
    ],
)
def test_no_reply_of_the_model_makes_the_next_request_invalid(backend, env, first):
    assert play(Provider(in_turn(first, "3")), backend, env).success


def test_arguments_that_are_no_json_are_not_sent_back():
    episode = play(Provider(in_turn(Says(calls=(("add", "{"),)), "3")), "responses")
    assert episode.success and episode.turns[0].message.tool_calls[0].text == "{"


@pytest.mark.parametrize("backend", ["anthropic", "responses"])
def test_another_models_conversation_is_made_to_fit(backend):
    call = ToolCall("echo", {}, id="functions.echo:0")
    asks = Message("assistant", tool_calls=(call,))
    result = Message("tool", "ok", tool_call_id=call.id)
    failed = Message("tool", "bad", tool_call_id=call.id, is_error=True)
    stray = Message("tool", "stray", tool_call_id="none")
    messages = [asks, Message("user", "Hurry."), result, asks, failed, stray]
    provider = Provider(lambda seen: " ".join([*seen.results, *seen.texts[-2:]]))
    with serve(provider) as url:
        assert act(url, backend, messages).message.content == "ok bad Hurry. stray"
    assert json.dumps(provider.accepted).count('"is_error": true') == (backend == "anthropic")


@pytest.mark.parametrize(
    ("backend", "server"),
    [
        *((backend, {}) for backend in BACKENDS),
        ("anthropic", {"extra_body": {"thinking": {"type": "enabled", "budget_tokens": 1024}}}),
    ],
)
def test_a_reply_gets_the_room_that_is_left_and_a_long_prompt_is_no_error(backend, server):
    provider = Provider(lambda seen: Says("3", tokens=3000), context=4096)
    rows = [{"prompt": "x" * length} for length in (100, 8000, 20_000)]
    sampling = {"max_tokens": 4090}
    evaluate(provider, backend, env=Counter, data=rows, sampling=sampling, server=server)
    fits, cut, too_long = (tree.episodes()[0] for tree in forkgym.read_trees("run"))
    assert fits.success and cut.last.reason == too_long.last.reason == "context"


@each_backend
@pytest.mark.parametrize(("budget", "reason"), [(9, "turn_tokens"), (11, None)])
def test_a_budget_below_an_apis_least_is_kept(backend, budget, reason):
    episode = play(Provider(lambda seen: "3"), backend, sampling={"max_tokens": budget})
    assert (episode.last.reason, episode.success) == (reason, reason is None)


def message_ending(stop_reason, **fields):
    return {"content": [{"type": "text", "text": "3"}], "stop_reason": stop_reason, **fields}


def response(status="completed", **fields):
    return {"output": [said("3", None)], "status": status, **fields}


def failed(code):
    return response("failed", error={"code": code, "message": "No."})


@pytest.mark.parametrize(
    ("backend", "reply", "expected"),
    [
        ("anthropic", message_ending("refusal"), "filtered"),
        ("anthropic", message_ending("model_context_window_exceeded"), "context"),
        ("anthropic", message_ending("schema_enforcement_failed"), "max_turns"),
        ("anthropic", message_ending("pause_turn"), "error"),
        ("anthropic", {"content": "3"}, "error"),
        ("responses", response("incomplete", incomplete_details={"reason": "steered"}), "error"),
        ("responses", response("in_progress"), "error"),
        ("responses", failed("invalid_prompt"), "error"),
        ("responses", failed("misalignment_policy_violation"), "filtered"),
        (
            "responses",
            response("incomplete", incomplete_details={"reason": "content_filter"}),
            "filtered",
        ),
    ],
)
def test_only_a_reply_that_the_model_ended_is_graded(backend, reply, expected):
    whole = message_ending("end_turn") if backend == "anthropic" else response()
    rows = [{"prompt": "hard"}, {"prompt": "easy"}]
    evaluate(
        lambda _, body: whole if "easy" in str(body) else reply,
        backend,
        env=Counter,
        data=rows,
        max_turns=1,
    )
    hard, easy = (tree.episodes()[0] for tree in forkgym.read_trees("run"))
    assert ("error" if hard.last.error else hard.last.reason) == expected and easy.success


@pytest.mark.parametrize(
    ("backend", "fault"),
    [
        ("anthropic", (529, "Overloaded")),
        ("anthropic", {"type": "error", "error": {"type": "api_error", "message": "Oops."}}),
        ("anthropic", "<html>"),
        ("responses", failed("server_error")),
        ("responses", response("cancelled")),
    ],
)
def test_what_is_tried_again(backend, fault):
    fault = web.Response(text=fault) if isinstance(fault, str) else fault
    replies = [fault, message_ending("end_turn") if backend == "anthropic" else response()]
    assert play(lambda *_: replies.pop(0), backend).success


def test_anthropics_complaint_is_quoted_without_its_wrapping():
    with pytest.raises(UsageError, match=r"answered 400: Your credit balance is too low$"):
        play(lambda *_: (400, "Your credit balance is too low"), "anthropic")


def test_remarks_before_the_final_answer_are_not_graded():
    reply = response(output=[said("Counting.", "commentary"), said("3", "final_answer")])
    episode = play(lambda *_: reply, "responses")
    assert episode.success and episode.last.message.reasoning == "Counting."


def test_a_stop_string_stays_in_the_reply_or_is_refused():
    def answer(path, body):
        return message_ending("stop_sequence", stop_sequence=body["stop_sequences"][0])

    assert play(answer, "anthropic", sampling={"stop": ["!"]}).last.message.content == "3!"
    with pytest.raises(UsageError, match="no stop strings"):
        play(answer, "responses", sampling={"stop": ["!"]})


def test_a_temperature_that_anthropic_lacks_is_never_dropped_unseen():
    with pytest.raises(UsageError, match=r'server.omit=\["temperature"\]'):
        play(Provider(echoes), "anthropic", sampling={"temperature": 0})


def test_the_opening_and_the_end_of_a_conversation_are_marked_for_anthropics_cache():
    def marks(body):
        blocks = [*body["system"], *(b for m in body["messages"] for b in m["content"])]
        return ["cache_control" in block for block in blocks]

    provider = Provider(in_turn(Says(calls=(("roll", {}),)), "3", "YES", "3"))
    play(provider, "anthropic")
    with serve(provider) as url:
        judge = ChatModel(model="m", backend="anthropic", base_url=url)
        run_sync(judge.reply([Message("system", "Judge."), Message("user", "Good?")], seed=0))
    play(provider, "anthropic", server={"prompt_cache": False})
    first, second, judged, unasked = map(marks, provider.accepted)
    assert first == [True, True] and second == [True, False, False, False, False, True]
    assert judged == [True, False] and not any(unasked)


@pytest.mark.parametrize(
    ("backend", "extra", "expected"),
    [
        ("openai", {"verbosity": "low"}, {"reasoning_effort": "high", "verbosity": "low"}),
        (
            "anthropic",
            {"thinking": {"display": "summarized"}},
            {
                "output_config": {"effort": "high"},
                "thinking": {"type": "adaptive", "display": "summarized"},
            },
        ),
        (
            "responses",
            {"reasoning": {"summary": "auto"}},
            {"reasoning": {"effort": "high", "summary": "auto"}},
        ),
    ],
)
def test_effort_and_extra_fields_reach_the_server_for_a_policy_and_a_judge(
    backend, extra, expected
):
    provider, server = Provider(lambda seen: "3"), {"reasoning_effort": "high", "extra_body": extra}
    assert play(provider, backend, server=server).success
    with serve(provider) as url:
        judge = ChatModel(model="m", backend=backend, base_url=url, **server)
        assert run_sync(judge.reply([Message("user", "?")], seed=0)) == "3"
    assert [{key: body[key] for key in expected} for body in provider.accepted] == [expected] * 2


def test_a_rejected_extra_field_stops_the_run():
    with pytest.raises(UsageError, match="Change verbositty"):
        play(Provider(echoes), "responses", server={"extra_body": {"verbositty": "low"}})


def test_a_server_that_takes_no_reasoning_back_is_sent_none(caplog):
    notices.warn_once.cache_clear()
    refusals = []

    def answer(path, body):
        if any("reasoning_content" in message for message in body["messages"]):
            refusals.append(body)
            return 400, "Bitte ohne reasoning_content."
        if len(body["messages"]) > 6:
            return chat("3")
        return chat(tool_calls=[{"id": "c", "function": {"name": "roll"}}], reasoning_content="hm")

    assert play(answer, "openai").success and len(refusals) == 1
    assert "does not take its reasoning_content back" in caplog.text


def test_what_changes_replies_forbids_resuming_and_what_does_not_allows_it(monkeypatch):
    monkeypatch.setenv("MY_KEY", "a-gateways-key-123")
    provider = Provider(echoes)
    with serve(provider) as url:
        run = {"env": SUMS, "model": "m", "limit": 1, "backend": "anthropic", "base_url": url}
        forkgym.evaluate(**run, out="run")
        assert tomllib.loads(Path("run/config.toml").read_text())["server"].keys() == {
            *("timeout", "retries", "omit")
        }
        changes = {"reasoning_effort": "low", "extra_body": {"a": 1}, "headers": {"a": "b"}}
        for name, value in changes.items():
            with pytest.raises(UsageError, match=f"other settings: server.{name}"):
                forkgym.evaluate(**run, out="run", server={name: value})
        harmless = {"prompt_cache": False, "headers_env": {"Authorization": "MY_KEY"}}
        forkgym.evaluate(**run, out="run", server=harmless)
    assert len(provider.accepted) == 3


@pytest.mark.parametrize("backend", ["anthropic", "responses"])
def test_an_evaluation_is_exported_and_a_training_refused(backend):
    evaluate(Provider(echoes), backend, limit=2)
    forkgym.export("run", "sft", "chats.jsonl")
    assert "signed" not in Path("chats.jsonl").read_text()
    with pytest.raises(UsageError, match="no token ids"):
        forkgym.train(env=SUMS, model="m", backend=backend, base_url="http://127.0.0.1:1")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"server": {"reasoning_effort": "hihg"}}, "'high'"),
        ({"server": {"extra_body": {"seed": 1}}}, "cannot hold seed"),
        ({"server": {"extra_body": {"top_k": 5}}}, "Give sampling.top_k"),
        ({"server": {"cached_input_price": 1}}, "needs input_price"),
        ({"server": {"headers": {"a b": "c"}}}, "header's name"),
        ({"server": {"headers": {"a": "b\nc"}}}, "printable"),
        ({"server": {"headers": {"A": "b"}, "headers_env": {"a": "B"}}}, "twice"),
        ({"server": {"headers_env": {"A": "NOT_SET"}}}, r"\$NOT_SET must hold"),
        ({"server": {"reasoning_effort": "low"}, "backend": "vllm"}, "is for a chat endpoint"),
    ],
)
def test_bad_settings_are_refused(settings, complaint):
    with serve(None) as url, pytest.raises(UsageError, match=complaint):
        forkgym.run(Counter, "m", {}, base_url=url, **settings)
