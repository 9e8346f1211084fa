"""Agents on Anthropic's Messages API and OpenAI's Responses API, through the makers' own SDKs."""

import json
import ssl
import sys
from pathlib import Path

import agents
import anthropic
import openai
import pydantic
import pytest

from forkgym import ForkgymError, UsageError
from tests.support.captured import ROWS, SKILL, echo, evaluate, train, user

CHAT_TOOL = {"type": "function", "function": {"name": "read_skill", "parameters": SKILL}}
MESSAGES_TOOL = {"name": "read_skill", "input_schema": SKILL}
RESPONSES_TOOL = {"type": "function", "name": "read_skill", "parameters": SKILL}
THINKING = {"type": "enabled", "budget_tokens": 1024}
TWO_CALLS = '<think>Hm.</think>So.\nread_skill("é")\nread_skill("b")'
NO_CERTIFICATES = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading them is most of an episode


def claude(base_url):
    """A client that checks each response against the SDK's types."""
    http = anthropic.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return anthropic.Anthropic(
        base_url=base_url, api_key="none", http_client=http, _strict_response_validation=True
    )


def gpt(base_url):
    http = openai.DefaultHttpxClient(verify=NO_CERTIFICATES)
    return openai.OpenAI(
        base_url=base_url, api_key="none", http_client=http, _strict_response_validation=True
    )


def sdk_config(base_url):
    """The Agents SDK's default mode, which is the Responses API, without its uploads of traces."""
    http = openai.DefaultAsyncHttpxClient(verify=NO_CERTIFICATES)
    client = openai.AsyncOpenAI(base_url=base_url, api_key="none", http_client=http)
    provider = agents.OpenAIProvider(openai_client=client)
    return agents.RunConfig(model_provider=provider, tracing_disabled=True)


def messages(base_url, *said, stream=False, **options):
    options = {"model": "m", "max_tokens": 99, "messages": said} | options
    with claude(base_url) as client:
        if not stream:
            return client.messages.create(**options)
        with client.messages.stream(**options) as events:
            return events.get_final_message()


def responses(base_url, *items, stream=False, **options):
    options = {"model": "m", "input": items} | options
    with gpt(base_url) as client:
        if not stream:
            return client.responses.create(**options)
        with client.responses.stream(**options) as events:
            return events.get_final_response()


def assistant(content):
    return {"role": "assistant", "content": content}


def result(call, text, **more):
    return {"type": "tool_result", "tool_use_id": call.id, "content": text} | more


def output(call, text):
    return {"type": "function_call_output", "call_id": call.call_id, "output": text}


def play(steps, model=echo, **settings):
    """The one episode of an agent that takes these steps. Their assertions must hold."""

    def agent(task, base_url):
        steps(base_url)
        return 1

    _, (episode,) = evaluate(agent, model, **settings)
    assert episode.reward == 1
    return episode


def calls_twice(task, seen):
    return "Done" if seen[-1].role == "tool" else TWO_CALLS


def shown(turn):
    return [(message.role, message.content) for message in turn.seen()]


# One agent, written for each API: it reads the skill "a", and then agrees.


def reward(arguments, answer):
    return float(arguments == {"name": "a"} and (answer or "").lower().endswith("yes."))


def on_chat(task, base_url):
    with gpt(base_url) as client:
        ask = {"model": "m", "tools": [CHAT_TOOL]}
        first = client.chat.completions.create(messages=[user("Go")], **ask).choices[0].message
        if not first.tool_calls:
            return 0
        (call,) = first.tool_calls
        said = [user("Go"), first, {"role": "tool", "tool_call_id": call.id, "content": "#" * 200}]
        last = client.chat.completions.create(messages=said, **ask).choices[0].message
    return reward(json.loads(call.function.arguments), last.content)


