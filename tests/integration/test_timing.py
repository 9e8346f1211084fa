"""Delays that are put into each part of a run show up there. Only lower bounds are asserted."""

import asyncio
import itertools
import json
import time
from pathlib import Path

import gymnasium
import pytest

import forkgym
from forkgym import Message, Task
from forkgym.algos import Clipped, Flat, Graph, Passes
from forkgym.core import Turn
from forkgym.envs import read_tasks
from forkgym.harness.backends.server_probes import ServerProbes
from forkgym.harness.config.schema import Budgets
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.runs import atomic, checkpoints
from forkgym.harness.training import step_files
from forkgym.harness.training.model import TrainedModel
from tests.integration.test_server_faults import FakeVllm
from tests.integration.test_server_faults import train as train_with_server
from tests.support import captured
from tests.support.serving import eventually
from tests.support.toy import one_step

DELAY = 0.2
MOST_OF_IT = DELAY / 2
"""On a loaded machine, the end of a delay may count as waiting for the event loop."""


class Slow(forkgym.Env):
    """Takes its time to start and to grade."""

    def load_tasks(self):
        return [{"id": number} for number in range(64)]

    async def start(self, task):
        await asyncio.sleep(DELAY)
        return "Go"

    async def respond(self, reply):
        self.finish(reply.content)

    def score(self, answer):
        time.sleep(DELAY)
        return self.np_random.random()


class Blocking(Slow):
    async def respond(self, reply):
        time.sleep(DELAY)
        self.finish()


class Plain(gymnasium.Env):
    def reset(self, *, seed=None, options=None):
        return "Go", {}

    def step(self, action):
        time.sleep(DELAY)
        return "", 1.0, True, False, {}


class SlowPolicy:
    async def act(self, request):
        await asyncio.sleep(DELAY)
        return Turn(message=Message("assistant", "yes"))


def times_of(env, episodes=1, **options):
    async def begin(task):
        return env(), None

    async def play():
        async with Rollouts(begin, SlowPolicy(), Budgets(concurrency=1), 0, **options) as rollouts:
            await Flat(episodes=episodes)([Task(id="0")], rollouts)
        return rollouts.usage.times

    return asyncio.run(play())


def test_an_episode_tells_its_activities_apart():
    first, second = times_of(Slow, episodes=2, timed=True)
    assert all(first.seconds[part] > MOST_OF_IT for part in ("tools", "sampling", "grading"))
    assert second.seconds["waiting_for_slot"] > 2 * DELAY + first.seconds["waiting_for_slot"]
    assert sum(second.seconds.values()) <= second.ended - second.began


def test_a_wrapped_environments_grading_is_timed_on_its_thread():
    (episode,) = times_of(lambda: gymnasium.Wrapper(Slow()), timed=True)
    assert episode.seconds["grading"] > MOST_OF_IT


def test_a_plain_environments_steps_count_as_tools():
    (episode,) = times_of(Plain, timed=True)
    assert episode.seconds["tools"] > MOST_OF_IT
    assert "grading" not in episode.seconds


def test_a_method_that_blocks_the_event_loop_is_found():
    (episode,) = times_of(Blocking, timed=True)
    assert episode.seconds["waiting_for_loop"] > MOST_OF_IT


def test_an_evaluation_keeps_no_times():
    assert times_of(Plain) == []


def lines_of(path):
    return Path(path).read_text().count("\n") if Path(path).exists() else 0


def delayed(function):
    def slower(*arguments):
        time.sleep(DELAY)
        return function(*arguments)

    return slower


def test_a_run_reports_the_delay_of_every_part(toy, monkeypatch, capsys):
    monkeypatch.setattr(TrainedModel, "save", delayed(TrainedModel.save))
    monkeypatch.setattr(TrainedModel, "make_room_to_learn", lambda _: asyncio.sleep(DELAY))
    monkeypatch.setattr(Clipped, "__call__", delayed(Clipped.__call__))
    monkeypatch.setattr(Graph, "__call__", delayed(Graph.__call__))
    settings = {"env": Slow, "algo": "graph", "steps": 2, "checkpoint_every": 1, "quiet": False}
    settings |= {"validation": {"tasks": 1, "every": 1}, "growth": {"episodes": 2}}
    settings["sampling"] = {"max_tokens": 20, "stop": [")", "."]}
    began = time.monotonic()
    _, rows = one_step(toy, "run", **settings)
    wall = time.monotonic() - began

    seconds = rows[1]["seconds_by"]
    for part in ("update", "weights", "checkpoint", "validation", "bookkeeping"):
        assert seconds[part] >= DELAY, part
    assert min(seconds["tools"], seconds["grading"]) > MOST_OF_IT
    assert seconds["sampling"] > 0
    summary = json.loads(Path("run/summary.json").read_text())
    in_steps = sum(sum(row["seconds_by"].values()) for row in rows)
    assert in_steps + 2 * DELAY < sum(summary["seconds_by"].values()) < wall
    assert summary["advice"]
    assert capsys.readouterr().out.count("grading") == 1
    assert "seconds" not in Path("run/trees.jsonl").read_text()


