"""Agents with loops of their own, on the real `openai` client and the real Agents SDK."""

import asyncio
import gc
import json
import sys
import threading
import time
import weakref
from pathlib import Path

import openai
import psutil
import pytest
import transformers

import forkgym
from forkgym import ForkgymError, UsageError
from forkgym.core import tree_format
from forkgym.core.errors import PolicyError
from forkgym.envs import Directory, read_tasks
from forkgym.harness.rollout.capture.server import Endpoint
from tests.support import kit
from tests.support.captured import ROWS, SKILL, echo, evaluate, train, user
from tests.support.faulty_server import serve
from tests.support.stored_runs import assert_no_credit

EXAMPLES = kit.ROOT / "examples/agents"
COMPANY = list(Directory(train_tasks=6, test_tasks=3).load_tasks())
TOOL = {"type": "function", "function": {"name": "read_skill", "parameters": SKILL}}


def asker(base_url):
    client = openai.AsyncOpenAI(base_url=base_url, api_key="none")

    async def ask(*messages, **options):
        reply = await client.chat.completions.create(model="m", messages=messages, **options)
        return reply.choices[0].message

    return ask


def test_a_finished_episodes_server_is_freed(monkeypatch):
    endpoints, serving = [], Endpoint.serving

    def noted(endpoint):
        endpoints.append(weakref.ref(endpoint))
        return serving(endpoint)

    async def agent(task, base_url):
        await asker(base_url)(user("Hello"))
        return 1

    monkeypatch.setattr(Endpoint, "serving", noted)
    assert evaluate(agent)[0]["mean_reward"] == 1
    gc.collect()
    assert [endpoint() for endpoint in endpoints] == [None]


def test_a_function_reaches_its_endpoint_past_a_proxy(monkeypatch):
    async def agent(task, base_url):
        return float((await asker(base_url)(user("Hello"))).content == "<Hello>")

    with serve(lambda *_: (403, "not through me")) as proxy:
        monkeypatch.setenv("http_proxy", proxy.removesuffix("/v1"))
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.setenv(name, "localhost")
        assert evaluate(agent)[0]["mean_reward"] == 1


FUNCTIONS = [
    f"{EXAMPLES}/{name}.py:agent" for name in ("sdk", "plain", "messages_api", "responses_api")
]
COMMANDS = [[sys.executable, f"{EXAMPLES}/{name}.py"] for name in ("plain", "messages_api")]


@pytest.mark.parametrize("agent", FUNCTIONS + COMMANDS)
def test_the_examples_solve_their_tasks_with_the_oracles_replies(agent):
    summary, episodes = evaluate(agent, Directory.oracle, COMPANY, split="test")
    assert (summary["success_rate"], summary["errors"], summary["tool_calls"]) == (1, 0, 5)
    assert [len(episode.turns) for episode in episodes] == [2, 3, 3]
    assert all(turn.history is None for episode in episodes for turn in episode.turns)


@pytest.mark.long
@pytest.mark.parametrize("file", ["sdk.py", kit.slow("plain.py")])
def test_the_real_models_recorded_log_probabilities_are_the_learners(file):
    small = {"steps": 1, "tasks_per_step": 2, "validation": {"tasks": 0}, "growth": {"episodes": 4}}
    small["compute"] = {"dtype": "float32"}
    agent = f"{EXAMPLES / file}:agent"
    forkgym.train(
        EXAMPLES / "train.toml", agent=agent, data=COMPANY, out="run", quiet=True, **small
    )
    (row,) = read_tasks("run/metrics.jsonl")
    assert row["tool_calls"] and (row["errors"], row["merged_turns"]) == (0, 1)
    assert row["grad_norm"] > 0 and row["logprob_gap_max"] < 1e-3


async def manager(task, base_url):
    """It has two helpers at once, goes on with its own thread, and then rewrites that."""
    ask = asker(base_url)
    plan = await ask(opening := user("Plan"))

    async def helper(name):
        first = await ask(asked := user(name))
        return await ask(asked, first, user("More"))

    notes = await asyncio.gather(helper("Left"), helper("Right"))
    await ask(opening, plan, user(notes[0].content))
    last = await ask(opening, {"role": "assistant", "content": "Edited"}, user("End"))
    return len(last.content) + len(plan.content)