def on_messages(task, base_url):
    first = messages(base_url, user("Go"), tools=[MESSAGES_TOOL])
    if first.stop_reason != "tool_use":
        return 0
    call = first.content[-1]
    said = [user("Go"), assistant(first.content), user([result(call, "#" * 200)])]
    last = messages(base_url, *said, tools=[MESSAGES_TOOL], stream=True)
    return reward(call.input, "".join(b.text for b in last.content if b.type == "text"))


def on_responses(task, base_url):
    first = responses(base_url, user("Go"), tools=[RESPONSES_TOOL])
    call = first.output[-1]
    if call.type != "function_call":
        return 0
    last = responses(
        base_url, output(call, "#" * 200), tools=[RESPONSES_TOOL], previous_response_id=first.id
    )
    return reward(json.loads(call.arguments), last.output_text)


async def on_agents_sdk(task, base_url):
    calls = []

    async def read_skill(context, arguments):
        calls.append(json.loads(arguments))
        return "#" * 200

    lead = agents.Agent("lead", tools=[agents.FunctionTool("read_skill", "", SKILL, read_skill)])
    try:
        run = await agents.Runner.run(lead, "Go", max_turns=2, run_config=sdk_config(base_url))
    except (agents.MaxTurnsExceeded, agents.ModelBehaviorError):
        return 0
    return reward(calls[0] if calls else None, run.final_output)


def test_the_three_apis_sample_and_train_the_same_tokens(toy):
    found = []
    for agent in (on_chat, on_messages, on_responses):
        _, trees, (row,) = train(toy, agent, agent.__name__, algo="grpo", tasks_per_step=4)
        assert (row["errors"], row["merged_turns"]) == (0, 1) and row["logprob_gap_max"] < 1e-4
        episodes = [episode for tree in trees for episode in tree.episodes()]
        assert any(episode.reward and episode.last.extends for episode in episodes)
        found.append([(e.last.full_context(), e.last.action_ids, e.reward) for e in episodes])
    assert found[0] == found[1] == found[2]


@pytest.mark.long
@pytest.mark.parametrize("agent", [on_messages, on_responses, on_agents_sdk])
def test_training_raises_the_reward(toy, agent):
    rows = [{"n": number} for number in range(320)]
    summary = train(toy, agent, steps=12, data=rows, validation={"tasks": 32, "every": 0})[0]
    assert summary["eval_after"]["mean_reward"] > summary["eval_before"]["mean_reward"] + 0.4


@pytest.mark.parametrize("agent", [on_chat, on_messages, on_responses])
def test_an_argument_that_no_client_can_encode_is_no_error(agent):
    def script(task, seen):
        if seen[-1].role == "tool":
            return "yes."
        return r'read_skill("\ud800")' if task["n"] else 'read_skill("a")'

    summary, _ = evaluate(agent, script, ROWS[:2])
    assert (summary["errors"], summary["mean_reward"]) == (0, 0.5)


# Anthropic's Messages API.


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("thinking", [{"thinking": THINKING}, {}])
def test_messages_go_on_from_a_reply_with_thinking_and_calls(stream, thinking):
    def steps(url):
        system = [{"type": "text", "text": text} for text in ("One.", "Two.")]
        options = {"tools": [MESSAGES_TOOL], "system": system, "stream": stream} | thinking
        first = messages(url, user("Go"), **options)
        *thoughts, text, one, two = first.content
        assert [block.thinking for block in thoughts] == (["Hm."] if thinking else [])
        assert all(block.signature for block in thoughts)
        assert (text.text, one.input, two.input) == ("So.", {"name": "é"}, {"name": "b"})
        assert first.stop_reason == "tool_use"
        parts = [{"type": "text", "text": text} for text in "12"]
        results = user([result(one, parts), result(two, "No such skill", is_error=True)])
        last = messages(url, user("Go"), assistant(first.content), results, **options)
        assert (last.content[0].text, last.stop_reason) == ("Done", "end_turn")

    first, last = play(steps, calls_twice).turns
    assert last.continues is first and last.seen()[2].reasoning == "Hm."
    assert list(first.tools) == [CHAT_TOOL]
    assert shown(first) == [("system", "One.\nTwo."), ("user", "Go")]
    assert [(m.name, m.content, m.is_error) for m in first.observation] == [
        ("read_skill", "1\n2", False),
        ("read_skill", "Error: No such skill", True),
    ]


