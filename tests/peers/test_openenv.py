"""The real `openenv` client on our server, and our client on its servers."""

import asyncio
from pathlib import Path

import pytest

import forkgym
from forkgym import EnvError
from forkgym.envs import Directory, OpenEnv, read_tasks
from tests.support.serving import eventually, page, process, served

pytestmark = pytest.mark.peers
TASK = next(task for task in Directory().load_tasks() if task["id"] == "test-0")
STOCK = Path(__file__).parents[2] / "examples/stock"
TOKEN = "sixteen-characters-or-more"


def theirs(kind, sessions=8):
    return process(Path(__file__).with_name("their_server.py"), kind, sessions)


def test_their_client_plays_our_server_with_a_token():
    from openenv.core import GenericEnvClient

    ((relation, name),) = TASK["lookups"]
    with served("forkgym/Directory-v0", FORKGYM_TOKEN=TOKEN) as server:
        with pytest.raises(ConnectionError, match="401"), GenericEnvClient(server.url).sync():
            pass
        headers = {"Authorization": f"Bearer {TOKEN}"}
        with GenericEnvClient(server.url, headers=headers).sync() as env:
            assert env.reset(seed=0, task="test-0").observation["text"] == TASK["question"]
            found = env.step({"message": f"{relation}({name!r})"})
            assert (found.observation["text"], found.done) == (TASK["answer"], False)
            last = env.step({"message": TASK["answer"]})
            assert (last.reward, last.done, last.metadata["success"]) == (1, True, True)
            assert env.state()["step_count"] == 2
            with pytest.raises(RuntimeError, match="reset first"):
                env.step({"message": "Again"})


def test_their_tool_client_and_their_models_read_our_answers():
    from openenv.core.env_server.mcp_types import CallToolAction
    from openenv.core.env_server.types import EnvironmentMetadata, HealthResponse, SchemaResponse
    from openenv.core.mcp_client import MCPToolClient

    async def play(url):
        async with MCPToolClient(url) as env:
            assert [tool.name for tool in await env.list_tools()] == ["count"]
            item = (await env.reset(task=0)).observation.text.split()[2]
            with pytest.raises(RuntimeError, match="no tool 'age'"):
                await env.call_tool("age")
            step = await env.step(CallToolAction(tool_name="count", arguments={"item": item}))
            return step.observation.result, await env.call_tool("count", item=item)

    with served(f"{STOCK}/stock.py:Stock") as server:
        assert (
            asyncio.run(play(server.url)) == (read_tasks(STOCK / "tasks.jsonl")[0]["answer"],) * 2
        )
        HealthResponse(**page(f"{server.url}/health"))
        SchemaResponse(**page(f"{server.url}/schema"))
        assert EnvironmentMetadata(**page(f"{server.url}/metadata")).name == "stock.py:Stock"
        assert eventually(lambda: page(f"{server.url}/forkgym")["sessions"] == 0)


def counting(task, messages):
    return str(sum(message.role == "assistant" for message in messages) + 1)


def test_we_evaluate_on_a_server_that_takes_one_session_at_a_time():
    with theirs("guess", sessions=1) as server:
        settings = {"env_args": {"url": server.url}, "model": counting, "out": "run", "quiet": True}
        summary = forkgym.evaluate(
            env=OpenEnv, data=[{"top": 3}, {"top": 5}], samples=3, **settings
        )
    assert (summary["success_rate"], summary["errors"]) == (1, 0)
    for tree in forkgym.read_trees("run"):
        assert tree.roots[0].prompt[-1].content == f"From 1 to {tree.task['top']}."
        for episode in tree.scored():
            assert episode.reward == pytest.approx(1.1 - 0.1 * len(episode.turns))


def test_we_fork_their_server_by_replay():
    with theirs("guess") as server:
        assert forkgym.check(OpenEnv, env_args={"url": server.url}, limit=2, max_turns=3).passed
        env = OpenEnv(url=server.url.replace("http", "ws") + "/ws")
        env.reset(seed=1)
        env.step("0")
        copy = forkgym.fork(env)
        assert env.fork_mode == "replay" and copy.step("5")[:3] == env.step("5")[:3]
        for action, complaint in (("crash", "the database is down"), ("garble", "valid string")):
            env.reset()
            with pytest.raises(EnvError, match=complaint):
                env.step(action)
        copy.close(), env.close()


def test_a_replay_that_diverges_is_an_error():
    with theirs("drifting") as server:
        (env := OpenEnv(url=server.url)).reset(seed=1)
        with pytest.raises(EnvError, match="diverged"):
            forkgym.fork(env)
        env.close()


def test_an_action_of_several_fields_is_a_tool():
    with theirs("walk") as server:
        _, info = (env := OpenEnv(url=server.url)).reset()
        assert [*info["tools"][0]["function"]["parameters"]["properties"]] == ["way", "steps"]
        assert env.step('act(way="up")')[0].startswith("Error: way: Input should be")
        assert env.step("Hello")[:3] == ("Call the tool act.", 0, False)
        seen, reward, terminated, _, info = env.step('act("right", 3)')
        assert (seen, reward, terminated, "success" in info) == ("At 3.", 1, True, False)
        env.close()


def test_their_mcp_tools_are_ours():
    with theirs("tools") as server:
        env = OpenEnv(url=server.url)
        assert env.reset()[0] == "Add."
        assert env.step("add(a=2, b=3)")[0] == "5"
        assert env.step('add(a="x")')[4]["messages"][0]["is_error"]
        assert env.step("5")[2]
        env.close()
