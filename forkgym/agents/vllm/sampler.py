"""Control one vLLM server: connect to it, and load new weights into it."""

import asyncio
import contextlib
import time
import uuid
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from forkgym.agents.vllm.generator import Abandoned, Generator, Serving
from forkgym.agents.vllm.shared_call import SharedCall
from forkgym.agents.vllm.watchdog import Silent, Watchdog
from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError, MismatchError, PolicyError, UsageError
from forkgym.core.llm_client.client import Client
from forkgym.core.model_folders import adapter_config
from forkgym.core.sampling import Completion, Sampling

InUse = set[tuple[str, str | None]]
"""The server's URL and the adapter, if any, of each request in flight."""

_OURS = "forkgym-"
_DRAIN_SECONDS = 10.0
_SECONDS_TO_END = 60.0
_PAUSE_AGAIN_SECONDS = 0.5


class VllmSampler:
    """A `Sampler` over one vLLM server, which also decides what weights the server has."""

    def __init__(
        self, client: Client, base: str, source: str | None, max_context: int | None
    ) -> None:
        self.client = client
        self.max_context = max_context
        self.tell_workers: Callable[[], Awaitable[InUse]] | None = None
        """Sends `serving` to the workers that sample for themselves, if there are any."""
        self._base, self._source = base, source
        self._root = client.url.removesuffix("/v1")
        self._generator = Generator(client, Serving(base))
        self._adapters: set[str] = set()
        """Those that have been loaded and not yet unloaded."""
        self._watchdog = Watchdog(client, needs_tokens=False)
        # When a server dies, thousands of requests ask at once what has become of it.
        self.is_up = SharedCall(self._is_up)
        self.has_its_weights = SharedCall(self._has_its_weights)

    @property
    def serving(self) -> Serving:
        return self._generator.serving

    @property
    def version(self) -> int:
        return self.serving.version

    @classmethod
    async def connect(cls, client: Client, model: str) -> "VllmSampler":
        """Make a sampler if the server has `model`. Another model's tokens would mean nothing."""
        served = [entry for entry in await client.models() if not entry.get("parent")]
        if not any("max_model_len" in entry for entry in served):
            raise UsageError(
                f"{client.url} does not look like a vLLM server. Any other OpenAI-compatible "
                "server can be evaluated, with --backend openai, but not trained against."
            )
        wanted = client.settings.model or model
        for entry in served:
            if _same_model(wanted, entry["id"], entry.get("root") or ""):
                return cls(client, entry["id"], entry.get("root"), entry.get("max_model_len"))
        names = [f"{entry['id']!r} ({entry.get('root')})" for entry in served]
        raise UsageError(
            f"{client.url} serves {', '.join(names)}, not {wanted!r}. If that is the same model, "
            "give its served name as server.model."
        )

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        """Sample a reply. If new weights interrupt it, it goes on from its tokens so far."""
        return await self._generator.complete(ids, sampling, seed=seed, stop_ids=stop_ids)

    def abandon(self) -> None:
        """Give up the requests that wait for this server, which is lost."""
        self._change(losses=self.serving.losses + 1)
        self._watchdog.give_up(Abandoned(f"{self.client.url} is lost."))

    async def announce(self) -> set[str | None]:
        """Tell the workers the server's state, and return the adapters of all requests to it."""
        theirs = await self.tell_workers() if self.tell_workers else set()
        own = self._generator.in_use
        return own | {adapter for url, adapter in theirs if url == self.client.url}

    def _change(self, **fields: Any) -> None:
        self._generator.follow(replace(self.serving, **fields))

    async def check_model(self) -> None:
        """Raise `UsageError` if the server now serves another model, as it may after a restart."""
        served = {entry["id"]: entry.get("root") for entry in await self.client.models()}
        if served.get(self._base) != self._source:
            raise UsageError(f"It no longer serves {self._base!r}.")

    async def check_engine(self) -> None:
        """Raise `PolicyError` unless the server computes a token, with whatever weights."""
        with contextlib.suppress(UsageError):  # a reload may have broken off, and left it paused
            await self.control("/resume")
        plain = Generator(self.client, Serving(self._base))
        await plain.complete([0], Sampling(max_tokens=1), seed=0, stop_ids=())

    async def end(self) -> None:
        """Have a server that forkgym has started kill itself, if it still hears requests."""
        with contextlib.suppress(ForkgymError):  # it does not live to reply
            await self.client.page(f"{self._root}/forkgym/end", _SECONDS_TO_END)

    async def _is_up(self) -> bool:
        with contextlib.suppress(ForkgymError):
            await self.client.page(f"{self._root}/health")
            return True
        return False

    async def _has_its_weights(self) -> bool:
        """Whether the server still has the adapter or the weights that it was last given."""
        while True:
            serving = await self._generator.opened()
            has_them = await self._serves(serving)
            if serving == self.serving:  # otherwise the answer is about weights that were replaced
                return has_them

    async def _serves(self, serving: Serving) -> bool:
        with contextlib.suppress(ForkgymError):
            if serving.adapter:
                listing = await self.client.page(f"{self.client.url}/models")
                with self.client.reading():
                    return serving.adapter in [entry["id"] for entry in listing["data"]]
            return not serving.label or serving.label == await self._generator.served_label()
        return False

    async def use_weights(self, folder: Path, version: int) -> None:
        """Replace all the weights. The server must see the same folder."""
        # A reload that fails leaves a server that cannot generate.
        if not (any(folder.glob("model*.safetensors")) and (folder / "config.json").is_file()):
            raise ForkgymError(f"{folder} holds no whole model, so it is not sent to the server.")
        await self.replace_weights(partial(self._read_weights, str(folder.resolve())), version)

    async def replace_weights(self, transfer: Callable[[], Awaitable[None]], version: int) -> None:
        """Pause the server, await `transfer`, which gives it new weights, and clear its cache."""
        label = f"{_OURS}{uuid.uuid4().hex[:12]}"
        await uninterrupted(self._reload(transfer, label, version))

    async def _read_weights(self, source: str) -> None:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": source}}
        await self.control("/collective_rpc", reload)

    async def check_is_base(self) -> None:
        """Raise `MismatchError` if the server still holds the full weights of a training run."""
        with contextlib.suppress(PolicyError, UsageError):  # most servers have no such page
            if (await self._generator.served_label()).startswith(_OURS):
                raise MismatchError(
                    f"{self.client.url} holds the weights of a training run, and not the model "
                    "that it names. Restart it."
                )

    async def tidy(self) -> None:
        """Leave the server as it was found, as far as it still answers."""
        self._change(adapter=None)
        await self._unload(self._adapters)
        if self.serving.label and self._source:
            with contextlib.suppress(ForkgymError):
                await self._reload(partial(self._read_weights, self._source), "default", 0)

    async def control(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Post to one of the control endpoints that vLLM offers in its development mode."""
        try:
            return await self._post(self._root + path, body or {})
        except UsageError as error:
            raise UsageError(f"{error} Start it with VLLM_SERVER_DEV_MODE=1.") from None

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        async with self._watchdog.guard():
            return await self.client.post(path, body)

    async def _reload(
        self, transfer: Callable[[], Awaitable[None]], label: str, version: int
    ) -> None:
        self._change(is_open=False)
        try:
            await self._pause()
            # Marked first, so that a reload which breaks off is never taken for the base model.
            await self.control("/update_weight_version", {"new_version": f"{_OURS}loading"})
            self._change(label=label, version=version)
            await transfer()
            if not (await self.control("/reset_prefix_cache"))["success"]:
                raise MismatchError(
                    f"{self.client.url} kept the cache of its old weights. Is it in other use?"
                )
            await self.control("/update_weight_version", {"new_version": label})
            await self.control("/resume")
        finally:
            self._change(is_open=True)
            await self.announce()

    async def _pause(self) -> None:
        """Abort the requests in flight, and give them time to confirm the label of their tokens.

        A request that is later than that finds another label, and is sampled again.
        """
        await self.announce()
        deadline = time.monotonic() + _DRAIN_SECONDS
        # A request that was on its way during a pause is queued, so it takes another to abort it.
        while time.monotonic() < deadline:
            await self.control("/pause?mode=abort")
            again = time.monotonic() + _PAUSE_AGAIN_SECONDS
            while time.monotonic() < again:
                if not await self.announce():
                    return
                await asyncio.sleep(0.02)

    async def use_adapter(self, folder: Path, version: int) -> None:
        """Sample from this adapter from now on. The server must see the same folder."""
        if "kv_b_proj" in str(adapter_config(str(folder)).get("target_modules")):
            raise UsageError(
                f"The adapter {folder} covers kv_b_proj, and vLLM would decode without that part. "
                "Leave it out of learner.lora_modules, or serve a merged model from forkgym export."
            )
        # vLLM keys its prefix cache by the adapter's name, so a name is never used twice.
        name = f"{_OURS}{uuid.uuid4().hex[:12]}-v{version}"
        try:
            await self._post(
                "/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.resolve())}
            )
        except (Silent, Abandoned):
            raise
        except ForkgymError as error:
            # If even the first adapter fails, the server was probably started wrongly.
            error_type = ForkgymError if self.serving.adapter else UsageError
            raise error_type(
                f"The server did not load the adapter. {error} It needs --enable-lora, a "
                "--max-lora-rank of at least the adapter's, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
                f"and to be able to read {folder}."
            ) from None
        self._change(adapter=name, version=version)
        self._adapters.add(name)
        # A request in flight ends with the adapter that it began with.
        in_use = await self.announce()
        await self._unload(self._adapters - in_use - {name})

    async def use_trained_adapter(self, folder: Path, probe: list[int]) -> None:
        """Load an adapter for evaluation, and confirm that it changes what the server samples.

        There is no learner to compare log-probabilities with, so this is the only check.
        """
        # A confident reply has log-probabilities near 0 with any weights, and bfloat16 can round
        # a small change to a few tokens away. So the probe is long, and takes unlikely tokens.
        sampling = Sampling(temperature=2, max_tokens=64)
        before = await self.complete(probe, sampling, seed=0, stop_ids=())
        await self.use_adapter(folder, 0)
        after = await self.complete(probe, sampling, seed=0, stop_ids=())
        if _is_unchanged(before, after):
            raise MismatchError(
                f"The server accepted {folder} but samples from the base model. If the adapter "
                "is untrained, evaluate the base model instead. Otherwise the server does not know "
                "its weights' names: serve a merged model from forkgym export."
            )

    async def _unload(self, names: set[str]) -> None:
        for name in sorted(names):
            self._adapters.discard(name)
            with contextlib.suppress(ForkgymError):  # an adapter left behind changes no result
                await self._post("/unload_lora_adapter", {"lora_name": name})


def _is_unchanged(before: Completion, after: Completion) -> bool:
    """Whether two replies have the same tokens, and log-probabilities that are known to agree."""
    if before.ids != after.ids:
        return False
    pairs = zip(before.logprobs, after.logprobs, strict=True)
    gaps = [abs(old - new) for old, new in pairs if old is not None and new is not None]
    return bool(gaps) and max(gaps) < 1e-4


def _same_model(wanted: str, id: str, root: str) -> bool:
    """Whether a served model is the wanted one.

    A folder must be the very same folder. A hub model may be served from a download of it.
    """
    if Path(wanted).is_absolute():
        return Path(wanted).resolve() == Path(root).resolve()
    cached = "models--" + wanted.replace("/", "--") in Path(root).parts
    downloaded = Path(root).is_absolute() and Path(root).name == Path(wanted).name
    return wanted in (id, root) or cached or downloaded