def test_an_agents_own_time_counts_as_tools(toy):
    import openai

    def agent(task, base_url):
        time.sleep(DELAY)
        client = openai.OpenAI(base_url=base_url, api_key="none")
        client.chat.completions.create(model="m", messages=[captured.user("Go")])
        return 1.0

    _, _, (row,) = captured.train(toy, agent, algo="graph", growth={"episodes": 2})
    assert row["seconds_by"]["tools"] > MOST_OF_IT
    assert row["seconds_by"]["sampling"] > 0


def test_servers_sample_while_their_new_weights_are_checked(tiny, letters, monkeypatch):
    server, check, overlaps = FakeVllm(tiny), ServerProbes.check, []

    def is_playing_with_first_update():
        return any(body.get("stop") and body["model"].endswith("v1") for body in server.bodies)

    async def check_once_sampling(self, member):
        if member.version == 1:
            overlaps.append(await asyncio.to_thread(eventually, is_playing_with_first_update))
        await check(self, member)

    monkeypatch.setattr(ServerProbes, "check", check_once_sampling)
    train_with_server(server, letters | {"validation": {"tasks": 0}})
    assert overlaps == [True]


def test_servers_sample_while_a_step_is_saved_and_the_checkpoint_agrees(tiny, letters, monkeypatch):
    server, save, states = FakeVllm(tiny), checkpoints.save, []

    def sampled_by_first_update():
        return any(body.get("stop") and body["model"].endswith("v1") for body in server.bodies)

    def save_once_sampling(run, state, *others):
        assert eventually(sampled_by_first_update)
        rows = read_tasks(run / "metrics.jsonl")
        states.append((state.step, state.started, len(rows), len([*forkgym.read_trees(run)])))
        assert state.sizes["trees.jsonl"] == atomic.size(run / "trees.jsonl")
        save(run, state, *others)

    letters["validation"] = {"tasks": 0}
    monkeypatch.setattr(checkpoints, "save", save_once_sampling)
    train_with_server(server, letters)
    assert states[:2] == [(1, 1, 1, 2), (2, 2, 2, 4)]


def test_an_asynchronous_run_writes_trees_during_the_update_and_resumes_past_a_failed_one(
    toy, monkeypatch
):
    update, updates = Passes.__call__, itertools.count(1)

    def update_once_written(*arguments):
        number = next(updates)
        if number <= 2:
            assert eventually(lambda: lines_of("run/trees.jsonl") == 2 * number)
        if number == 2:
            raise RuntimeError("The update failed.")
        return update(*arguments)

    monkeypatch.setattr(step_files, "_FIRST_PAUSE_SECONDS", 0)
    monkeypatch.setattr(Passes, "__call__", update_once_written)
    settings = {"algo": "graph", "growth": {"episodes": 2}, "staleness": 1, "checkpoint_every": 1}
    with pytest.raises(RuntimeError, match="The update failed"):
        one_step(toy, "run", steps=2, **settings)
    assert checkpoints.steps(Path("run")) == [1]

    trees, rows = one_step(toy, "run", steps=2, **settings)
    assert [tree.meta["step"] for tree in trees] == [1, 1, 2, 2]
    assert all(tree.roots[0].advantages for tree in trees)
    assert [row["step"] for row in rows] == [1, 2]


def test_a_step_whose_trees_cannot_be_written_gets_no_checkpoint(tiny, letters, monkeypatch):
    def full(path, lines):
        raise OSError("No space left on device")

    letters["validation"] = {"tasks": 0}
    monkeypatch.setattr(atomic, "append", full)
    with pytest.raises(OSError, match="No space"):
        train_with_server(FakeVllm(tiny), letters)
    assert not checkpoints.steps(Path("run"))
