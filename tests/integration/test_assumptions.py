"""Where vLLM, transformers, Gymnasium and MCP do something other than one would think."""

import json
import shutil
from pathlib import Path

import gymnasium
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

import forkgym
from forkgym import EnvError, Message
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.settings import Chat
from forkgym.core.concurrency import run_sync
from forkgym.envs import MCP, OpenEnv
from forkgym.envs.chat_model import ChatModel
from forkgym.envs.registry import env_factory
from tests.support import kit
from tests.support.envs import Counter
from tests.support.faulty_server import chat, serve

OUTAGE = json.dumps({"jsonrpc": "2.0", "id": None, "error": {"code": -32603, "message": "Down"}})
VLLM = [{"id": "m", "owned_by": "vllm"}]


def first_turn(reply, **sampling):
    with serve(lambda *_: reply, VLLM) as url:
        return forkgym.run(Counter, "m", {}, base_url=url, max_turns=1, sampling=sampling).last


def test_vllm_reports_calls_for_a_reply_that_was_cut_off():
    calls = [{"id": "c", "function": {"name": "add", "arguments": '{"amount": 1}'}}]
    reply = chat(finish="tool_calls", tool_calls=calls)
    cut, whole = first_turn(reply, max_tokens=2), first_turn(reply, max_tokens=3)
    assert (cut.reason, cut.reward, whole.reward) == ("turn_tokens", 0, 0.25)


def test_vllm_names_the_stop_string_that_it_left_out():
    reply = chat("<answer>3")
    reply["choices"][0]["stop_reason"] = "</answer>"
    assert first_turn(reply, stop=["</answer>"]).success


def test_a_models_stop_tokens_may_stand_only_in_its_config(tiny):
    (Path(shutil.copytree(tiny, "model")) / "generation_config.json").unlink()
    config = json.loads((file := Path("model/config.json")).read_text())
    file.write_text(json.dumps(config | {"eos_token_id": [7, 9]}))
    assert {7, 9} < {*Renderer.load("model", Chat()).stop_ids}


def test_a_tokenizer_may_have_several_templates(letters):
    shutil.copytree(letters["model"], "model")
    tokenizer = kit.tokenizer()
    tokenizer.chat_template = {"default": kit.CHATML, "tool_use": kit.CHATML}
    tokenizer.save_pretrained("model")
    forkgym.train(**letters | {"model": "model"}, steps=0, out="run")
    forkgym.export("run", "model", "served", quiet=True)
    assert Renderer.load("served", Chat()).tokenizer.chat_template == tokenizer.chat_template


def test_gymnasium_would_take_max_episode_steps_for_its_own(monkeypatch):
    monkeypatch.setattr("forkgym.envs.registry.registered", {})

    @forkgym.register("test/Limited-v0")
    class Limited(Counter):
        def __init__(self, max_episode_steps=1):
            self.most = max_episode_steps

    assert env_factory("test/Limited-v0", {"max_episode_steps": 5})().most == 5


def test_an_observation_wrapper_holds_for_an_environment_with_messages():
    class Theirs(gymnasium.Env):
        observation_space = action_space = gymnasium.spaces.Text(9)

        def reset(self, *, seed=None, options=None):
            return "secret", {"messages": [{"role": "user", "content": "secret"}]}

        def step(self, action):
            return "", 0, True, False, {}

    def hidden():
        return gymnasium.wrappers.TransformObservation(Theirs(), lambda _: "hidden", None)

    assert (
        forkgym.run(hidden, lambda _, seen: seen[-1].content, {}).last.message.content == "hidden"
    )


def mcp_result(call):
    """Of a tool on a server that answers calls with `call`."""

    def answer(path, body):
        tool = {"name": "f", "inputSchema": {"type": "object"}, "outputSchema": {"type": "object"}}
        about = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        known = {
            "initialize": about | {"serverInfo": {"name": "test", "version": "1"}},
            "tools/list": {"tools": [tool]},
            "tools/call": call,
        }
        if "id" not in body or isinstance(result := known.get(body["method"]), web.Response):
            return result if "id" in body else web.Response(status=202)
        said = {"result": result} if result else {"error": {"code": -32601, "message": "Unknown"}}
        return {"jsonrpc": "2.0", "id": body["id"], **said}

    with serve(answer) as url:
        return kit.episode(MCP(server={"url": url}), {"question": "?", "answer": "a"}, "f()")[0][0]


@pytest.mark.parametrize(
    "fault",
    [
        {"status": 502},
        {"status": 500, "text": OUTAGE, "content_type": "application/json"},
        {"status": 429, "text": OUTAGE, "content_type": "application/json"},
        {"text": "{", "content_type": "application/json"},
        {"text": "<p>", "content_type": "text/html"},
        {"text": "", "content_type": "text/event-stream"},
    ],
)
def test_an_mcp_answer_that_is_lost_on_its_way_is_not_the_models_mistake(fault):
    with pytest.raises(EnvError, match="answer was lost"):
        mcp_result(web.Response(**fault))


def test_mcp_results_reach_the_model_whatever_their_form():
    assert mcp_result({"content": [{"type": "text", "text": "no object"}]}) == "no object"
    link = {"type": "resource_link", "name": "log", "uri": "file:///log"}
    shown = mcp_result({"content": [link], "structuredContent": {"n": 1}})
    assert shown == '[log: file:///log]\n{"n": 1}'


@pytest.mark.parametrize(
    ("texts", "structured", "shown"),
    [
        (["1 row found"], {"units": 7}, '1 row found\n{"units": 7}'),
        ([""], {"units": 7}, '{"units": 7}'),
        (['{"units":7}'], {"units": 7}, '{"units":7}'),
        (["7"], {"result": 7}, "7"),
        (["7"], {"result": "7"}, "7"),
        (["a", "b"], {"result": ["a", "b"]}, "a\nb"),
    ],
)
def test_structured_content_is_shown_unless_the_text_repeats_it(texts, structured, shown):
    content = [{"type": "text", "text": text} for text in texts]
    assert mcp_result({"content": content, "structuredContent": structured}) == shown


def test_a_judges_content_may_be_a_list_of_parts():
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Yes"}]
    with serve(lambda *_: chat(parts)) as url:
        asking = ChatModel(model="m", base_url=url).reply([Message("user", "Well?")], seed=0)
        assert run_sync(asking) == "Yes"


def test_completion_finds_the_names_that_load_on_first_use():
    assert set(forkgym.__all__) <= set(dir(forkgym))


def test_an_openenv_server_that_fails_to_list_its_tools_is_an_error():
    async def schema(request):
        return web.json_response({"action": {"properties": {"tool_name": {}, "arguments": {}}}})

    async def session(request):
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        async for frame in socket:
            if frame.json()["type"] == "close":
                break
            seen = {"tools": [], "metadata": {"error": "Client failed to connect"}}
            await socket.send_json({"type": "observation", "data": {"observation": seen}})
        return socket

    async def start_an_episode():
        application = web.Application()
        application.add_routes([web.get("/schema", schema), web.get("/ws", session)])
        async with TestServer(application) as server:
            env = OpenEnv(url=str(server.make_url("")))
            try:
                await env.areset(options={"task": {"job": 1}})
            finally:
                await env.aclose()

    with pytest.raises(EnvError, match="did not list its tools: Client failed"):
        run_sync(start_an_episode())
