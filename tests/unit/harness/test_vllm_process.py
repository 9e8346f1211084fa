"""Starting and replacing a server, with a stand-in that fails when it is told to."""

import asyncio
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import psutil
import pytest

from forkgym import ForkgymError, UsageError
from forkgym.agents.vllm.replicas import Replicas
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.watchdog import Stalled
from forkgym.core.llm_client.client import Client
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.harness import resolve
from forkgym.harness.backends import vllm_process
from tests.support.cards import STAND_INS, list_cards

KEY = "a8Xk29fLq0zPw7Tb"


@pytest.fixture
def launcher(monkeypatch, tmp_path):
    monkeypatch.setenv("PYTHONPATH", str(STAND_INS))
    vllm = {"start": 1, "args": ["--api-key", KEY]}
    config, _ = resolve.eval_config({}, {"env": "e", "model": "m", "vllm": vllm})
    return vllm_process.Launcher(config, 3, "5,6", tmp_path)


async def facts(launcher):
    async with aiohttp.request("GET", launcher.url) as response:
        return await response.json()


def test_a_failed_start_shows_the_cause_and_names_a_log_without_secrets(launcher, tmp_path):
    Path("broken").touch()
    with pytest.raises(UsageError) as raised:
        asyncio.run(launcher.start())
    said, log = str(raised.value), tmp_path / "logs/vllm-3.log"
    assert str(log) in said and "the engine has no memory" in said
    assert said.endswith("see the root cause above") and said.count("a frame") < 20
    kept = log.read_text()
    assert kept.count("a frame") == 40 and kept.count("<secret>") == 2
    assert KEY not in kept and "fgkey" not in kept


def test_a_steady_server_is_always_replaced_and_a_failing_one_given_up(
    launcher, monkeypatch, tmp_path, caplog
):
    monkeypatch.setattr(vllm_process, "_MOST_FAILURES", 1)

    async def lose_and_restart():
        os.kill((await facts(launcher))["pid"], signal.SIGKILL)
        await launcher.restart()

    async def run():
        await launcher.start()
        try:
            assert (await facts(launcher))["cards"] == "5,6"
            if shutil.which("ss"):
                port = f"sport = :{urlsplit(launcher.url).port}"
                backlog = subprocess.check_output(["ss", "-Hltn", port], text=True).split()[2]
                most = int(Path("/proc/sys/net/core/somaxconn").read_text())
                assert int(backlog) == min(most, 2**14)
            with monkeypatch.context() as patch:
                patch.setattr(vllm_process, "_STEADY_SECONDS", 0)
                await lose_and_restart()
                await lose_and_restart()
            with pytest.raises(ForkgymError, match=r"have not helped.*vllm-3\.log"):
                await lose_and_restart()
        finally:
            await launcher.close()

    asyncio.run(run())
    assert caplog.text.count("vllm-3.log, and ends") == 2
    assert "GET" not in (tmp_path / "logs/vllm-3.log").read_text()


@pytest.mark.parametrize(("is_apart", "backend"), [(False, "ipc"), (True, "nccl")])
def test_only_a_server_on_the_first_ranks_node_takes_ipc(monkeypatch, tmp_path, is_apart, backend):
    list_cards(monkeypatch, tmp_path, 80)
    given = {"env": "e", "model": "m", "vllm": {"start": 1, "sleep": True}}
    config, _ = resolve.train_config({}, given | {"learner": {"lora_rank": 0}})
    command = vllm_process.Launcher(config, 0, "0", is_apart=is_apart).command()
    assert f'{{"backend": "{backend}"}}' in command


def test_a_stalled_server_is_ended_by_the_run_and_replaced_by_its_node(
    launcher, monkeypatch, caplog
):
    monkeypatch.setattr(vllm_process, "_WATCH_SECONDS", 0.1)

    async def run():
        await launcher.start()
        keeping = asyncio.create_task(launcher.keep_running())
        client = Client(launcher.url, ServerSettings(retries=0))
        member = VllmSampler(client, "m", None, None)
        replicas = Replicas([member], patience=60)  # with no `restart`, as on a cluster
        try:
            first = (await facts(launcher))["pid"]
            assert await replicas.has_failed(member, Stalled("It computes nothing."))
            async with asyncio.timeout(60):
                while "started again" not in caplog.text or not await launcher._answers():
                    await asyncio.sleep(0.1)
            assert (await facts(launcher))["pid"] != first
        finally:
            keeping.cancel()
            await replicas.close()
            await client.close()
            await launcher.close()

    asyncio.run(run())
    assert "has found this server stuck" in caplog.text


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux signals a parent's death")
def test_a_server_ends_even_if_its_watchdog_is_killed(launcher):
    async def run():
        await launcher.start()
        try:
            server = psutil.Process((await facts(launcher))["pid"])
            server.parent().kill()
            async with asyncio.timeout(60):
                while await launcher._answers():
                    await asyncio.sleep(0.1)
        finally:
            await launcher.close()

    asyncio.run(run())
