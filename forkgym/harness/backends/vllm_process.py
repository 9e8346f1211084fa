"""A vLLM server that forkgym starts, watches and stops."""

import asyncio
import contextlib
import os
import signal
import socket
import sys
import tempfile
import time

import aiohttp

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.model_folders import adapter_config, base_of
from forkgym.core.ports import loopback_variables, new_secret
from forkgym.harness.backends.vllm_guard import forkgym_guard
from forkgym.harness.config.schema import RunConfig, TrainConfig

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_STARTS = 4
_GRACE_SECONDS = 10
_SHOWN_LOG_BYTES = 2000
# A watchdog that runs the server, and kills it when the watchdog's stdin closes. That happens when
# forkgym ends, even by a kill. The server would otherwise keep its GPU.
_WATCH = """
import os, signal, subprocess, sys, threading
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
threading.Thread(target=lambda: (os.read(0, 1), os.killpg(0, signal.SIGKILL)), daemon=True).start()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os._exit(server.wait() and 1)
"""
_OF_TORCHRUN = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class Launcher:
    """Starts, restarts and stops one vLLM server, on a free local port and below a secret path."""

    def __init__(self, config: RunConfig, number: int) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        self._secret = new_secret()
        self.url = f"http://127.0.0.1:{self._port}/{self._secret}/v1"
        self._config, self._number = config, number
        self._process: asyncio.subprocess.Process | None = None
        self._starts = 0

    async def start(self) -> None:
        """Start the server and wait until it answers. If it is running, it is stopped first."""
        await self.stop()
        if (starts := self._starts) == _STARTS:
            raise ForkgymError(f"It has failed {starts} times.")
        self._starts += 1
        deadline = time.monotonic() + self._config.vllm.patience
        with tempfile.TemporaryFile() as log:
            await uninterrupted(self._spawn(log.fileno()))
            assert self._process is not None
            while not await self._answers():
                if self._process.returncode is not None or time.monotonic() > deadline:
                    start = max(0, os.fstat(log.fileno()).st_size - _SHOWN_LOG_BYTES)
                    said = os.pread(log.fileno(), _SHOWN_LOG_BYTES, start).decode(errors="replace")
                    how = "in vllm.patience" if self._process.returncode is None else "at all"
                    raise UsageError(f"vLLM did not start {how}. Its last words:\n{said.strip()}")
                await asyncio.sleep(0.5)

    async def stop(self) -> None:
        """Stop the server and its worker processes, if it is running."""
        process, self._process = self._process, None
        if process is None:
            return
        for kind in (signal.SIGTERM, signal.SIGKILL):  # SIGKILL ends any workers that are left
            with contextlib.suppress(ProcessLookupError, TimeoutError):
                os.killpg(process.pid, kind)
                await asyncio.wait_for(process.wait(), _GRACE_SECONDS)

    def command(self) -> list[str]:
        """The command line that starts the server with the run's model and settings."""
        config = self._config
        words = [config.vllm.python or sys.executable, "-m"]
        words += ["vllm.entrypoints.launchers.api_server.entry", f"--model={base_of(config.model)}"]
        words += ["--host", "127.0.0.1", "--port", str(self._port), "--generation-config", "vllm"]
        words += ["--logprobs-mode", "processed_logprobs", "--language-model-only"]
        rank, adapters = adapter_config(config.model).get("r", 0), 1
        if isinstance(config, TrainConfig):
            rank, adapters = config.learner.lora_rank, config.staleness + 2
        if rank:
            most = next((each for each in _RANKS if each >= rank), rank)
            words += ["--enable-lora", "--max-lora-rank", str(most), "--max-loras", str(adapters)]
        if config.max_context:
            words += ["--max-model-len", str(config.max_context)]
        if config.vllm.sleep:
            words.append("--enable-sleep-mode")
        # The last middleware is the outermost, so it also guards any that `vllm.args` adds.
        return [*words, *config.vllm.args, "--middleware", "forkgym_guard.SecretPath"]

    def variables(self) -> dict[str, str]:
        """The environment variables that the server is started with."""
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(_OF_TORCHRUN)}
        variables = loopback_variables() | inherited | {forkgym_guard.VARIABLE: self._secret}
        folders = [os.path.dirname(forkgym_guard.__file__), inherited.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, folders))
        switches = ("SERVER_DEV_MODE", "ALLOW_RUNTIME_LORA_UPDATING", "NO_USAGE_STATS")
        variables |= {f"VLLM_{name}": "1" for name in switches} | {"VLLM_HOST_IP": "127.0.0.1"}
        if devices := self._config.vllm.devices:
            variables["CUDA_VISIBLE_DEVICES"] = devices[self._number]
        return variables

    async def _spawn(self, log: int) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "-c", _WATCH, *self.command()),
            stdin=asyncio.subprocess.PIPE,
            stdout=log,
            stderr=log,
            env=self.variables(),
            start_new_session=True,
        )

    async def _answers(self) -> bool:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            health, limit = self.url.removesuffix("v1") + "health", aiohttp.ClientTimeout(5)
            async with aiohttp.request("GET", health, timeout=limit) as response:
                return response.ok
        return False