def test_sub_agents_and_rewritten_histories_keep_their_own_contexts():
    _, (episode,) = evaluate(manager)
    threads = [[m.content for m in turn.seen()] for turn in episode.turns]
    assert sorted(threads) == sorted(
        [
            *(["Plan"], ["Left"], ["Right"]),
            *(["Left", "<Left>", "More"], ["Right", "<Right>", "More"]),
            *(["Plan", "<Plan>", "<More>"], ["Plan", "Edited", "End"]),
        ]
    )
    assert episode.turns[-2].follows is episode.turns[0] and not episode.last.continues
    assert (episode.reward, episode.success, episode.last.terminated) == (11, True, True)


def test_each_sampled_token_is_trained_once_in_the_context_that_it_had(toy):
    _, trees, (row,) = train(toy, manager, algo="grpo")
    assert row["trained_tokens"] == row["sampled_tokens"] and row["logprob_gap_max"] < 1e-4
    assert row["merged_turns"] == 0.5
    model = transformers.AutoModelForCausalLM.from_pretrained(toy["model"])
    tokenizer = transformers.AutoTokenizer.from_pretrained(toy["model"])
    for turn in trees[0].episodes()[0].turns:
        plain = kit.plain_logprobs(model, turn.full_context(), turn.action_ids)
        assert plain.tolist() == pytest.approx(turn.logprobs, abs=1e-4)
        said = [{"role": m.role, "content": m.content} for m in turn.seen()]
        whole = tokenizer.apply_chat_template(said, add_generation_prompt=True, tokenize=False)
        assert tokenizer.decode(turn.full_context()) == whole


@pytest.mark.long
def test_timing_changes_no_draw(toy):
    def replies(out, concurrency):
        trees = train(toy, manager, out, concurrency=concurrency)[1]
        return [sorted(t.action_ids for t in e.turns) for x in trees for e in x.episodes()]

    assert replies("one", 1) == replies("many", 16)


async def agreeing(task, base_url):
    ask, messages = asker(base_url), [user("Go")]
    read = await ask(*messages, tools=[TOOL])
    if not read.tool_calls:
        return 0
    (call,) = read.tool_calls
    messages += [read, {"role": "tool", "tool_call_id": call.id, "content": "#" * 200}]
    last = await ask(*messages, tools=[TOOL])
    right = json.loads(call.function.arguments) == {"name": "a"}
    return float(right and (last.content or "").lower().endswith("yes."))


@pytest.mark.long
def test_training_raises_the_reward_and_the_run_is_evaluated_with_its_agent(toy):
    rows = [{"n": number} for number in range(320)]
    summary = train(toy, agreeing, steps=12, data=rows, validation={"tasks": 32, "every": 0})[0]
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.4
    again = forkgym.evaluate(model="run", quiet=True)
    assert again["mean_reward"] == summary["eval_after"]["mean_reward"]


def test_a_stream_says_what_a_plain_reply_says():
    async def agent(task, base_url):
        chat = openai.AsyncOpenAI(base_url=base_url, api_key="none").chat.completions
        strict = {"name": "read_skill", "strict": True, "parameters": SKILL}
        asked = {"model": "m", "messages": [user("Go")], "tools": [TOOL | {"function": strict}]}
        async with chat.stream(**asked, stream_options={"include_usage": True}) as stream:
            streamed = await stream.get_final_completion()
        for reply in (streamed, await chat.create(**asked)):
            (choice,) = reply.choices
            calls = [(c.function.name, c.function.arguments) for c in choice.message.tool_calls]
            assert calls == [("read_skill", '{"name": "é"}'), ("read_skill", '{"name": "b"}')]
            assert (choice.message.content, choice.finish_reason) == ("So.", "tool_calls")
            assert reply.usage.total_tokens == 0
        return 1

    assert evaluate(agent, lambda *_: 'So.\nread_skill("é")\nread_skill("b")')[0]["errors"] == 0


