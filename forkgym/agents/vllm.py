"""Token ids in and out of a vLLM server, and LoRA adapters into it."""

import contextlib
import math
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forkgym.core.client import Client
from forkgym.core.errors import ForkgymError, MismatchError, UsageError
from forkgym.core.sampling import Completion, Sampling

_NO_LOGPROB = -9999.0  # what vLLM writes for minus infinity


class VllmSampler:
    def __init__(self, client: Client, base: str, max_context: int | None) -> None:
        self.client = client
        self.max_context = max_context
        self.version = 0
        self._base = base
        self._adapter: str | None = None

    @classmethod
    async def connect(cls, client: Client, model: str) -> "VllmSampler":
        """Find `model` among what the server has; another model's tokens would mean nothing."""
        served = [entry for entry in await client.models() if not entry.get("parent")]
        if not any("max_model_len" in entry for entry in served):
            raise UsageError(
                f"{client.url} does not look like a vLLM server. Any other OpenAI-compatible "
                "server can be evaluated, with --backend openai, but not trained against."
            )
        wanted = client.settings.model or model
        for entry in served:
            if _same_model(wanted, entry["id"], entry.get("root") or ""):
                return cls(client, entry["id"], entry.get("max_model_len"))
        names = [f"{entry['id']!r} ({entry.get('root')})" for entry in served]
        raise UsageError(
            f"{client.url} serves {', '.join(names)}, not {wanted!r}. If that is the same model, "
            "give its served name as server.model."
        )

    async def complete(
        self, ids: list[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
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
        choice, _ = await self.client.choice("/completions", body)
        if choice.get("token_ids") is None:
            raise UsageError(f"{self.client.url} returns no token ids. Upgrade vLLM.")
        with self.client.reading():
            tokens = [int(token) for token in choice["token_ids"]]
            scores = choice.get("logprobs") or {}
            logprobs = list(map(_logprob, scores.get("token_logprobs") or [None] * len(tokens)))
            if not tokens or len(logprobs) != len(tokens):
                raise ValueError(f"{len(tokens)} tokens with {len(logprobs)} log-probabilities")
            candidates = scores["top_logprobs"] if sampling.top_logprobs else []
            return Completion(
                tokens,
                logprobs,
                [version] * len(tokens),
                [_likeliest(each, sampling.top_logprobs) for each in candidates],
                stopped=choice["finish_reason"] == "stop" or tokens[-1] in stop_ids,
            )

    async def use_adapter(self, folder: Path, version: int) -> None:
        """Sample from this adapter from now on. The server must see the same folder."""
        # vLLM keys its prefix cache by the adapter's name, so a name is never used twice.
        name = f"forkgym-{uuid.uuid4().hex[:12]}-v{version}"
        try:
            await self.client.post(
                "/load_lora_adapter", {"lora_name": name, "lora_path": str(folder.resolve())}
            )
        except ForkgymError as error:
            raise (ForkgymError if self._adapter else UsageError)(
                f"The server did not load the adapter. {error} It needs --enable-lora, a "
                "--max-lora-rank of at least the adapter's, VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, "
                f"and to be able to read {folder}."
            ) from None
        await self.drop_adapter()
        self._adapter, self.version = name, version

    async def use_trained_adapter(self, folder: Path, probe: list[int]) -> None:
        """With no learner to compare with, at least confirm that the adapter changes something."""
        greedy = Sampling(temperature=0, max_tokens=8)
        before = await self.complete(probe, greedy, seed=0, stop_ids=())
        await self.use_adapter(folder, 0)
        after = await self.complete(probe, greedy, seed=0, stop_ids=())
        gaps = [
            abs(a - b) for a, b in zip(before.logprobs, after.logprobs, strict=False) if a and b
        ]
        if gaps and max(gaps) < 1e-4:
            raise MismatchError(
                f"The server accepted {folder} but samples from the base model. If the adapter "
                "is untrained, evaluate the base model instead."
            )

    async def drop_adapter(self) -> None:
        name, self._adapter = self._adapter, None
        if name:
            with contextlib.suppress(ForkgymError):  # an adapter left behind changes no result
                await self.client.post("/unload_lora_adapter", {"lora_name": name})


def _same_model(wanted: str, id: str, root: str) -> bool:
    """A folder must be the very same one. A hub model may be served from a download of it."""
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