@pytest.mark.parametrize("stream", [False, True])
def test_anthropics_tool_runner_plays_an_episode_in_a_thread(stream):
    @anthropic.beta_tool
    def read_skill(name: str) -> str:
        """Read."""
        return name.upper()

    def steps(url):
        runner = claude(url).beta.messages.tool_runner(
            model="m",
            max_tokens=99,
            system="One.",
            tools=[read_skill],
            messages=[user("Go")],
            stream=stream,
        )
        assert runner.until_done().content[0].text == "Done"

    first, last = play(steps, calls_twice).turns
    assert last.continues is first and [m.content for m in first.observation] == ["É", "B"]
    assert last.tools is None  # which means that they are the same as before


def test_the_options_of_messages(caplog):
    def steps(url):
        cut = messages(url, user("a b;c"), stop_sequences=[";", " "], stream=True)
        assert (cut.content[0].text, cut.stop_reason, cut.stop_sequence) == (
            "<a",
            "stop_sequence",
            " ",
        )
        choice = {"type": "tool", "name": "read_skill", "disable_parallel_tool_use": True}
        one = messages(url, user("Call"), tools=[MESSAGES_TOOL], tool_choice=choice)
        assert [block.type for block in one.content] == ["text", "tool_use"]
        messages(url, user("a"), tools=[MESSAGES_TOOL], tool_choice={"type": "any"})
        messages(url, user("a"), tools=[MESSAGES_TOOL], tool_choice={"type": "none"})
        answer_format = {"type": "json_schema", "schema": SKILL}
        messages(url, user("a"), output_config={"format": answer_format, "effort": "low"})
        assert messages(url, user("Nothing")).content[0].text == ""
        assert len(claude(url).models.list().data) == 1

    def script(task, seen):
        return {"Call": TWO_CALLS, "Nothing": ""}.get(seen[-1].content, echo(task, seen))

    _, named, required, forbidden, formatted, _ = play(steps, script).turns
    assert shown(named)[0] == ("system", "Call the tool read_skill.")
    assert shown(required)[0] == ("system", "Call a tool.")
    assert not forbidden.tools and forbidden.tools is not None
    assert json.dumps(SKILL) in formatted.seen()[0].content
    assert "effort does not steer" in caplog.text and "not enforced" in caplog.text


def test_an_agent_that_asks_to_go_on_with_a_cut_off_reply_is_scored(tiny):
    def agent(task, base_url):
        cut = messages(base_url, user("Go"))
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 2)
        messages(base_url, user("Go"), assistant(cut.content))

    summary, (episode,) = evaluate(agent, tiny, sampling={"max_tokens": 2})
    assert (summary["errors"], episode.last.reason, episode.reward) == (0, "turn_tokens", 0)
    assert episode.last.details["ended_by_refusal"]


def test_errors_come_in_each_apis_own_form(tiny):
    def steps(url):
        with pytest.raises(anthropic.BadRequestError, match="prompt is too long") as refusal:
            messages(url, user("long" * 100), stream=True)
        assert refusal.value.body["type"] == "error"
        assert refusal.value.body["error"]["type"] == "invalid_request_error"
        with pytest.raises(anthropic.NotFoundError) as refusal:
            messages(url.rsplit("/", 2)[0] + "/wrong/v1", user("Go"))
        assert refusal.value.body["error"]["type"] == "not_found_error"
        with pytest.raises(openai.BadRequestError) as refusal:
            responses(url, user("long" * 100))
        assert refusal.value.code == "context_length_exceeded"
        cut = responses(url, user("Go"), max_output_tokens=3)
        assert (cut.status, cut.incomplete_details.reason) == ("incomplete", "max_output_tokens")
        assert cut.usage.output_tokens == 3 and cut.usage.input_tokens > 3

    assert not play(steps, tiny, max_context=100).last.truncated


