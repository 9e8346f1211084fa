"""`forkgym serve`, with forkgym's own client and with clients that misbehave."""

import asyncio
import contextlib
import gc
import json
import socket
from pathlib import Path

import aiohttp
import gymnasium
import psutil
import pytest

import forkgym
from forkgym import EnvError, UsageError
from forkgym.envs import Directory, OpenEnv, read_tasks
from tests.support import kit
from tests.support.faulty_server import chat, serve
from tests.support.serving import eventually, page, served
from tests.support.toy import one_step

TOKEN = "sixteen-characters-or-more"
DICE = """
import asyncio, os, forkgym

class Dice(forkgym.ToolEnv):
    "Roll."
    def load_tasks(self):
        return [{"id": n, "secret": f"answer {n}"} for n in range(4)]
    def snapshot(self):
        return {"held": None}
    def setup(self):
        self.held = os.open(os.devnull, os.O_RDONLY)
    def restore(self, snapshot):
        self.setup()
    def close(self):
        os.close(self.held)
    def start(self, task):
        return "Go"
    @forkgym.tool
    def roll(self) -> int:
        "Roll."
        return int(self.np_random.integers(10**9))
    @forkgym.tool
    async def wait(self) -> str:
        "Wait."
        await asyncio.sleep(50)
    @forkgym.tool
    def fail(self) -> str:
        "Fail."
        raise forkgym.EnvError("the database is down")
    def score(self, answer):
        return 1

class Fixed(Dice):
    fork_mode = "none"
"""


@pytest.fixture(scope="module")
def dice_file(tmp_path_factory):
    (path := tmp_path_factory.mktemp("dice") / "dice.py").write_text(DICE)
    return path


@pytest.fixture(scope="module")
def dice(dice_file):
    with served(f"{dice_file}:Dice", "--max-sessions", 4, "--max-message-kb", 4) as server:
        yield server


@pytest.fixture(scope="module")
def directory():
    with served("forkgym/Directory-v0") as server:
        yield server


def load(server):
    about = page(f"{server.url}/forkgym")
    return about["sessions"], about["saved_forks"]


async def ask(socket, kind, **data):
    await socket.send_json({"type": kind, "data": data})
    return (await socket.receive_json(timeout=20))["data"]


def test_a_served_environment_plays_as_it_does_at_home():
    def story(**settings):
        summary = forkgym.evaluate(model=Directory.oracle, limit=6, quiet=True, **settings)
        episodes = [tree.episodes()[0] for tree in forkgym.read_trees(summary["out"])]
        kept = ("prompt", "tools", "message", "observation", "rewards", "success", "state_key")
        return [[getattr(turn, name) for name in kept] for e in episodes for turn in e.turns]

    with served("forkgym/Directory-v0", "--set", "env_args.lookup_reward=0.5") as server:
        remote = story(env="forkgym/OpenEnv-v0", env_args={"url": server.url})
    assert remote == story(env="forkgym/Directory-v0", env_args={"lookup_reward": 0.5})
    assert server.returncode == 0


def test_it_passes_the_audit(directory):
    assert forkgym.check(OpenEnv, env_args={"url": directory.url}, limit=2, max_turns=3).passed
    assert eventually(lambda: load(directory) == (0, 0))


def test_forks_are_made_on_the_server_and_a_seed_redraws_their_future(dice):
    env = gymnasium.make("forkgym/OpenEnv-v0", url=dice.url)
    env.reset(seed=0)
    env.step("roll()")
    same, other = forkgym.fork(env), forkgym.fork(env, seed=1)
    again = forkgym.fork(same, seed=1)
    rolled = env.step("roll()")[0]
    env.close()
    rolls = [each.step("roll()")[0] for each in (same, other, again)]
    assert rolled == rolls[0] != rolls[1] == rolls[2] and load(dice) == (3, 2)
    for each in (same, other, again):
        each.close()
    assert eventually(lambda: load(dice) == (0, 0))


