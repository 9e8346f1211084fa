import socket
import subprocess
import time

import psutil
import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import MCP
from tests.support import kit

ARGS = kit.env_args("forkgym/MCP-v0")
TASK = {"question": "?", "answer": "a"}


def servers():
    return [
        p
        for p in psutil.Process().children()
        if p.status() != "zombie" and "mcp_server" in str(p.cmdline())
    ]


@pytest.fixture(params=["stdio", "http"])
def server(request):
    if request.param == "stdio":
        yield ARGS["server"]
        return
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    process = subprocess.Popen([*ARGS["server"]["command"], str(port)])
    while not any(c.status == "LISTEN" for c in psutil.Process(process.pid).net_connections()):
        assert process.poll() is None
        time.sleep(0.1)
    yield {"url": f"http://127.0.0.1:{port}/mcp"}
    process.kill()
    process.wait()


def test_the_servers_tools_and_their_errors(server):
    calls = ("count('nuts')", "count('nails')", "count(thing=1)", "note(key='a')")
    steps = kit.episode(MCP(server=server, tools=["count"]), TASK, *calls, "A.")
    assert steps[0][0] == "7" and all(step[0].startswith("Error") for step in steps[1:4])
    assert steps[-1][1] == 1


def test_a_crash_fails_its_episodes_as_errors(server):
    env, bystander = MCP(server=server), MCP(server=server)
    bystander.reset(options={"task": TASK})
    with pytest.raises(EnvError, match="MCP server failed"):
        kit.episode(env, TASK, "misbehave('crash')")
    with pytest.raises(EnvError, match="MCP server"):
        bystander.step("count('nuts')")


def test_a_run_shares_one_server_starts_it_again_and_leaves_none():
    def policy(task, messages):
        return "a" if messages[-1].role == "tool" else f"misbehave({task['how']!r})"

    rows = [TASK | {"id": n, "how": "crash" if n == 2 else "PID"} for n in range(5)]
    run = {"env_args": {"server": ARGS["server"]}, "concurrency": 1, "out": "run", "quiet": True}
    summary = forkgym.evaluate(env=MCP, model=policy, data=rows, **run)
    assert (summary["errors"], summary["success_rate"]) == (1, 1)
    seen = {m.content for t in forkgym.read_trees("run") for m in t.roots[0].observation}
    assert len(seen) == 2 and not servers()


def test_a_slow_tool_is_an_observation_and_only_named_variables_pass(monkeypatch):
    monkeypatch.setenv("GIVEN", "yes")
    monkeypatch.setenv("SECRET", "no")
    env = MCP(server=ARGS["server"] | {"pass_env": ["GIVEN"], "timeout": 8})
    steps = kit.episode(env, TASK, *(f"misbehave({how!r})" for how in ("hang", "GIVEN", "SECRET")))
    assert [step[0].split()[-1] for step in steps] == ["long.", "yes", "None"]


def test_a_scorer_sees_the_calls_and_can_ask_the_server():
    async def scorer(task, answer, calls, call):
        kept = await call("note", {"key": "k"})
        return {"success": kept == task["wanted"], "calls": len(calls) / 10}

    task = {
        "question": "?",
        "wanted": "new",
        "setup": [{"name": "note", "arguments": {"key": "k", "text": "old"}}],
    }
    steps = kit.episode(
        MCP(server=ARGS["server"], scorer=scorer), task, "note('k', 'new')", "Done."
    )
    assert (steps[0][0], steps[1][1], steps[1][4]["success"]) == ("old", 0.1, True)


def test_forks_are_refused_unless_declared_safe(tiny):
    settings = {"env": MCP, "env_args": ARGS | {"safe_to_fork": False}, "model": tiny}
    with pytest.raises(UsageError, match="cannot be forked"):
        forkgym.train(**settings, growth={"name": "tree"})


def test_a_server_that_cannot_start_is_named():
    with pytest.raises(EnvError, match="FileNotFoundError"):
        kit.episode(MCP(server={"command": ["no-such-server"]}), TASK)
    with pytest.raises(UsageError, match="cannot hold a password"):
        MCP(server={"url": "http://localhost/mcp?key=1"})


def test_episodes_that_share_a_servers_state_are_played_one_at_a_time():
    def scorer(task, answer, calls, call):  # a blocking one
        return call("note", {"key": "k"}) == task["question"]

    def policy(task, messages):
        return "Done." if messages[-1].role == "tool" else f"note('k', {task['question']!r})"

    rows = [{"question": f"q{n}"} for n in range(6)]
    run = {"env": MCP, "env_args": {"server": ARGS["server"], "scorer": scorer}, "data": rows}
    assert forkgym.evaluate(**run, model=policy, quiet=True)["success_rate"] == 1
    with pytest.raises(UsageError, match="concurrency must be 1"):
        forkgym.evaluate(**run, model=policy, concurrency=2)


def test_half_a_character_is_the_models_error_and_a_timeout_ends_the_server():
    env = MCP(server=ARGS["server"] | {"timeout": 8})
    broken = ("count", {"item": "\ud83d"})
    steps = kit.episode(env, TASK, broken, "misbehave('PID')", "misbehave('hang')")
    assert steps[0][0].startswith("Error: an argument")
    assert kit.episode(env, TASK, "misbehave('PID')")[0][0] != steps[1][0]
