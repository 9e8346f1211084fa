"""A vLLM server that is busy is waited for, and one that will never answer is not."""

import asyncio
import contextlib
import socket
import subprocess
import sys

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from benchmarks.cluster.server import started
from forkgym.agents.vllm.generator import Generator, Serving
from forkgym.agents.vllm.watchdog import Silent, Stalled
from forkgym.core import ports
from forkgym.core.errors import PolicyError, UsageError
from forkgym.core.llm_client.client import Client
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.sampling import Sampling, affinity
from tests.support import kit
from tests.support.faulty_server import serve
from tests.support.stand_in import publish, replicas_of, true_versions


async def say(sampler, tree=0, prompt=(1, 2, 3)):
    affinity.set(tree)
    return await sampler.complete(prompt, Sampling(), seed=tree, stop_ids=(2,))


async def until(condition):
    while not condition():
        await asyncio.sleep(0.02)


CROWD = """
import asyncio, resource, sys
from benchmarks.cluster.server import started
from forkgym.core.sampling import Sampling
from tests.support.stand_in import replicas_of

async def crowd(server, in_flight):
    async with replicas_of(server) as replicas:
        server.inject(hang=True)
        asked = (replicas.complete([1], Sampling(), seed=0, stop_ids=()) for _ in range(2048))
        replies = asyncio.gather(*asked)
        while server.stats()["in_flight"] < in_flight and not replies.done():
            await asyncio.sleep(0.05)
        assert await replicas.members[0].is_up()
        server.inject(hang=False)
        print(len(await replies), server.stats()["peak_in_flight"])

with started(reply_tokens=2) as server:
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, int(sys.argv[1])))
    asyncio.run(crowd(server, int(sys.argv[2])))
"""


@pytest.mark.long
@pytest.mark.parametrize(("hard_limit", "in_flight"), [(4096, 2048), (1024, 512)])
def test_2048_requests_succeed_whatever_the_limit_on_open_files(hard_limit, in_flight):
    command = [sys.executable, "-c", CROWD, str(hard_limit), str(in_flight)]
    printed = subprocess.check_output(command, cwd=kit.ROOT, text=True)
    assert printed.split() == ["2048", str(in_flight)]


def test_a_request_may_be_queued_for_longer_than_the_timeout():
    async def run(server):
        async with replicas_of(server, timeout=1) as replicas:
            return await asyncio.gather(say(replicas), say(replicas))

    # Each takes 1.2 seconds, so even the first gets no reply within the timeout.
    with started(reply_tokens=120, max_running=1) as server:
        assert [len(reply.ids) for reply in asyncio.run(run(server))] == [120, 120]
        assert server.stats()["requests"] == 2


def test_a_bad_request_to_a_slow_server_does_not_lose_it():
    async def run(slow, other):
        async with replicas_of(slow, other, timeout=0.2) as replicas:
            slow.inject(page_seconds=0.5)
            with pytest.raises(PolicyError, match="maximum context length"):
                await say(replicas, prompt=range(9))
            assert len(replicas.live) == 2

    with started(max_model_len=8) as slow:
        asyncio.run(run(slow, slow))


def test_a_hung_engine_loses_its_work_and_is_taken_back_only_when_it_computes():
    async def run(hung, other):
        async with replicas_of(hung, other, timeout=0.5) as replicas:
            expected = await say(replicas.members[1])
            hung.inject(hang=True)
            assert await say(replicas) == expected
            assert replicas.live == replicas.members[1:]
            await until(lambda: hung.stats()["requests"] >= 2)  # its `/health` has answered
            assert replicas.live == replicas.members[1:]
            hung.inject(hang=False)
            await until(lambda: len(replicas.live) == 2)
        async with replicas_of(hung, timeout=0.5) as alone:
            hung.inject(hang=True)
            with pytest.raises(Stalled, match="computed no token"):
                await say(alone)

    with started(reply_tokens=3) as hung, started(reply_tokens=3) as other:
        asyncio.run(run(hung, other))