def test_the_sdk_streams_and_calls_an_agent_as_a_tool():
    import agents

    async def agent(task, base_url):
        model = agents.OpenAIChatCompletionsModel(
            "m", openai.AsyncOpenAI(base_url=base_url, api_key="k")
        )
        helper = agents.Agent("Helper", instructions="Help.", model=model).as_tool(
            "helper", "Asks."
        )
        lead = agents.Agent("Lead", instructions="Lead.", model=model, tools=[helper])
        run = agents.Runner.run_streamed(lead, "Go")
        async for _ in run.stream_events():
            pass
        return float(run.final_output == "helped")

    def script(task, seen):
        if seen[0].content == "Help.":
            return "helped"
        return seen[-1].content if seen[-1].role == "tool" else 'helper(input="Please")'

    agents.set_tracing_disabled(True)
    summary, (episode,) = evaluate(agent, script)
    assert (summary["success_rate"], summary["tool_calls"]) == (1, 1)
    assert [turn.follows for turn in episode.turns] == [None, None, episode.turns[0]]


def test_the_requests_own_options(caplog):
    def agent(task, base_url):
        chat = openai.OpenAI(base_url=base_url, api_key="none").chat.completions

        def ask(*messages, **options):
            return chat.create(model="m", messages=messages, **options).choices

        assert [choice.index for choice in ask(user("a"), n=2, temperature=0)] == [0, 1]
        cut = ask(user("b c"), stop=" ")[0].message
        assert cut.content == "<b"
        ask(user("b c"), cut, user("d"), response_format={"type": "json_object"})
        broken = ask(user("broken"), tools=[TOOL])[0].message
        assert (broken.content, broken.tool_calls) == ("read_skill(1, 2", None)
        return {"right": 0.5, "style": 0.25, "success": True}

    def script(task, seen):
        return "read_skill(1, 2" if seen[-1].content == "broken" else echo(task, seen)

    summary, (episode,) = evaluate(agent, script)
    assert summary["mean_rewards"] == {"right": 0.5, "style": 0.25} and episode.success
    assert "JSON object" in episode.turns[3].seen()[0].content
    assert "temperature is not used" in caplog.text and "not enforced" in caplog.text


async def misbehaving(task, base_url):
    ask = asker(base_url)
    if task["fault"] == "silent":
        return 1
    await ask(user("Go"))
    match task["fault"]:
        case "raises":
            raise KeyError("oops")
        case "exits":
            sys.exit(3)
        case "waits":
            await asyncio.Event().wait()
        case "blocks":
            while True:
                time.sleep(0.01)
        case "embeddings":
            client = openai.AsyncOpenAI(base_url=base_url, api_key="k")
            await client.embeddings.create(model="m", input="a")
        case "image" | "outage":
            part = {"type": "image_url", "image_url": {"url": "data:,"}}
            with pytest.raises(openai.BadRequestError):  # and so it is swallowed
                await ask(user([part] if task["fault"] == "image" else "outage"))
    return {"nan": float("nan"), "text": "1"}.get(task["fault"], 1)


FAULTS = {
    "silent": "made no call",
    "raises": "KeyError: 'oops' (test_capture.py, line",
    "exits": "SystemExit(3)",
    "waits": "agent_timeout",
    "blocks": "agent_timeout",
    "embeddings": "not /embeddings",
    "image": "only text is supported",
    "outage": "the server is down",
    "nan": "finite number",
    "text": "finite number",
    "none": None,
}


def usage():
    time.sleep(0.5)
    me = psutil.Process()
    own = [t for t in threading.enumerate() if not t.name.startswith("asyncio")]
    return len(own), len(me.net_connections()), len(me.children(recursive=True))