def test_a_tree_is_trained_through_a_server_with_few_sessions(toy, caplog):
    with served("tests.support.toy:Agree", "--max-sessions", 3, PYTHONPATH=str(kit.ROOT)) as server:
        settings = {"env": "forkgym/OpenEnv-v0", "env_args": {"url": server.url}}
        _, (row,) = one_step(toy, "run", growth={"name": "every_turn"}, **settings)
        assert eventually(lambda: load(server) == (0, 0))
    assert row["forks"] and row["tool_calls"] and not row["errors"]
    assert "episodes wait for their turn" in caplog.text


def test_an_unforkable_environment_is_refused_when_the_config_loads(dice_file):
    with served(f"{dice_file}:Fixed") as server, pytest.raises(UsageError, match="be forked"):
        forkgym.train(env=OpenEnv, env_args={"url": server.url}, model="m", algo="arpo")


def test_the_servers_failure_is_an_error_and_the_models_mistake_is_not(dice):
    env = OpenEnv(url=dice.url)
    env.reset()
    assert env.step("roll(sides=3)")[0].startswith("Error: wrong arguments")
    with pytest.raises(EnvError, match="the database is down"):
        env.step("fail()")
    env.close()


def test_no_answer_is_served_and_no_row_is_taken(dice):
    async def run():
        async with aiohttp.ClientSession() as client, client.ws_connect(f"{dice.url}/ws") as ws:
            assert (await ask(ws, "reset", task={"secret": "x"}))["code"] == "VALIDATION_ERROR"
            return await ask(ws, "reset", task=2), await ask(ws, "state")

    assert "answer" not in json.dumps([page(f"{dice.url}/tasks"), asyncio.run(run())])


GARBAGE = [
    *("", "{", "[]", "null", "[" * 3000, '{"type": ["a"]}', '{"type": "step", "data": 3}'),
    *('{"type": "step", "data": {"message": NaN}}', '{"type": "step", "data": {}}'),
    '{"type": "step", "data": {"message": {"tool_calls": [3]}}}',
    '{"type": "reset", "data": {"seed": -1}}',
    '{"type": "reset", "data": {"task": "\\ud800"}}',
    '{"type": "reset", "data": {"fork": "guess"}}',
]


def test_clients_that_send_garbage_or_vanish_harm_no_other_and_leak_nothing(dice):
    async def run():
        async with aiohttp.ClientSession() as client:
            for number in range(40):
                ws = await client.ws_connect(f"{dice.url}/ws")
                raw = ws.get_extra_info("socket").dup()
                await ask(ws, "reset")
                await ask(ws, "fork")
                for text in GARBAGE:
                    await (ws.send_bytes(text.encode()) if number % 2 else ws.send_str(text))
                    assert (await ws.receive_json())["type"] == "error"
                assert (await ask(ws, "state"))["step_count"] == 0
                if number % 4 == 0:
                    await ws.send_str("x" * 5000)
                    assert (await ws.receive()).data == 1009
                elif number % 4 == 1:
                    await ws.send_json({"type": "step", "data": {"message": "wait()"}})
                elif number % 4 == 2:
                    raw.send(b"\xff" * 64)
                with raw, contextlib.suppress(OSError):
                    raw.shutdown(socket.SHUT_RDWR)
                await ws.close()
                assert await asyncio.to_thread(eventually, lambda: load(dice) == (1, 0))

    def usage():
        return (server := psutil.Process(dice.pid)).num_fds(), server.num_threads()

    env = OpenEnv(url=dice.url)
    env.reset(seed=0)
    rolled = env.step("roll()")[0]
    env.reset(seed=0)
    before = usage()
    asyncio.run(run())
    assert eventually(lambda: all(now <= then for now, then in zip(usage(), before, strict=True)))
    assert env.step("roll()")[0] == rolled
    env.close()


def test_the_limits_on_sessions_forks_and_idle_time(dice_file):
    async def run(server):
        async with aiohttp.ClientSession() as client:
            first, second = [await client.ws_connect(f"{server.url}/ws") for _ in range(2)]
            assert (await second.receive_json())["data"]["code"] == "CAPACITY_REACHED"
            await ask(first, "reset")
            await ask(first, "fork")
            assert (await ask(first, "fork"))["code"] == "CAPACITY_REACHED"
            await first.send_json({"type": "close"})
            await first.receive()
            assert load(server) == (0, 1)
            idle = await client.ws_connect(f"{server.url}/ws")
            assert "idle" in (await idle.receive_json())["data"]["message"]

    flags = ("--max-sessions", 1, "--max-forks", 1, "--idle-seconds", 3)
    with served(f"{dice_file}:Dice", *flags) as server:
        asyncio.run(run(server))
        assert eventually(lambda: load(server) == (0, 0))


