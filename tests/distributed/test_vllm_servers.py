"""Real vLLM servers that forkgym starts, with a tiny model: replicas, full weights and sleep."""

import asyncio
import os
import signal

import aiohttp
import psutil
import pytest
import torch

import forkgym
from forkgym import ForkgymError, UsageError
from forkgym.agents.vllm.replicas import Replicas
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.core.errors import MismatchError
from forkgym.core.llm_client.client import Client
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.sampling import Sampling
from forkgym.envs import read_tasks
from forkgym.harness import resolve
from forkgym.harness.backends.backend import Backend
from tests.support import kit
from tests.support.full_weights import imitate

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]
SIZES = {"hidden_size": 128, "head_dim": 64, "num_attention_heads": 2, "initializer_range": 0.05}
SIZES["eos_token_id"] = [*range(60)]  # so that a random reply soon ends
VLLM = {"python": str(kit.ROOT / ".venv-vllm/bin/python")}
VLLM["args"] = ["--dtype", "float32", "--enforce-eager", "--block-size", "32"]
PROMPT = [*range(1, 100)]  # over a block, or a stale cache would not show


@pytest.fixture(autouse=True)
def _on_a_cpu(monkeypatch):
    variables = {"VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1"}
    for name, value in (variables | {"GLOO_SOCKET_IFNAME": "lo"}).items():
        monkeypatch.setenv(name, value)


def servers():
    children = psutil.Process().children()
    return [each for each in children if any("api_server" in word for word in each.cmdline())]


class Fatal(forkgym.Env):
    """A system prompt that is long enough to fill some blocks of the server's cache."""

    starts = 0

    async def start(self, task):
        Fatal.starts += 1
        if Fatal.starts == 12:
            os.killpg(servers()[0].pid, signal.SIGKILL)
        return "Go"

    def score(self, answer):
        return len(answer) % 2


def test_a_replica_is_killed_in_mid_run_and_returns_with_the_current_weights(caplog):
    Fatal.starts = 0

    async def pausing(tasks, rollouts):
        while "is lost" in caplog.text and "is back" not in caplog.text:
            await asyncio.sleep(1)
        return await forkgym.algos.Flat(episodes=4)(tasks, rollouts)

    settings = {"steps": 4, "tasks_per_step": 2, "validation": {"tasks": 0}, "quiet": True}
    settings |= {"learner": {"lr": 0.01}, "vllm": VLLM | {"start": 2}, "server": {"retries": 0}}
    model = kit.save_model("model", **SIZES)
    forkgym.train(env=Fatal, model=model, growth=pausing, out="run", **settings)
    rows = read_tasks("run/metrics.jsonl")
    assert [(row["episodes"], row["errors"]) for row in rows] == [(8, 0)] * 4
    assert max(row["logprob_gap_max"] for row in rows) < 1e-3
    assert len({tree.task.id for tree in forkgym.read_trees("run")}) == 8
    assert "is back" in caplog.text and not servers()
    assert "fgkey" not in caplog.text and "run/logs/vllm-" in caplog.text


