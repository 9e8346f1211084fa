"""Sample token ids from a vLLM server, and load new weights into it."""

import asyncio
import contextlib
import math
import uuid
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from forkgym.core.concurrency import uninterrupted
from forkgym.core.errors import ForkgymError, MismatchError, PolicyError, UsageError
from forkgym.core.llm_client.client import Client
from forkgym.core.model_folders import adapter_config
from forkgym.core.sampling import Completion, Sampling
from forkgym.core.task import derive_seed

_OURS = "forkgym-"
_INTERRUPTIONS = 100
_NO_LOGPROB = -9999.0  # what vLLM writes for minus infinity


class VllmSampler:
    """A `Sampler` over one vLLM server, which also keeps track of the weights that it serves."""

    def __init__(
        self, client: Client, base: str, source: str | None, max_context: int | None
    ) -> None:
        self.client = client
        self.max_context = max_context
        self.version = 0
        self._base, self._source = base, source
        self._root = client.url.removesuffix("/v1")
        self._adapter: str | None = None
        self._label: str | None = None
        """What the server calls the full weights that it was last given."""
        self._busy: Counter[str | None] = Counter()
        """Requests in flight, by their adapter."""
        self._reloads = 0
        self._is_open = asyncio.Event()
        self._is_open.set()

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
        whole = Completion()
        for attempt in range(_INTERRUPTIONS):
            await self._is_open.wait()
            adapter, label, reloads = self._adapter, self._label, self._reloads
            rest = sampling.model_copy(update={"max_tokens": sampling.max_tokens - len(whole.ids)})
            own_seed = derive_seed(seed, attempt) if attempt else seed
            self._busy[adapter] += 1
            try:
                part, is_cut = await self._request([*ids, *whole.ids], rest, own_seed, stop_ids)
                # A restarted server answers normally, but from the base model.
                served = await self._served_label() if label else label
            except (PolicyError, UsageError):
                # It may only have met a reload, or named an adapter that has been replaced.
                if (adapter, reloads) == (self._adapter, self._reloads) and self._is_open.is_set():
                    raise
                continue
            finally:
                self._busy[adapter] -= 1
            if reloads != self._reloads:  # it crossed a reload, so its weights are not known
                continue
            if served != label:
                raise PolicyError(f"{self.client.url} has lost the weights that it was given.")
            whole.ids += part.ids
            whole.logprobs += part.logprobs
            whole.versions += part.versions
            whole.top_logprobs += part.top_logprobs
            whole.stopped = part.stopped
            if not is_cut or part.stopped or len(whole.ids) >= sampling.max_tokens:
                return whole
        raise PolicyError(f"{self.client.url} keeps aborting a generation.")

    async def _request(
        self, ids: list[int], sampling: Sampling, seed: int, stop_ids: Sequence[int]
    ) -> tuple[Completion, bool]:
        """Send one request, and return its completion and whether it was aborted."""
        version = self.version
        body = sampling.model_dump(exclude={"top_logprobs"}) | {
            "model": self._adapter or self._base,
            "prompt": ids,
            "seed": seed,
            "logprobs": sampling.top_logprobs,
            "presence_penalty": 0,
            "frequency_penalty": 0,
            "stop_token_ids": list(stop_ids),
            "ignore_eos": True,  # `stop_ids` alone end a turn, as in the built-in sampler
            "skip_special_tokens": False,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        choice, _ = await self.client.choice("/completions", body, partial=bool(self._label))
        finish = choice.get("finish_reason")
        if finish not in ("stop", "length", "abort"):  # or it would be scored as an overlong reply
            raise PolicyError(f"{self.client.url} ended a reply with {finish!r:.80}.")
        is_cut = finish == "abort"
        if is_cut and not choice.get("token_ids"):
            return Completion(), True
        if choice.get("token_ids") is None:
            raise UsageError(f"{self.client.url} returns no token ids. Upgrade vLLM.")
        with self.client.reading():
            tokens = [int(token) for token in choice["token_ids"]]
            scores = choice.get("logprobs") or {}
            logprobs = list(map(_logprob, scores.get("token_logprobs") or [None] * len(tokens)))
            if not tokens or len(logprobs) != len(tokens):
                raise ValueError(f"{len(tokens)} tokens with {len(logprobs)} log-probabilities")
            candidates = scores["top_logprobs"] if sampling.top_logprobs else []
            completion = Completion(
                tokens,
                logprobs,
                [version] * len(tokens),
                [_likeliest(each, sampling.top_logprobs) for each in candidates],
                stopped=finish == "stop" or tokens[-1] in stop_ids,
            )
        return completion, is_cut

    async def check_model(self) -> None:
        """Raise `UsageError` if the server now serves another model, as it may after a restart."""
        served = {entry["id"]: entry.get("root") for entry in await self.client.models()}
        if served.get(self._base) != self._source:
            raise UsageError(f"It no longer serves {self._base!r}.")

    async def is_up(self) -> bool:
        with contextlib.suppress(ForkgymError):
            await self.client.page(f"{self._root}/health")
            return True
        return False

    async def has_its_weights(self) -> bool:
        """Whether the server still has the adapter or the weights that it was last given."""
        await self._is_open.wait()
        with contextlib.suppress(ForkgymError):
            if self._adapter:
                return self._adapter in [entry["id"] for entry in await self.client.models()]
            return not self._label or self._label == await self._served_label()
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
            if (await self._served_label()).startswith(_OURS):
                raise MismatchError(
                    f"{self.client.url} holds the weights of a training run, and not the model "
                    "that it names. Restart it."
                )

    async def tidy(self) -> None:
        """Leave the server as it was found, as far as it still answers."""
        self._adapter = None
        await self._unload([*self._busy])
        if self._label and self._source:
            with contextlib.suppress(ForkgymError):
                await self._reload(partial(self._read_weights, self._source), "default", 0)

    async def control(self, path: str, body: dict[str, Any] | None = None) -> Any:
        """Post to one of the control endpoints that vLLM offers in its development mode."""
        try:
            return await self.client.post(self._root + path, body or {})
        except UsageError as error:
            raise UsageError(f"{error} Start it with VLLM_SERVER_DEV_MODE=1.") from None

    async def _reload(
        self, transfer: Callable[[], Awaitable[None]], label: str, version: int
    ) -> None:
        self._is_open.clear()
        try:
            await self.control("/pause?mode=abort")
            for _ in range(200):  # wait for the aborted requests to return their tokens
                if self._busy.total():
                    await asyncio.sleep(0.01)
            self._reloads += 1
            # Marked first, so that a reload which breaks off is never taken for the base model.
            await self.control("/update_weight_version", {"new_version": f"{_OURS}loading"})
            self._label, self.version = label, version
            await transfer()
            if not (await self.control("/reset_prefix_cache"))["success"]:
                raise MismatchError(
                    f"{self.client.url} kept the cache of its old weights. Is it in other use?"
                )
            await self.control("/update_weight_version", {"new_version": label})
            await self.control("/resume")
        finally:
            self._is_open.set()

    async def _served_label(self) -> str:
        about = await self.client.page(f"{self._root}/weight_info")
        return str(about.get("weight_version") if isinstance(about, dict) else "")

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
            await self.client.post(
                "/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.resolve())}
            )
        except ForkgymError as error:
            # If even the first adapter fails, the server was probably started wrongly.
            error_type = ForkgymError if self._adapter else UsageError
            raise error_type(
                f"The server did not load the adapter. {error} It needs --enable-lora, a "
                "--max-lora-rank of at least the adapter's, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
                f"and to be able to read {folder}."
            ) from None
        self._adapter = name
        self.version = version
        self._busy[name] = 0
        # A request in flight ends with the adapter that it began with.
        await self._unload([old for old, count in self._busy.items() if old != name and not count])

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

    async def _unload(self, names: list[str | None]) -> None:
        for name in filter(None, names):
            del self._busy[name]
            with contextlib.suppress(ForkgymError):  # an adapter left behind changes no result
                await self.client.post("/unload_lora_adapter", {"lora_name": name})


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


def _logprob(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) and value > _NO_LOGPROB else None


def _likeliest(candidates: dict[str, Any], count: int) -> list[tuple[int, float]]:
    pairs = [
        (int(k.removeprefix("token_id:")), v)
        for k, v in candidates.items()
        if _logprob(v) is not None
    ]
    return sorted(pairs, key=lambda pair: -pair[1])[:count]
