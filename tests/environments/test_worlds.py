"""The real engines. Run these with `make test-worlds`."""

import asyncio
import contextlib
import inspect
import os
import signal
import socket
import tarfile

import psutil
import pytest

import forkgym
from forkgym import Message
from forkgym.core.concurrency import run_sync
from forkgym.core.errors import CrashError
from forkgym.envs import ALFWorld, ScienceWorld, TextWorld, resource_pool
from forkgym.envs.builtin.worlds.engine import Engine, _Host
from forkgym.envs.builtin.worlds.world import find_walkthrough, read_command
from tests.support import kit

NAMES = ["TextWorld", "ALFWorld", "ScienceWorld"]


@pytest.fixture(autouse=True)
def _no_spares():
    end_spares()
    yield
    end_spares()


def end_spares():
    run_sync(resource_pool.closing_idle(asyncio.sleep(0)))


def made(name):
    """The environment, and two of its tasks."""
    if name == "ScienceWorld":  # the paints are objects whose order has varied
        env = ScienceWorld()
        kinds = ("chemistry-mix-paint-secondary-color", "find-living-thing")
        return env, *(experiment(kind) for kind in kinds)
    env = getattr(forkgym.envs, name)(**kit.env_args(f"forkgym/{name}-v0"))
    return env, *list(env.load_tasks())[:2]


def experiment(kind):
    return {"id": kind, "kind": kind, "variation": 27, "simplifications": ""}


def processes(env):
    """Of its engine. The last one does the work."""
    host = psutil.Process(env.engine._host._process.pid)
    return [host, *host.children()]


def walkthrough(env, task):
    """All that the oracle's episode returns."""
    steps, said = [env.reset(seed=0, options={"task": task})], []
    while "success" not in steps[-1][-1] and len(said) < 100:
        reply = env.oracle(task, said)
        said.append(Message("assistant", run_sync(reply) if inspect.iscoroutine(reply) else reply))
        steps.append(env.step(said[-1]))
    assert steps[-1][-1]["success"]
    return steps


@pytest.mark.parametrize(
    "reply",
    [
        "Go north.",
        "I see a door.\n> go  north",
        "<action>go north</action> Then on.",
        "Action: go north",
    ],
)
def test_the_command_in_a_reply(reply):
    assert read_command(Message("assistant", reply)) == "go north"


@pytest.mark.worlds
@pytest.mark.parametrize("name", NAMES)
def test_the_walkthroughs_win_and_nothing_is_left_running(name):
    id = f"forkgym/{name}-v0"
    before = set(psutil.Process().children(recursive=True))
    summary = forkgym.evaluate(
        env=id, env_args=kit.env_args(id), model="oracle", limit=3, quiet=True
    )
    assert (summary["success_rate"], summary["mean_reward"]) == (1, pytest.approx(1))
    assert summary["errors"] == 0
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.worlds
@pytest.mark.parametrize(
    ("name", "file"),
    [*((n, f"worlds/{n.lower()}") for n in NAMES), ("ALFWorld", "published/gigpo_alfworld")],
)
def test_the_example_trains(name, file):
    small = {"tasks_per_step": 1, "validation": {"tasks": 0}, "max_turns": 2, "quiet": True}
    summary = forkgym.train(
        kit.ROOT / f"examples/{file}.toml",
        env_args=kit.env_args(f"forkgym/{name}-v0"),
        model=kit.save_model("long", max_position_embeddings=2**14),
        data=None if name != "ALFWorld" else unsplit_games(),
        growth={"episodes": 2},
        steps=1,
        out="run",
        **small,
    )
    (tree,) = forkgym.read_trees(summary["out"])
    assert len(tree.scored()) == 2


def unsplit_games():
    """The games at hand are all for validation."""
    games = ALFWorld(**kit.env_args("forkgym/ALFWorld-v0")).load_tasks()
    return [game | {"split": "train"} for game in games]


@pytest.mark.worlds
def test_scienceworlds_ports_ask_for_a_token():
    def answer(address):
        with socket.create_connection(address, timeout=30) as link:
            link.sendall(b"r\nu\njava.lang.String\nrj\ne\n")  # Py4J's request for a class
            return link.recv(1000)

    env, task, _ = made("ScienceWorld")
    with env:
        env.reset(options={"task": task})
        python, java = (
            next(c.laddr for c in each.net_connections() if c.status == psutil.CONN_LISTEN)
            for each in processes(env)
        )
        assert b"Authentication" in answer(java)
        # This one hangs up. If it were open, it would answer that it has no such object.
        with socket.create_connection(python, timeout=30) as link:
            link.sendall(b"c\np0\ntoString\ne\n")
            with contextlib.suppress(ConnectionResetError):
                assert link.recv(1000) == b""
        assert "room" in env.step("look around")[0]


@pytest.mark.worlds
def test_a_reply_cannot_reach_the_interpreters_own_commands():
    replies = ("save", "script", "look then save", "look. save", "look, save", "look \\", "quit")
    with TextWorld() as env:
        steps = kit.episode(env, "test-0", *replies, "take it", "look")
    assert all(step[0].startswith(("Give one", "That is not")) for step in steps[:-1])
    assert "-=" in steps[-1][0] and not os.listdir()


@pytest.mark.worlds
@pytest.mark.parametrize("name", NAMES)
def test_a_reused_engine_plays_as_a_fresh_one(name):
    env, task, other = made(name)
    with env:
        fresh = walkthrough(env, task)
        used = processes(env)
        walkthrough(env, other)
        kit.episode(env, task, "inventory")  # left in the middle
        end_spares()  # the oracle's
    with made(name)[0] as again:
        assert walkthrough(again, task) == fresh
        assert processes(again) == used


