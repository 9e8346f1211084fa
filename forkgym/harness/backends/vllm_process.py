"""A vLLM server that forkgym starts, watches and stops."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import sys
import time
from pathlib import Path

import aiohttp

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError, UsageError
from forkgym.core.model_folders import adapter_config, base_of
from forkgym.core.ports import loopback_variables, new_secret
from forkgym.core.redaction import remember_secrets
from forkgym.harness.backends.gpu_sync.backends import transfer_backend
from forkgym.harness.backends.server_log import ServerLog
from forkgym.harness.backends.vllm_guard import forkgym_guard
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.console import harmless

log = logging.getLogger(__name__)

_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_LOOPBACK = "127.0.0.1"
_MOST_FAILURES = 3
_STEADY_SECONDS = 900
"""A server that has run for this long has its earlier failures forgiven."""
_WATCH_SECONDS = 2
_GRACE_SECONDS = 10
_SHARE_OF_A_SHARED_CARD = 0.6
"""Of 80 GB, it leaves 32 for the learner's weights, their transfer and the weights check."""
# A watchdog that runs the server, and kills it when the watchdog's stdin closes. That happens when
# forkgym ends, even by a kill. The server would otherwise keep its GPU. Each request holds
# an open file, and vLLM leaves its limit on those as it is where 65,535 is not allowed.
_WATCH = """
import ctypes, os, resource, signal, subprocess, sys, threading
soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
if soft < hard < 2**16:
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
def end_with_watchdog():  # which Ray kills when the actor that started it ends
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, int(signal.SIGTERM))  # PR_SET_PDEATHSIG
server = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, preexec_fn=end_with_watchdog)
threading.Thread(target=lambda: (os.read(0, 1), os.killpg(0, signal.SIGKILL)), daemon=True).start()
signal.signal(signal.SIGTERM, signal.SIG_IGN)
os._exit(server.wait() and 1)
"""
_OF_TORCHRUN = ("RANK", "LOCAL_", "GROUP_", "ROLE_", "WORLD_SIZE", "MASTER_", "TORCHELASTIC_")


class Launcher:
    """Starts, restarts and stops one vLLM server, on a free port and below a secret path."""

    def __init__(
        self,
        config: RunConfig,
        number: int,
        devices: str | None = None,
        run: Path | None = None,
        host: str = _LOOPBACK,
        is_apart: bool = False,
    ) -> None:
        """`devices` is its `CUDA_VISIBLE_DEVICES`, and `run` the folder that gets its log.

        `is_apart` says that the first rank is on another machine, from which only NCCL reaches it.
        """
        with socket.create_server((host, 0)) as free:
            self._host, self._port = host, free.getsockname()[1]
        self._secret = new_secret()
        self.url = f"http://{host}:{self._port}/{self._secret}/v1"
        remember_secrets({"base_url": self.url, "args": config.vllm.args})
        self._config, self._number, self._devices = config, number, devices
        self._transfer = transfer_backend(config, devices)
        if self._transfer and is_apart:
            self._transfer = "nccl"
        self._log = ServerLog(run, f"vllm-{number}")
        self._process: asyncio.subprocess.Process | None = None
        self._up_since = 0.0
        self._failures = 0
        """How often in a row it has failed to start, or was lost soon after its start."""

    async def start(self) -> None:
        """Start the server and wait until it answers. Raises `UsageError` if it does not."""
        output = self._log.pipe()
        try:
            await uninterrupted(self._spawn(output))
        finally:
            os.close(output)
        deadline = time.monotonic() + self._config.vllm.patience
        while not await self._answers():
            if self.has_ended or time.monotonic() > deadline:
                how = "" if self.has_ended else " within vllm.patience"
                ending = await self._stop_and_explain()
                raise UsageError(f"vLLM server {self._number} did not start{how}. {ending}")
            await asyncio.sleep(0.5)
        self._up_since = time.monotonic()

    async def restart(self) -> None:
        """Replace a server that is lost. Raises `ForkgymError` if it keeps failing."""
        if time.monotonic() - self._up_since > _STEADY_SECONDS:
            self._failures = 0
        reason = f"vLLM server {self._number} has failed. {await self._stop_and_explain()}"
        while self._failures < _MOST_FAILURES:
            self._failures += 1
            log.warning("Warning: %s\nIt is started again.", harmless(reason))
            try:
                return await self.start()
            except UsageError as error:
                reason = str(error)
        raise ForkgymError(
            f"{self._failures} restarts in a row have not helped. {harmless(reason)}"
        )

    async def keep_running(self) -> None:
        """Restart the server whenever it ends or falls silent, until it keeps failing."""
        answered = time.monotonic()
        while True:
            await asyncio.sleep(_WATCH_SECONDS)
            if await self._answers():
                answered = time.monotonic()
            elif self.has_ended or time.monotonic() - answered > self._config.vllm.patience:
                await self.restart()
                answered = time.monotonic()

    @property
    def has_ended(self) -> bool:
        return self._process is None or self._process.returncode is not None

    async def close(self) -> None:
        """Stop the server for good."""
        await self.stop()
        self._log.tidy()

    async def _stop_and_explain(self) -> str:
        await self.stop()
        return await asyncio.to_thread(self._log.ending)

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
        words += ["--host", self._host, "--port", str(self._port), "--generation-config", "vllm"]
        words += ["--logprobs-mode", "processed_logprobs", "--language-model-only"]
        words.append("--disable-uvicorn-access-log")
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
        if config.vllm.sleep and self._devices:  # `vllm.args` come later, and so override this
            words += ["--gpu-memory-utilization", str(_SHARE_OF_A_SHARED_CARD)]
        if self._transfer:
            words += ["--weight-transfer-config", json.dumps({"backend": self._transfer})]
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
        # By default it closes a connection after 5 idle seconds, just as a client may reuse it.
        variables.setdefault("VLLM_HTTP_TIMEOUT_KEEP_ALIVE", "600")
        if self._transfer == "ipc":  # it unpickles IPC handles, which only the secret path can send
            variables["VLLM_ALLOW_INSECURE_SERIALIZATION"] = "1"
        if self._devices is not None:
            variables["CUDA_VISIBLE_DEVICES"] = self._devices
        return variables

    async def _spawn(self, output: int) -> None:
        self._process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-I", "-S", "-c", _WATCH, *self.command()),
            stdin=asyncio.subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=self.variables(),
            start_new_session=True,
        )

    async def _answers(self) -> bool:
        with contextlib.suppress(aiohttp.ClientError, TimeoutError):
            health, limit = self.url.removesuffix("v1") + "health", aiohttp.ClientTimeout(5)
            async with aiohttp.request("GET", health, timeout=limit) as response:
                return response.ok
        return False
