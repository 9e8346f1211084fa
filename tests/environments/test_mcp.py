import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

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


def kill_server(env):
    """End the server of a running episode, as something other than the model might."""
    process = psutil.Process(int(env.step("misbehave('PID')")[0].split()[0]))
    process.kill()
    time.sleep(0.5)


def ending(step):
    return step[1], step[3], step[4].get("reason")


STOPPED = (0, True, "server_stopped")
over_http = pytest.mark.parametrize("server", ["http"], indirect=True)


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
    steps = kit.episode(MCP(server=server, tools=["count"]), TASK, *calls, "**A**.")
    assert steps[0][0] == "7" and all(step[0].startswith("Error") for step in steps[1:4])
    assert steps[-1][1] == 1


def test_a_server_that_stops_by_itself_makes_the_episode_an_error(server):
    env = MCP(server=server)
    env.reset(options={"task": TASK})
    kill_server(env)
    with pytest.raises(EnvError, match="MCP server failed"):
        env.step("count('nuts')")


def test_a_call_that_blocks_a_stdio_server_is_the_models_failure():
    env = MCP(server=ARGS["server"] | {"timeout": 8})
    assert ending(kit.episode(env, TASK, "block(600)")[0]) == STOPPED
    assert kit.episode(env, TASK, "count('nuts')")[0][0] == "7"


@over_http
def test_a_call_that_blocks_an_http_server_is_a_timeout(server):
    steps = kit.episode(MCP(server=server | {"timeout": 2}), TASK, "block(5)", "count('nuts')")
    assert [step[0] for step in steps] == ["Error: it took too long.", "7"]


@over_http
def test_a_late_write_does_not_reach_the_next_episode(server):
    env = MCP(server=server | {"timeout": 2})
    task = TASK | {"setup": [{"name": "note", "arguments": {"key": "k", "text": "fresh"}}]}
    assert "too long" in kit.episode(env, task, "slow_note('k', 'late', 3.5)")[0][0]
    env.reset(options={"task": task})
    time.sleep(2)
    assert env.step("note('k')")[0] == "fresh"


def test_an_episode_without_a_setup_does_not_see_an_earlier_ones_writes():
    env = MCP(server=ARGS["server"])
    kit.episode(env, TASK, "note('k', 'earlier')")
    assert kit.episode(env, TASK, "note('k')")[0][0] == "none"


def test_of_episodes_at_the_same_time_only_the_one_that_crashed_the_server_fails():
    culprit, bystander = (MCP(server=ARGS["server"], safe_to_fork=True) for _ in range(2))
    for env in (culprit, bystander):
        env.reset(options={"task": TASK})
    with ThreadPoolExecutor() as threads:
        waiting = threads.submit(bystander.step, "slow_note('k', 'a', 2)")
        time.sleep(0.5)
        assert ending(culprit.step("misbehave('crash')")) == STOPPED
        assert waiting.result()[0] == "none"
    assert bystander.step("a")[1] == 1


def test_a_run_shares_one_server_starts_it_again_and_leaves_none():
    def policy(task, messages):
        return "a" if messages[-1].role == "tool" else f"misbehave({task['how']!r})"

    task = TASK | {"setup": [{"name": "note", "arguments": {"key": "k"}}]}
    rows = [task | {"id": n, "how": "crash" if n == 2 else "PID"} for n in range(5)]
    run = {"env_args": {"server": ARGS["server"]}, "concurrency": 1, "out": "run", "quiet": True}
    summary = forkgym.evaluate(env=MCP, model=policy, data=rows, **run)
    assert (summary["errors"], summary["success_rate"]) == (0, 0.8)
    assert summary["truncated_by"] == {"server_stopped": 1}
    seen = {m.content for t in forkgym.read_trees("run") for m in t.roots[0].observation}
    assert len(seen - {"Error: the server stopped."}) == 2 and not servers()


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

    setup = [{"name": "note", "arguments": {"key": "k"}}]
    rows = [{"question": f"q{n}", "setup": setup} for n in range(6)]
    run = {"env": MCP, "env_args": {"server": ARGS["server"], "scorer": scorer}, "data": rows}
    assert forkgym.evaluate(**run, model=policy, quiet=True)["success_rate"] == 1
    with pytest.raises(UsageError, match="concurrency must be 1"):
        forkgym.evaluate(**run, model=policy, concurrency=2)


def test_half_a_character_is_the_models_error_and_a_timeout_ends_the_server():
    env = MCP(server=ARGS["server"] | {"timeout": 8})
    broken = ("count", {"item": "\ud83d"})
    task = TASK | {"setup": [{"name": "note", "arguments": {"key": "k"}}]}
    steps = kit.episode(env, task, broken, "misbehave('PID')", "misbehave('hang')")
    assert steps[0][0].startswith("Error: an argument")
    assert kit.episode(env, task, "misbehave('PID')")[0][0] != steps[1][0]