async def status(url, **headers):
    async with aiohttp.ClientSession() as client, client.get(url, headers=headers) as response:
        return response.status


def test_nothing_but_its_health_is_served_without_the_secret_in_its_address(dice):
    root = dice.url.rpartition("/")[0]
    for start in (root, f"{root}/guess", dice.url[:-1], f"{dice.url}0"):
        for path in ("/", "/ws", "/mcp", "/tasks", "/metadata", "/schema", "/forkgym"):
            assert asyncio.run(status(start + path)) == 403
    assert page(f"{root}/health") == page(f"{dice.url}/health") == {"status": "healthy"}
    with pytest.raises(UsageError, match="the whole address"):
        forkgym.run(OpenEnv, lambda *_: "", {"id": 0}, env_args={"url": root})


def test_the_secret_is_not_stored_and_a_run_resumes_with_the_next_one(dice_file):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    settings = {"env": "forkgym/OpenEnv-v0", "model": "m", "out": "run", "quiet": True}
    asked, secrets = [], set()
    with serve(lambda *_: asked.append(1) or chat("Done")) as model:
        for _ in range(2):
            with served(f"{dice_file}:Dice", "--port", port) as server:
                forkgym.evaluate(env_args={"url": server.url}, base_url=model, **settings)
                secrets.add(server.url.rpartition("/")[2])
    assert (len(secrets), len(asked)) == (2, 4)
    assert not any(each in path.read_text() for path in Path("run").iterdir() for each in secrets)


def test_a_web_page_cannot_play(dice):
    for headers in ({"Origin": "http://site.test"}, {"Host": "site.test"}):
        assert asyncio.run(status(f"{dice.url}/ws", **headers)) == 403


def test_a_token_is_needed_beyond_loopback_and_is_never_stored(dice_file, monkeypatch):
    refused = kit.cli("serve", f"{dice_file}:Dice", "--host", "0.0.0.0")
    assert refused.returncode == 2 and "needs a token" in refused.stderr
    with served(f"{dice_file}:Dice", FORKGYM_TOKEN=TOKEN) as server:
        for path in ("/ws", "/tasks", "/metadata"):
            assert asyncio.run(status(server.url + path, Authorization=f"Bearer {TOKEN}x")) == 401
        settings = {"env": OpenEnv, "model": lambda *_: "Done", "quiet": True, "out": "run"}
        with pytest.raises(UsageError, match="token_env"):
            forkgym.evaluate(env_args={"url": server.url}, **settings)
        monkeypatch.setenv("MY_TOKEN", TOKEN)
        arguments = {"url": server.url, "token_env": "MY_TOKEN"}
        assert forkgym.evaluate(env_args=arguments, **settings)["success_rate"] == 1
    assert not any(TOKEN in path.read_text() for path in Path("run").iterdir())
    with pytest.raises(UsageError, match="No OpenEnv server answers"):
        forkgym.evaluate(env_args=arguments, **settings)


def test_rows_choose_among_the_servers_tasks_and_keep_their_splits(directory):
    rows = [{"id": "test-1", "split": "train"}, {"id": "train-0"}]
    forkgym.export(OpenEnv, "tasks", "tasks.jsonl", env_args={"url": directory.url}, data=rows)
    with pytest.raises(UsageError, match="one of the server's tasks"):
        forkgym.run(OpenEnv, lambda *_: "", {"id": "none"}, env_args={"url": directory.url})
    assert [task.split for task in read_tasks("tasks.jsonl")] == ["test", "train"]


def test_forks_that_were_closed_do_not_pile_up(dice):
    env = OpenEnv(url=dice.url)
    for _ in range(5):
        env.reset()
        forkgym.fork(env).close()
        gc.collect()
    assert load(dice) == (1, 1)
    env.close()