def test_an_agent_that_fails_loses_one_episode_and_leaves_nothing():
    def script(task, seen):
        if seen[-1].content == "outage":
            raise PolicyError("the server is down")
        return "Fine"

    evaluate(misbehaving, script, [{"fault": "none"}])
    before = usage()
    summary, episodes = evaluate(
        misbehaving, script, [{"fault": f} for f in FAULTS], agent_timeout=5
    )
    errors = ("silent", "embeddings", "image", "outage")
    for (fault, complaint), episode in zip(FAULTS.items(), episodes, strict=True):
        found = episode.last.error if fault in errors else episode.crash
        assert complaint in found if complaint else episode.success
    assert (summary["errors"], summary["crashes"], summary["mean_reward"]) == (4, 6, 1 / 7)
    assert all(now <= then for now, then in zip(usage(), before, strict=True))


PROGRAM = """
import json, os, subprocess, sys, time, urllib.request
fault = json.load(sys.stdin)["fault"]
body = json.dumps({"messages": [{"role": "user", "content": "Go"}]}).encode()
urllib.request.urlopen(sys.argv[1] + "/chat/completions", body)
child = subprocess.Popen(["sleep", "100"])
open(f"{fault}.pid", "w").write(str(child.pid))
print("x" * 10**7)
if fault == "crashes":
    raise ValueError("oops")
if fault == "outage":
    sys.exit(75)
time.sleep(100 * (fault == "hangs"))
print("done" if fault == "chats" else 1)
"""


def test_and_so_is_a_command_whose_children_are_ended_too():
    Path("my agent.py").write_text(PROGRAM)
    faults = {"crashes": "status 1: ValueError: oops", "hangs": "agent_timeout", "chats": "'done'"}
    rows = [{"fault": fault} for fault in (*faults, "outage", "none")]
    command = f"{sys.executable} 'my agent.py' {{base_url}}"
    _, episodes = evaluate(command, data=rows, agent_timeout=5)
    assert episodes.pop().success
    assert "status 75" in episodes.pop().last.error
    assert all(c in e.crash for c, e in zip(faults.values(), episodes, strict=True))
    for pid in (int(Path(f"{row['fault']}.pid").read_text()) for row in rows):
        assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == psutil.STATUS_ZOMBIE


def test_waiting_for_the_model_is_not_the_agents_time():
    async def slow(task, seen):
        await asyncio.sleep(3)
        return "Fine"

    assert evaluate(misbehaving, slow, [{"fault": "none"}], agent_timeout=2)[0]["errors"] == 0


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"max_turns": 3}, "max_turns"),
        ({"max_episode_tokens": 3}, "episode_tokens"),
        ({"max_context": 100}, "context"),
    ],
)
def test_a_budget_that_crashes_the_agent_is_scored_and_no_error(toy, settings, reason):
    async def endless(task, base_url):
        ask, messages = asker(base_url), []
        while True:
            messages += [user("Again"), await ask(*messages, user("Again"))]

    _, trees, (row,) = train(toy, endless, **settings)
    assert (row["truncated_by"], row["errors"], row["mean_reward"]) == ({reason: 32}, 0, 0)
    assert reason != "episode_tokens" or row["mean_tokens"] == 3
    assert tree_format.dumps(tree_format.loads(line := tree_format.dumps(trees[0]))) == line


def test_an_agent_that_copes_with_a_full_context_is_not_truncated(toy):
    async def agent(task, base_url):
        with pytest.raises(openai.BadRequestError) as refusal:
            await asker(base_url)(user("long" * 100))
        assert refusal.value.code == "context_length_exceeded"
        await asker(base_url)(user("short"), max_tokens=1)
        return 1

    summary, _ = evaluate(agent, toy["model"], max_context=100)
    assert (summary["success_rate"], summary["truncated"]) == (1, 0)


def test_another_episode_cannot_use_the_endpoint():
    async def agent(task, base_url):
        with pytest.raises(openai.NotFoundError):
            await asker(base_url.rsplit("/", 2)[0] + "/v1")(user("Hello"))
        await asker(base_url)(user("Hello"))
        return 1

    assert [len(e.turns) for e in evaluate(agent)[1] if e.success] == [1]