# OpenAI's Responses API.

HISTORIES = {
    "stored": lambda first, outputs: (outputs, {"previous_response_id": first.id}),
    "whole": lambda first, outputs: ([user("Go"), *first.output, *outputs], {"store": False}),
    "references": lambda first, outputs: (
        [user("Go"), *({"type": "item_reference", "id": i.id} for i in first.output), *outputs],
        {},
    ),
    "without reasoning": lambda first, outputs: ([user("Go"), *first.output[1:], *outputs], {}),
    "each result after its call": lambda first, outputs: (
        [user("Go"), *first.output[:3], outputs[0], first.output[3], outputs[1]],
        {},
    ),
}


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("history", HISTORIES)
def test_responses_go_on_from_a_reply_with_reasoning_and_calls(stream, history):
    def steps(url):
        options = {"tools": [RESPONSES_TOOL], "instructions": "One.", "stream": stream}
        first = responses(url, user("Go"), reasoning={"summary": "auto"}, **options)
        thought, _, one, two = first.output
        assert thought.content[0].text == thought.summary[0].text == "Hm."
        assert (first.output_text, one.arguments) == ("So.", '{"name": "é"}')
        items, more = HISTORIES[history](first, [output(one, "1"), output(two, "2")])
        last = responses(url, *items, **options, **more)
        assert (last.output_text, last.status) == ("Done", "completed")

    first, last = play(steps, calls_twice).turns
    assert last.continues is first and last.seen()[2].reasoning == "Hm."
    assert shown(first) == [("system", "One."), ("user", "Go")]
    assert [(m.name, m.content) for m in first.observation] == [("read_skill", n) for n in "12"]


def test_a_streams_deltas_add_up_to_its_response():
    def steps(url):
        options = {"tools": [RESPONSES_TOOL], "reasoning": {"summary": "auto"}, "stream": True}
        events = list(gpt(url).responses.create(model="m", input="Go", **options))
        assert [event.sequence_number for event in events] == list(range(len(events)))
        assert [(e.type.split(".")[1], e.delta) for e in events if e.type.endswith("delta")] == [
            ("reasoning_text", "Hm."),
            ("reasoning_summary_text", "Hm."),
            ("output_text", "So."),
            ("function_call_arguments", '{"name": "é"}'),
            ("function_call_arguments", '{"name": "b"}'),
        ]
        assert [e.item for e in events if e.type.endswith("item.done")] == (
            events[-1].response.output
        )

    play(steps, calls_twice)


@pytest.mark.parametrize("api", ["messages", "responses"])
def test_reasoning_that_comes_back_picks_its_own_sample(api):
    thoughts = iter("ABC")

    def with_messages(url):
        _, second = (messages(url, user("Go"), thinking=THINKING) for _ in range(2))
        messages(url, user("Go"), assistant(second.content), user("More"))

    def with_responses(url):
        options = {"include": ["reasoning.encrypted_content"], "store": False}
        _, second = (responses(url, user("Go"), **options) for _ in range(2))
        sealed = second.output[0].model_dump(include={"type", "summary", "encrypted_content"})
        responses(url, user("Go"), sealed, assistant(second.output_text), user("More"))

    steps = with_messages if api == "messages" else with_responses
    turns = play(steps, lambda *_: f"<think>{next(thoughts)}</think>yes").turns
    assert turns[2].continues is turns[1]


