"""The child's models. A local one stays loaded from one branch to the next."""

import asyncio
import functools
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path

from forkgym.core.errors import UsageError
from forkgym.core.garbage import free_models
from forkgym.core.model_folders import base_of
from forkgym.core.protocols import Policy
from forkgym.harness.backends.backend import ORACLE, open_policy
from forkgym.harness.backends.cards import visible_cards
from forkgym.harness.config.schema import RunConfig
from forkgym.harness.viewer.forking.replay import Tell

_IDLE_BYTES = 2 * 2**30
"""A GPU with less memory in use holds no model. Its driver and a desktop take some."""


class Models:
    """Lends policies to branches. Memory holds one local model at a time."""

    def __init__(self) -> None:
        self._stack = AsyncExitStack()
        self._policy: Policy | None = None
        self._loaded: object = None
        self._users = 0
        self._changed = asyncio.Condition()

    @asynccontextmanager
    async def lent(self, config: RunConfig, env: type, tell: Tell) -> AsyncIterator[Policy]:
        """The policy of a config. A local model waits for the branches that use another."""
        if config.backend != "local" or config.model == ORACLE:
            tell(doing=f"Connecting to {config.base_url or config.model}")
            async with open_policy(config, None, env) as policy:
                yield policy
            return
        config = _on_an_idle_device(config, tell)
        wanted = _identity(config)
        tell(doing="Waiting for another branch's model")
        async with self._changed:
            await self._changed.wait_for(lambda: self._loaded == wanted or not self._users)
            if self._loaded != wanted:
                tell(doing=f"Loading {config.model}")
                await self.close()
                self._policy = await self._load(config, env)
                self._loaded = wanted
            self._users += 1
        try:
            assert self._policy is not None
            yield self._policy
        finally:
            self._users -= 1
            async with self._changed:
                self._changed.notify_all()

    async def _load(self, config: RunConfig, env: type) -> Policy:
        try:
            return await self._stack.enter_async_context(open_policy(config, None, env))
        except UsageError:
            folder = Path(config.model)
            if folder.is_absolute() and not folder.exists():
                raise UsageError(
                    f"{folder} is gone. If it is a checkpoint, choose a later one, since training "
                    "keeps only its latest."
                ) from None
            raise

    async def close(self) -> None:
        """Free the model that is loaded, if one is."""
        self._policy = self._loaded = None
        await self._stack.aclose()
        free_models()


def _identity(config: RunConfig) -> object:
    """What tells models apart. Other files may be written under the same name."""
    folders = {Path(config.model), Path(base_of(config.model))}
    written = {}
    for folder in folders:
        with suppress(OSError):  # it is a hub's id, or training is deleting it
            written[folder] = {file: file.stat().st_mtime_ns for file in folder.iterdir()}
    return config.model, written, config.chat, config.compute


def _on_an_idle_device(config: RunConfig, tell: Tell) -> RunConfig:
    """Unless the user has named a device, keep off a GPU that is in use.

    A second model there could make a training run fail for lack of memory.
    """
    if config.compute.device != "auto" or (device := _idle_device()) == "auto":
        return config
    if device == "cpu":
        tell(
            note="Every GPU is in use, so the model runs on the CPU. To share one, start the "
            "viewer with --set compute.device=cuda:0."
        )
    compute = config.compute.model_copy(update={"device": device})
    return config.model_copy(update={"compute": compute})


@functools.cache  # or this process would later flee from its own model
def _idle_device() -> str:
    cards = visible_cards()
    for number, card in enumerate(cards):
        if card.total and card.total - card.free < _IDLE_BYTES:
            return f"cuda:{number}" if number else "auto"
    return "cpu" if cards else "auto"