def test_full_weights_with_the_traps_of_a_reload(tmp_path):
    base = kit.save_model("model", **SIZES)
    size = len(kit.tokenizer())
    models = [kit.model(vocab_size=size, **SIZES) for _ in range(2)]
    with torch.no_grad():
        for weight in models[1].parameters():
            weight *= 1.5
    models[1].save_pretrained(other := tmp_path / "other")
    config, *_ = resolve.eval_config({}, {"env": "e", "model": base, "vllm": VLLM | {"start": 1}})

    def gaps(reply, version):
        plain = kit.plain_logprobs(models[version], PROMPT, reply.ids).tolist()
        rows = zip(plain, reply.logprobs, reply.versions, strict=True)
        return [abs(ours - theirs) for ours, theirs, own in rows if own == version]

    async def run():
        async with Backend(config) as backend:
            pool = await backend.vllm()
            (member,) = pool.members
            root, _, _ = member.client.url.rsplit("/", 2)
            for path in ("/v1/completions", "/pause", "/collective_rpc"):
                async with aiohttp.request("POST", root + path) as response:
                    assert response.status == 403

            def say(count):
                return pool.complete(PROMPT, Sampling(max_tokens=count), seed=0, stop_ids=())

            assert max(gaps(await say(8), 0)) < 1e-3
            with pytest.raises(ForkgymError, match="no whole model"):
                await member.use_weights(tmp_path, 1)
            await pool.load(lambda each: each.use_weights(tmp_path / "model", 0))

            long = asyncio.ensure_future(say(1500))
            await asyncio.sleep(0.5)
            await pool.load(lambda each: each.use_weights(other, 1))
            reply = await long
            assert len(reply.ids) == 1500 and max(gaps(reply, 0)) < 1e-3 > max(gaps(reply, 1))

            await pool.sleep()
            assert (await member.client.page(member.client.url[:-2] + "is_sleeping"))["is_sleeping"]
            assert max(gaps(await say(8), 1)) < 1e-3

            # As after a restart: it answers as ever, but from the base model.
            await member.control("/update_weight_version", {"new_version": "default"})
            assert max(gaps(await say(8), 1)) < 1e-3 and await member.has_its_weights()

            stranger = await VllmSampler.connect(backend.client(member.client.url), config.model)
            with pytest.raises(MismatchError, match="weights of a training run"):
                await stranger.check_is_base()
            await member.tidy()
            await stranger.check_is_base()
            assert max(gaps(await say(8), 0)) < 1e-3

            settings = {"steps": 3, "tasks_per_step": 2, "validation": {"tasks": 0}, "quiet": True}
            settings |= {"learner": {"lr": 0.001, "lora_rank": 0}, "base_url": member.client.url}
            for out, more in (("asleep", {"vllm": {"sleep": True}}), ("ahead", {"staleness": 1})):
                Fatal.starts = 100
                await asyncio.to_thread(
                    forkgym.train, env=Fatal, model=base, out=out, **settings, **more
                )
                rows = read_tasks(f"{out}/metrics.jsonl")
                assert max(row.get("logprob_gap_max", 0) for row in rows) < 1e-3
                assert all(row["grad_norm"] and not row["errors"] for row in rows)
                await stranger.check_is_base()

    asyncio.run(run())


def test_ray_workers_train_against_the_server_and_a_long_queue_is_no_error(cluster, monkeypatch):
    base = kit.save_model("model", **SIZES)
    vllm = VLLM | {"start": 1, "args": [*VLLM["args"], "--enable-lora"]}
    config, *_ = resolve.eval_config({}, {"env": "e", "model": base, "vllm": vllm})

    async def run():
        async with Backend(config) as backend:
            pool = await backend.vllm()
            url, sampling = pool.members[0].client.url, Sampling(max_tokens=2)
            crowd = (pool.complete([1, 2], sampling, seed=n, stop_ids=()) for n in range(2048))
            assert {len(reply.ids) for reply in await asyncio.gather(*crowd)} == {2}

            # Only the server's counters of tokens can tell that this request is being worked on.
            hurried = Client(url, ServerSettings(timeout=2, retries=0))
            backend.push_async_callback(hurried.close)
            member = await VllmSampler.connect(hurried, base)
            long = await member.complete([1], Sampling(max_tokens=2000), seed=0, stop_ids=())
            assert len(long.ids) == 2000

            monkeypatch.delattr(Replicas, "complete")  # so that nothing can be relayed
            settings = {"env": f"{kit.ENVS}:Letters", "model": base, "base_url": url}
            settings |= {"steps": 3, "tasks_per_step": 4, "validation": {"tasks": 2}}
            # The default method replays old trees, whose gaps say nothing about the server.
            settings |= {"algo": "dr_grpo", "credit": imitate, "growth": {"episodes": 4}}
            settings |= {"ray": cluster, "quiet": True}
            for out, rank, staleness in (("adapter", 8, 0), ("full", 0, 1)):
                learner = {"lr": 0.001, "lora_rank": rank, "max_logprob_gap": 1e-3}
                more = {"learner": learner, "staleness": staleness}
                await asyncio.to_thread(forkgym.train, out=out, **settings, **more)
                rows = read_tasks(f"{out}/metrics.jsonl")
                assert max(row.get("logprob_gap_max", 0) for row in rows) < 1e-3
                assert all(row["grad_norm"] and not row["errors"] for row in rows)
            assert all("logprob_gap_max" in row for row in read_tasks("adapter/metrics.jsonl"))
            assert not any(row["stale_tasks"] for row in rows)

    asyncio.run(run())


def test_a_server_that_does_not_start_says_why():
    with pytest.raises(UsageError, match="No module named 'vllm'"):
        forkgym.evaluate(env=Fatal, model="m", vllm={"start": 1})