def test_captured_episodes_are_exported_and_imitated(tiny):
    summary, _ = evaluate(manager)
    forkgym.export(summary["out"], "messages", "chats.jsonl", quiet=True)
    replies = [m for row in read_tasks("chats.jsonl") for m in row["messages"]]
    learnt = [m["content"] for m in replies if m["role"] == "assistant" and m.get("weight", 1)]
    assert len(learnt) == 7 and "Edited" not in learnt
    forkgym.sft(model=tiny, demonstrations=summary["out"], out="warm", quiet=True)
    turns = next(forkgym.read_trees("warm")).episodes()[0].turns
    assert turns[-2].extends is turns[0] and turns[-1].extends is None


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "arpo"}, "The agent cannot be forked"),
        ({"algo": "t2po"}, "steers single turns"),
        ({"env": "forkgym/Directory-v0"}, "takes the place of the environment"),
        ({"context": {"strategy": "window"}}, "context would have no effect"),
        ({"data": None}, "Give --data"),
        ({"agent": "agent.py"}, "FUNCTION"),
        ({"agent": "python 'a"}, "no command line"),
        ({"agent": lambda task: 1}, "a task and a base URL"),
    ],
)
def test_what_cannot_work_is_refused(settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        forkgym.train(**{"agent": manager, "model": "m", "data": ROWS} | settings)


def test_a_run_in_which_every_agent_fails_says_why():
    with pytest.raises(ForkgymError, match=r"All 1 episodes.*oops"):
        evaluate(misbehaving, data=[{"fault": "raises"}])


def test_a_call_that_the_client_gave_up_on_is_no_turn():
    waits = iter([30, 0, 0])

    async def script(task, seen):
        await asyncio.sleep(wait := next(waits))
        return f"after {wait}"

    async def agent(task, base_url):
        await asker(base_url)(user("One"), timeout=2)
        await asker(base_url)(user("Two"))
        return 1

    _, (episode,) = evaluate(agent, script, max_turns=2)
    assert [turn.message.content for turn in episode.turns] == ["after 0"] * 2 and episode.success


def test_a_failure_that_only_comes_after_a_refusal_is_an_error():
    async def agent(task, base_url):
        await asker(base_url)(user("One"))
        with pytest.raises(openai.BadRequestError):
            await asker(base_url)(user("Two"))
        raise ConnectionError("the grader is down")

    with pytest.raises(ForkgymError, match="the grader is down"):
        evaluate(agent, max_turns=1)


def test_a_call_goes_on_from_the_sample_whose_reasoning_it_repeats():
    thoughts = iter("ABC")

    async def agent(task, base_url):
        ask = asker(base_url)
        await ask(user("Go"))
        await ask(user("Go"), await ask(user("Go")), user("More"))
        return 1

    _, (episode,) = evaluate(agent, lambda *_: f"<think>{next(thoughts)}</think>yes")
    assert episode.last.seen()[1].reasoning == "B"


def test_equal_episodes_get_no_credit_from_gigpo():
    async def agent(task, base_url):
        for text in "ABC":
            await asker(base_url)(user(text))
        return 1

    assert_no_credit(evaluate(agent, samples=2)[0]["out"])


def test_a_global_client_stops_the_run():
    client, both = openai.OpenAI(base_url="http://127.0.0.1", api_key="none"), threading.Barrier(2)

    def agent(task, base_url):
        client.base_url = base_url
        both.wait()
        client.chat.completions.create(model="m", messages=[user("Go")])
        both.wait()
        return 1

    with pytest.raises(UsageError, match="another episode's base URL"):
        evaluate(agent, data=ROWS[:2])


def test_two_agents_make_a_suite_and_are_compared_task_by_task():
    envs = [{"name": name, "agent": f"{EXAMPLES}/{name}.py:agent"} for name in ("plain", "sdk")]
    settings = {"model": Directory.oracle, "data": COMPANY, "split": "test", "quiet": True}
    runs = forkgym.evaluate(envs=envs, **settings)["runs"]
    assert [run["success_rate"] for run in runs] == [1, 1]
    assert len(forkgym.compare(*(run["out"] for run in runs), quiet=True)["comparisons"]) == 1