def test_the_options_of_responses(caplog):
    class Skill(pydantic.BaseModel):
        name: str

    def steps(url):
        first = responses(
            url, {"role": "developer", "content": "Two."}, user("a"), instructions="1"
        )
        assert [item.type for item in first.output] == ["message"]  # it asked for no reasoning
        assert gpt(url).responses.retrieve(first.id) == first
        responses(url, user("b"), previous_response_id=first.id, temperature=0, truncation="auto")
        tools = [RESPONSES_TOOL, RESPONSES_TOOL | {"name": "other"}]
        named = {"type": "function", "name": "read_skill"}
        allowed = {"type": "allowed_tools", "mode": "required", "tools": [named]}
        responses(url, user("c"), tools=tools, tool_choice=allowed)
        one = responses(
            url, user("Call"), tools=tools, tool_choice=named, parallel_tool_calls=False
        )
        assert [item.type for item in one.output] == ["message", "function_call"]
        parsed = gpt(url).responses.parse(model="m", input="d", text_format=Skill)
        assert parsed.output_parsed == Skill(name="a")

    def script(task, seen):
        return TWO_CALLS if seen[-1].content == "Call" else '<think>Hm.</think>{"name": "a"}'

    first, second, allowed, named, parsed = play(steps, script).turns
    assert shown(first)[0] == ("system", "1\nTwo.")
    assert shown(second)[0] == ("system", "Two.")  # instructions are not carried over
    assert list(allowed.tools) == [CHAT_TOOL] and shown(allowed)[0] == ("system", "Call a tool.")
    assert shown(named)[0] == ("system", "Call the tool read_skill.")
    assert '"required": ["name"]' in parsed.seen()[0].content
    assert "temperature is not used" in caplog.text and "truncation is not used" in caplog.text


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("stored", [False, True])
def test_the_agents_sdk_in_its_default_mode_calls_tools_and_hands_off(stream, stored):
    @agents.function_tool
    def read_skill(name: str) -> str:
        return name.upper()

    async def agent(task, base_url):
        closer = agents.Agent("closer", instructions="Close.")
        lead = agents.Agent("lead", instructions="Lead.", tools=[read_skill], handoffs=[closer])
        options = {"run_config": sdk_config(base_url), "auto_previous_response_id": stored}
        if stream:
            run = agents.Runner.run_streamed(lead, "Go", **options)
            async for _ in run.stream_events():
                pass
        else:
            run = await agents.Runner.run(lead, "Go", **options)
        return float(run.final_output == "É B")

    def script(task, seen):
        if seen[0].content == "Close.":
            return " ".join(message.content for message in seen if message.name == "read_skill")
        return "transfer_to_closer()" if seen[-1].role == "tool" else TWO_CALLS

    _, (episode,) = evaluate(agent, script)
    assert episode.success
    assert [turn.continues for turn in episode.turns] == [None, episode.turns[0], None]


@pytest.mark.parametrize("stream", [False, True])
def test_a_cut_off_reply_that_the_agents_sdk_raises_on_is_the_models_failure(tiny, stream):
    async def agent(task, base_url):
        lead, config = agents.Agent("lead"), sdk_config(base_url)
        if task["n"]:  # a run needs one episode that does not crash
            return len(responses(base_url, user("Go")).output)
        if not stream:
            await agents.Runner.run(lead, "Go", run_config=config)
        async for _ in agents.Runner.run_streamed(lead, "Go", run_config=config).stream_events():
            pass
        return 1

    summary, episodes = evaluate(agent, tiny, ROWS[:2], sampling={"max_tokens": 2})
    assert (summary["errors"], summary["crashes"]) == (0, 1)
    assert "max_output_tokens" in episodes[0].crash


# What cannot be honoured.