def test_a_host_that_accepts_no_connection_is_given_up_long_before_the_timeout(monkeypatch):
    monkeypatch.setattr("forkgym.agents.vllm.watchdog.UNREACHABLE_SECONDS", 0.3)
    monkeypatch.setattr("forkgym.agents.vllm.watchdog._LOOK_SECONDS", 0.1)

    async def run(port):
        client = Client(f"http://127.0.0.1:{port}/v1", ServerSettings(timeout=3600))
        try:
            await say(Generator(client, Serving("m")))
        finally:
            await client.close()

    # The request fills the backlog. Later connections get no answer, as from a host that is gone.
    deaf = socket.create_server(("127.0.0.1", 0), backlog=0)
    with deaf, pytest.raises(Silent, match="cannot be reached"):
        asyncio.run(run(deaf.getsockname()[1]))


def test_a_reply_goes_on_through_a_reload_and_the_prompt_is_not_echoed():
    async def run(server):
        async with replicas_of(server) as replicas:
            await publish(replicas, 1, is_adapter=False)
            replying = asyncio.gather(*(say(replicas, n, range(20_000)) for n in range(16)))
            await until(lambda: server.stats()["generated_tokens"] > 32)
            server.inject(hang=True)
            await publish(replicas, 2, is_adapter=False)
            server.inject(hang=False)
            assert true_versions(*await replying) == {1, 2}

    with started(reply_tokens=60, prefill_ms=0) as server:
        asyncio.run(run(server))
        stats = server.stats()
    assert stats["bytes_out"] < stats["bytes_in"] / 10
    assert stats["routes"]["/weight_info"] < stats["requests"]


@pytest.mark.parametrize(("is_adapter", "vllm"), [(True, 32), (False, 32), (False, 33)])
def test_a_sampler_that_has_not_heard_of_new_weights_records_no_wrong_version(is_adapter, vllm):
    async def run(server):
        async with replicas_of(server) as replicas:
            (member,) = replicas.members

            async def refresh():
                informed.follow(member.serving)

            await publish(replicas, 1, is_adapter=is_adapter)
            deaf = Generator(member.client, member.serving)
            informed = Generator(member.client, member.serving, refresh)
            await publish(replicas, 2, is_adapter=is_adapter)
            with pytest.raises((PolicyError, UsageError), match=r"lost the weights|does not exist"):
                await say(deaf)
            assert true_versions(await say(informed)) == {2}
            looks = server.stats()["routes"].get("/weight_info", 0)
            await say(informed)
            has_asked = server.stats()["routes"].get("/weight_info", 0) > looks
            assert has_asked == (not is_adapter and vllm == 32)
            server.inject(forget=True)
            assert true_versions(await say(replicas)) == {2}

    with started(reply_tokens=3, minor_version=vllm) as server:
        asyncio.run(run(server))


def test_a_server_that_takes_any_name_for_its_base_model_is_found_out():
    async def run(server):
        async with replicas_of(server) as replicas:
            await publish(replicas, 1, is_adapter=True)
            await say(replicas.members[0])

    reply = {"model": "m", "choices": [{"token_ids": [5], "finish_reason": "stop"}]}
    with serve(lambda *_: reply, [{"id": "m", "max_model_len": 9}]) as url:
        server = type("Server", (), {"url": url})
        with pytest.raises(PolicyError, match="lost the weights"):
            asyncio.run(run(server))


@pytest.mark.parametrize("is_local", [True, False])
def test_no_proxy_is_sent_a_local_servers_calls_or_a_secret_path(is_local, monkeypatch):
    async def call(url):
        client = Client(url, ServerSettings(retries=0))
        try:
            assert await client.post("/sleep", {}) == {"from": "server"}
            assert await client.page(f"{url}/health") == {"from": "server"}
        finally:
            await client.close()

    async def run():
        async with answering("proxy") as proxy, answering("server") as server:
            monkeypatch.setenv("http_proxy", proxy)
            for name in ("no_proxy", "NO_PROXY"):
                monkeypatch.delenv(name, raising=False)
            if is_local:
                await call(f"{server}/v1")
                return
            monkeypatch.setattr(ports, "is_loopback", lambda _: False)  # as on another node
            await call(f"{server}/{ports.new_secret()}/v1")
            ordinary = Client(f"{server}/v1", ServerSettings(retries=0))
            assert await ordinary.post("/sleep", {}) == {"from": "proxy"}
            await ordinary.close()

    asyncio.run(run())


@contextlib.asynccontextmanager
async def answering(name):
    """Yield the address of a server that gives its name on every route."""

    async def answer(_):
        return web.json_response({"from": name})

    async with RawTestServer(answer) as server:
        yield f"http://127.0.0.1:{server.port}"
