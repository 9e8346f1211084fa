"""Real Ray workers that call stand-in vLLM servers."""

import asyncio
import contextlib
from collections import Counter
from pathlib import Path

from benchmarks.cluster.server import started
from forkgym.agents.rendering.renderer import Renderer
from forkgym.agents.token_policy import TokenPolicy
from forkgym.algos import Flat
from forkgym.core import tree_format
from forkgym.core.task import Task
from forkgym.harness import resolve
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.rollout.setup import taskset_of
from tests.support import kit
from tests.support.stand_in import publish, replicas_of, true_versions

KEY = "sk-4f9a1c7e2b8d6035aa71"


class Run:
    """Grows trees on the workers, or in this process."""

    def __init__(self, config, taskset, policy, workers):
        self.config, self.taskset, self.policy, self.workers = config, taskset, policy, workers
        self.replicas = policy.sampler

    async def grow(self, tasks, episodes, *, here=False):
        rollouts = Rollouts(self.taskset.begin, self.policy, self.config, 0)
        self.usage = rollouts.usage
        tasks = [Task(id=number, prompt="Go") for number in range(tasks)]
        if here:
            return await Flat(episodes=episodes)(tasks, rollouts)
        return await self.workers.grow(Flat(episodes=episodes), tasks, rollouts)


@contextlib.asynccontextmanager
async def running(model, ray, *servers, **server):
    from forkgym.harness.rollout.ray.start import workers_of

    settings = {"env": f"{kit.ENVS}:Letters", "model": model, "ray": ray, "concurrency": 16}
    settings |= {"server": {"retries": 0, **server}, "sampling": {"max_tokens": 500}}
    config, objects = resolve.eval_config({}, settings)
    taskset = taskset_of(config, objects)
    await taskset.load()
    async with replicas_of(*servers, model=model, **server) as replicas:
        policy = TokenPolicy(Renderer.load(model, config.chat), replicas)
        async with workers_of(config, objects, taskset, policy) as workers:
            yield Run(taskset.fitted(config), taskset, policy, workers)


def turns(trees):
    every = [turn for tree in trees for turn in tree.turns()]
    assert not any(turn.error for turn in every)
    return every


def lines(trees):
    return [*map(tree_format.dumps, trees)]


async def in_flight(count, *servers):
    while sum(server.stats()["in_flight"] for server in servers) < count:
        await asyncio.sleep(0.05)


async def held(run, tasks, episodes, *servers):
    """Begin to grow trees, and wait until all slots are used by requests that the servers hold."""
    for server in servers:
        server.inject(hang=True)
    growing = asyncio.create_task(run.grow(tasks, episodes))
    await in_flight(min(16, tasks * episodes), *servers)
    return growing


def release(*servers):
    for server in servers:
        server.inject(hang=False)


async def few_tasks_use_all_slots_and_trees_spread_evenly(run, servers):
    growing = await held(run, 1, 20, *servers)
    assert sorted(server.stats()["in_flight"] for server in servers) == [0, 16]
    release(*servers)
    await growing
    assert max(server.stats()["peak_in_flight"] for server in servers) == 16
    growing = await held(run, 8, 2, *servers)
    assert [server.stats()["in_flight"] for server in servers] == [8, 8]
    release(*servers)
    await growing


async def a_request_keeps_its_adapter_and_a_later_job_has_the_new_one(run, servers):
    await publish(run.replicas, 1, is_adapter=True)
    growing = await held(run, 4, 2, *servers)
    await publish(run.replicas, 2, is_adapter=True)
    assert [len(server.stats()["adapters"]) for server in servers] == [2, 2]
    release(*servers)
    played = turns(await growing)
    assert Counter(turn.versions[0] for turn in played) == {1: 8, 2: 8}
    assert true_versions(*played) == {1, 2}
    assert run.usage.oldest == 1
    assert run.usage.tokens == sum(turn.action_length for turn in played)
    await publish(run.replicas, 3, is_adapter=True)
    assert [len(server.stats()["adapters"]) for server in servers] == [1, 1]
    await run.replicas.sleep()
    assert true_versions(*turns(await run.grow(2, 2))) == {3}
    for member in run.replicas.members:
        await member.tidy()


async def replies_go_on_through_reloads(run, servers):
    await publish(run.replicas, version := 4, is_adapter=False)
    growing = await held(run, 4, 2, *servers)
    release(*servers)
    while not growing.done():
        await asyncio.sleep(0.1)
        await publish(run.replicas, version := version + 1, is_adapter=False)
    played = turns(await growing)
    assert len(true_versions(*played)) > 1
    assert any(len(set(turn.versions)) > 1 for turn in played)
    assert true_versions(*turns(await run.grow(2, 2))) == {version}


async def a_restarted_and_a_dead_server_change_no_tree(run, servers):
    expected = lines(await run.grow(4, 2, here=True))
    servers[0].inject(forget=True)
    assert lines(await run.grow(4, 2)) == expected
    while len(run.replicas.live) < 2:
        await asyncio.sleep(0.05)
    growing = await held(run, 6, 2, *servers)
    assert servers[0].stats()["in_flight"]
    servers[0].process.kill()
    release(servers[1])
    assert lines(await growing)[:4] == expected


def test_workers_sample_for_themselves_and_record_true_versions(cluster, tiny, monkeypatch):
    from forkgym.agents.vllm.replicas import Replicas

    monkeypatch.setenv("SERVER_KEY", KEY)  # after the cluster has started, so its nodes lack it

    async def check(servers):
        import ray

        async with running(tiny, cluster, *servers, api_key_env="SERVER_KEY") as run:
            with monkeypatch.context() as patch:
                patch.delattr(Replicas, "complete")  # so that nothing can be relayed
                await few_tasks_use_all_slots_and_trees_spread_evenly(run, servers)
                await a_request_keeps_its_adapter_and_a_later_job_has_the_new_one(run, servers)
                await replies_go_on_through_reloads(run, servers)
            await a_restarted_and_a_dead_server_change_no_tree(run, servers)
            return Path(ray._private.worker._global_node.get_logs_dir_path())

    options = {"model": tiny, "reply_tokens": 30, "api_key": KEY}
    with started(**options) as first, started(**options) as second:
        folder = asyncio.run(check([first, second]))
    logs = [path for path in folder.rglob("*") if path.is_file()]
    assert logs and not any(KEY.encode() in path.read_bytes() for path in logs)


def test_a_worker_on_another_host_has_a_loopback_server_relayed(cluster, tiny, monkeypatch, caplog):
    monkeypatch.setattr("forkgym.harness.rollout.ray.servers.network_id", lambda: "elsewhere")

    async def check(server):
        async with running(tiny, cluster | {"workers": 1}, server) as run:
            await publish(run.replicas, 1, is_adapter=True)
            assert lines(await run.grow(2, 2)) == lines(await run.grow(2, 2, here=True))

    with started(model=tiny, reply_tokens=3) as server:
        asyncio.run(check(server))
        assert "/health" not in server.stats()["routes"]
    assert "cannot reach a vLLM server" in caplog.text