IMAGE = {"type": "image", "source": {"type": "url", "url": "data:,"}}
LOST = {"type": "continue", "previous_message_id": "msg_1"}
REFUSALS = [
    (messages, [user([IMAGE])], {}, "messages.0: .*other than text: 'image'"),
    (
        messages,
        [user([{"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]}])],
        {},
        "other than text",
    ),
    (messages, [user("Go"), assistant("{")], {}, "prefill"),
    (messages, [assistant([{"type": "redacted_thinking", "data": "x"}]), user("Go")], {}, "redact"),
    (messages, [user("Go")], {"tools": [{"type": "bash_20250124", "name": "bash"}]}, "bash_2025"),
    (messages, [user("Go")], {"tool_choice": {"type": "tool", "name": "x"}}, "not among the tools"),
    (messages, [user("Go")], {"container": "c"}, "container is not supported"),
    (messages, [user("Go")], {"max_tokens": None, "timeout": 60}, "max_tokens: Field required"),
    (messages, [user("Go")], {"extra_body": {"thread": LOST}}, "none with the message 'msg_1'"),
    (messages, [{"role": "user"}], {}, "messages.0: 'content' is missing"),
    (responses, [user([{"type": "input_image"}])], {}, "input.0: only text"),
    (responses, [user("Go")], {"tools": [{"type": "web_search"}]}, "tools.0.type"),
    (responses, [user("Go")], {"tool_choice": {"type": "web_search"}}, "tool_choice: .*web_search"),
    (responses, [user("Go")], {"previous_response_id": "resp_1"}, "stored no response 'resp_1'"),
    (responses, [user("Go")], {"conversation": "conv_1"}, "conversation is not supported"),
    (responses, [user("Go")], {"background": True}, "background is not supported"),
    (responses, [user("Go")], {"include": ["message.output_text.logprobs"]}, "logprobs"),
    (responses, [{"type": "reasoning", "encrypted_content": "x"}], {}, "another server"),
    (responses, [{"type": "compaction"}], {}, "not 'compaction'"),
    (responses, [{"id": "msg_1"}], {}, "has no item 'msg_1'"),
    (responses, [], {}, "input is empty"),
]


@pytest.mark.parametrize(("api", "said", "options", "complaint"), REFUSALS)
def test_a_refusal_ends_the_episode_even_if_the_agent_swallows_it(api, said, options, complaint):
    def agent(task, base_url):
        with pytest.raises((anthropic.BadRequestError, openai.BadRequestError)):
            api(base_url, *said, **options)
        return 1

    with pytest.raises(ForkgymError, match=f"request was refused: .*{complaint}"):
        evaluate(agent)


def test_a_response_that_was_not_stored_cannot_be_continued():
    def agent(task, base_url):
        first = responses(base_url, user("Go"), store=False)
        responses(base_url, user("More"), previous_response_id=first.id)

    with pytest.raises(ForkgymError, match="stored no response"):
        evaluate(agent)


# Commands, whose SDKs find the endpoint by their own variables.

PROGRAM = """
import os, sys
assert all(os.environ[name].startswith("http://127.0.0.1:")
           for name in ("ANTHROPIC_BASE_URL", "OPENAI_BASE_URL"))
replies = []
if "anthropic" in sys.argv:
    import anthropic
    said = [{"role": "user", "content": "Go"}]
    reply = anthropic.Anthropic().messages.create(model="m", max_tokens=9, messages=said)
    replies.append(reply.content[0].text)
if "agents" in sys.argv:
    import agents
    agents.set_tracing_disabled(True)
    replies.append(agents.Runner.run_sync(agents.Agent("lead"), "Go").final_output)
print(float(replies == ["<Go>"]))
"""


@pytest.fixture
def command(monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.delenv(name, raising=False)
    Path("agent.py").write_text(PROGRAM)
    return [sys.executable, "agent.py"]


@pytest.mark.parametrize("sdk", ["anthropic", "agents"])
def test_a_command_needs_no_url_and_no_key(command, sdk):
    assert evaluate([*command, sdk])[0]["mean_reward"] == 1


def test_a_command_that_calls_both_providers_stops_the_run_lest_its_judge_be_trained(command):
    with pytest.raises(UsageError, match="env -u ANTHROPIC_BASE_URL"):
        evaluate([*command, "anthropic", "agents"])