@pytest.mark.worlds
@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "hung"])
@pytest.mark.parametrize("name", NAMES)
def test_a_broken_engine_is_an_error_of_its_episode_alone(name, harm):
    (env, task, _), (beside, *_) = made(name), made(name)
    with env, beside:
        expected = kit.episode(env, task, "inventory")
        for each in (env, beside):
            each.reset(seed=0, options={"task": task})
        broken = processes(env)
        assert (broken[-1].name() == "java") == (name == "ScienceWorld")
        broken[-1].send_signal(harm)
        if harm == signal.SIGSTOP:
            env.engine.seconds = 0.5
        with pytest.raises(forkgym.EnvError, match="engine failed"):
            env.step("inventory")
        assert not any(process.is_running() for process in broken)
        assert [beside.step("inventory")] == expected
        env.engine.seconds = beside.engine.seconds
        assert kit.episode(env, task, "inventory") == expected


@pytest.mark.worlds
def test_a_run_leaves_a_killed_simulators_episode_out_of_its_means():
    before, killed = set(psutil.Process().children(recursive=True)), []

    async def script(task, messages):
        if not killed:
            started = set(psutil.Process().children(recursive=True)) - before
            killed.extend(process for process in started if process.name() == "java")
            killed[0].kill()
        return await ScienceWorld.oracle(task, messages)

    id = "forkgym/ScienceWorld-v0"
    summary = forkgym.evaluate(
        env=id, env_args=kit.env_args(id), model=script, limit=3, concurrency=1, quiet=True
    )
    assert (summary["errors"], summary["mean_reward"]) == (1, pytest.approx(1))
    assert len(killed) == 1 and set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.worlds
def test_a_simulator_that_died_while_idle_costs_no_episode():
    env, task, _ = made("ScienceWorld")
    with env:
        expected = kit.episode(env, task, "inventory")
        dead = processes(env)
    dead[-1].kill()
    with env:
        assert kit.episode(env, task, "inventory") == expected
    assert not any(process.is_running() for process in dead)


@pytest.mark.worlds
def test_an_engine_whose_step_was_cancelled_is_not_reused():
    env, task, _ = made("ScienceWorld")
    with env:
        env.reset(options={"task": task})
        busy = processes(env)
        busy[-1].suspend()
        with pytest.raises(TimeoutError):
            run_sync(asyncio.wait_for(env.astep("inventory"), 0.2))
    assert not any(process.is_running() for process in busy)


@pytest.mark.worlds
def test_a_failed_experiment_keeps_its_progress_and_cannot_be_reset():
    task = experiment("chemistry-mix-paint-secondary-color")
    with ScienceWorld() as env:
        steps = walkthrough(env, task)
        path = run_sync(find_walkthrough("ScienceWorld", task["kind"], 27, ""))
        *work, reset, failed = kit.episode(
            env, task, *path[: len(steps) - 2], "the reset task", "focus on air"
        )
    assert 0 < sum(step[1] for step in work) < 1
    assert reset[:3] == ("That command is not available.", 0, False)
    assert failed[1:3] == (0, True) and not failed[4]["success"]


@pytest.mark.worlds
@pytest.mark.parametrize(
    ("wrong", "said"), [({"simplifications": "simple"}, "simple"), ({"variation": 9999}, "9999")]
)
def test_an_experiment_that_does_not_exist_is_refused(wrong, said):
    with ScienceWorld() as env, pytest.raises(forkgym.UsageError, match=said):
        env.reset(options={"task": experiment("boil") | wrong})


@pytest.mark.worlds
def test_a_walkthrough_written_with_the_planners_ids_wins():
    with tarfile.open(kit.shared("data/alfworld/valid_unseen_games.tar.xz")) as games:
        games.extract(next(filter(tarfile.TarInfo.isfile, games)), filter="data")
    with ALFWorld(folder=".") as env:
        (task,) = env.load_tasks()
        assert task["split"] == "test"
        walkthrough(env, task)


@pytest.mark.worlds
def test_a_state_key_tells_where_the_agent_is_and_what_it_has_seen():
    env, task, _ = made("ALFWorld")
    with env:
        offered = env.reset(options={"task": task})[0].rpartition("Commands: ")[2].split("; ")
        a, *_, b = (command for command in offered if command.startswith("go to"))
        routes = ([a, b, a], [b, a], [a], [a, b])
        round_trip, direct, unexplored, elsewhere = (
            kit.episode(env, task, *route)[-1][4]["state_key"] for route in routes
        )
    assert round_trip == direct and len({direct, unexplored, elsewhere}) == 3


@pytest.mark.worlds
def test_the_oracle_waits_out_a_slow_slide():
    task = experiment("inclined-plane-friction-named-surfaces") | {"variation": 283}
    with ScienceWorld() as env:
        walkthrough(env, task)  # the gold path has 318 commands


@pytest.mark.parametrize(("failures", "kind"), [(1, forkgym.EnvError), (2, CrashError)])
def test_a_command_that_breaks_two_engines_is_the_models_doing(failures, kind, monkeypatch):
    asked = []

    async def ask(_, *call):
        asked.append(call[-1])
        if call == ("step", "jump") and asked.count("jump") <= failures:
            raise forkgym.EnvError("engine failed")

    async def play():
        engine = Engine("TextWorld")
        await engine.begin("start", "game")
        await engine.step("look")
        await engine.step("jump")

    monkeypatch.setattr(Engine, "_ask", ask)
    monkeypatch.setattr(_Host, "start", lambda _: asyncio.sleep(0))
    with pytest.raises(forkgym.EnvError) as raised:
        run_sync(play())
    assert raised.type is kind and asked == ["game", "look", "jump"] * 2
