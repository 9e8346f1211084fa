"""Sample token ids from one vLLM server. The run's process and each Ray worker have a `Generator`.

A token's version is right even where a process has not yet heard of new weights, since no name is
ever used twice. An adapter's name is in the request, so the server uses that adapter or refuses.
Full weights have a label, which is set once they are whole and removed before they change. If the
server still shows it after a reply, those weights sampled all of the reply.
"""

import asyncio
import math
from array import array
from collections import Counter
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from forkgym.agents.vllm.shared_call import SharedCall
from forkgym.agents.vllm.watchdog import Watchdog
from forkgym.core.errors import PolicyError, UsageError
from forkgym.core.llm_client.client import Client
from forkgym.core.llm_client.retries import retried
from forkgym.core.sampling import Completion, Sampling
from forkgym.core.task import derive_seed

_INTERRUPTIONS = 100
_NO_LOGPROB = -9999.0  # what vLLM writes for minus infinity
_ID_PREFIX = "token_id:"


@dataclass(frozen=True)
class Serving:
    """What a server samples from at present."""

    base: str
    """The server's name for the base model."""
    version: int = 0
    adapter: str | None = None
    label: str | None = None
    """What the server calls the full weights that it was last given."""
    is_open: bool = True
    """False while its weights are being replaced."""
    losses: int = 0
    """How often it has been lost."""


class Abandoned(PolicyError):
    """A request's server has been found lost, so the request should go to another."""


class _Part(NamedTuple):
    """The tokens of one request, and whether the server aborted it."""

    completion: Completion
    is_cut: bool


class Generator:
    """Samples from one server, and records which weights gave each token."""

    def __init__(
        self, client: Client, serving: Serving, refresh: Callable[[], Awaitable[None]] | None = None
    ) -> None:
        """A worker's `refresh` fetches the latest state from the run, and passes it to `follow`."""
        self.client = client
        self.serving = serving
        self._refresh = refresh
        self._in_flight: Counter[str | None] = Counter()
        self._watchdog = Watchdog(client, needs_tokens=True)
        self._shared_label = SharedCall(self.served_label)
        self._is_open = asyncio.Event()
        self.follow(serving)

    @property
    def in_use(self) -> set[str | None]:
        """The adapters of the requests in flight. None stands for a request without one."""
        return set(self._in_flight)

    def follow(self, serving: Serving) -> None:
        """Take note of the server's new state."""
        if serving.losses != self.serving.losses:
            self._watchdog.give_up(Abandoned(f"{self.client.url} is lost."))
        self.serving = serving
        if serving.is_open:
            self._is_open.set()
        else:
            self._is_open.clear()

    async def opened(self) -> Serving:
        """Wait until no weights are being replaced, and return the server's state."""
        while not self.serving.is_open:
            await self._is_open.wait()
        return self.serving

    async def complete(
        self, ids: Sequence[int], sampling: Sampling, *, seed: int, stop_ids: Sequence[int]
    ) -> Completion:
        """Sample a reply. If new weights interrupt it, it goes on from its tokens so far."""
        whole, losses = Completion(), self.serving.losses
        prompt = array("I", ids)
        for _ in range(_INTERRUPTIONS):
            done = len(whole.ids)
            own_seed = derive_seed(seed, done) if done else seed
            body = _body(prompt, sampling, sampling.max_tokens - done, own_seed, stop_ids)
            attempt = partial(self._attempt, body, losses)
            part, is_cut = await retried(attempt, self.client.settings.retries)
            whole.ids += part.ids
            whole.logprobs += part.logprobs
            whole.versions += part.versions
            whole.top_logprobs += part.top_logprobs
            whole.stopped = part.stopped
            if not is_cut or part.stopped or len(whole.ids) >= sampling.max_tokens:
                return whole
            prompt = prompt + array("I", part.ids)
        raise PolicyError(f"{self.client.url} keeps aborting a generation.")

    async def served_label(self) -> str:
        """Ask the server what it calls its full weights."""
        about = await self.client.page(self.client.url.removesuffix("/v1") + "/weight_info")
        return str(about.get("weight_version") if isinstance(about, dict) else "")

    async def _attempt(self, body: dict[str, Any], losses: int) -> _Part:
        """Send a request to the current weights. If they change under it, it yields no tokens."""
        serving = await self.opened()
        if serving.losses != losses:
            raise Abandoned(f"{self.client.url} is lost.")
        try:
            return await self._sample(body, serving)
        except (PolicyError, UsageError):
            if self._refresh and self.serving == serving:
                await self._refresh()
            if self.serving == serving:
                raise
            # It met a reload, or named an adapter that has been replaced.
            return _Part(Completion(), is_cut=True)

    async def _sample(self, body: dict[str, Any], serving: Serving) -> _Part:
        body = body | {"model": serving.adapter or serving.base}
        self._in_flight[serving.adapter] += 1
        try:
            async with self._watchdog.guard():
                choice, model = await self.client.generate(body, partial=bool(serving.label))
                part = self._read(choice, body, serving.version)
                if part.completion.ids and not await self._came_from(serving, model, choice):
                    raise PolicyError(f"{self.client.url} has lost the weights that it was given.")
                return part
        finally:
            self._in_flight[serving.adapter] -= 1
            if not self._in_flight[serving.adapter]:
                del self._in_flight[serving.adapter]

    async def _came_from(self, serving: Serving, model: object, choice: dict[str, Any]) -> bool:
        """Whether a reply that has just arrived, from `model`, is that of the expected weights."""
        if serving.adapter and model == serving.base:  # a server can be set to take any name
            return False
        if serving.label is None:
            return self.serving.label is None
        # A restarted server answers normally, but from the base model. From 0.33 on, vLLM says
        # which labels sampled a reply, which saves asking.
        with self.client.reading():
            labels = {span["version"] for span in choice.get("weight_versions") or ()}
        if labels == {serving.label}:
            return True
        return await self._shared_label() == serving.label

    def _read(self, choice: dict[str, Any], body: dict[str, Any], version: int) -> _Part:
        finish = choice.get("finish_reason")
        if finish not in ("stop", "length", "abort"):  # or it would be scored as an overlong reply
            raise PolicyError(f"{self.client.url} ended a reply with {finish!r:.80}.")
        is_cut = finish == "abort"
        with self.client.reading():
            scores = choice.get("logprobs") or {}
            tokens = self._ids(choice, scores)
            if is_cut and not tokens:
                return _Part(Completion(), is_cut)
            logprobs = list(map(_logprob, scores.get("token_logprobs") or [None] * len(tokens)))
            if not tokens or len(logprobs) != len(tokens):
                raise ValueError(f"{len(tokens)} tokens with {len(logprobs)} log-probabilities")
            candidates = scores["top_logprobs"] if body["logprobs"] else []
            completion = Completion(
                tokens,
                logprobs,
                [version] * len(tokens),
                [_likeliest(each, body["logprobs"]) for each in candidates],
                stopped=finish == "stop" or tokens[-1] in body["stop_token_ids"],
            )
        return _Part(completion, is_cut)

    def _ids(self, choice: dict[str, Any], scores: dict[str, Any]) -> list[int]:
        if choice.get("token_ids") is not None:
            return [int(token) for token in choice["token_ids"]]
        names = scores.get("tokens") or []
        if not all(name.startswith(_ID_PREFIX) for name in names):
            raise UsageError(f"{self.client.url} returns no token ids. Upgrade vLLM.")
        return [int(name.removeprefix(_ID_PREFIX)) for name in names]


def _body(
    prompt: "array[int]", sampling: Sampling, max_tokens: int, seed: int, stop_ids: Sequence[int]
) -> dict[str, Any]:
    """A request to `/v1/completions`, but for its `model`."""
    return sampling.model_dump(exclude={"top_logprobs"}) | {
        "prompt": np.frombuffer(prompt, dtype=np.uint32),
        "max_tokens": max_tokens,
        "seed": seed,
        "logprobs": sampling.top_logprobs,
        "presence_penalty": 0,
        "frequency_penalty": 0,
        "stop_token_ids": list(stop_ids),
        "ignore_eos": True,  # `stop_ids` alone end a turn, as in the built-in sampler
        "skip_special_tokens": False,
        # The ids come with the log-probabilities. `return_token_ids` would echo the prompt too.
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,
    }


def _logprob(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) and value > _NO_LOGPROB else None


def _likeliest(candidates: dict[str, Any], count: int) -> list[tuple[int, float]]:
    pairs = [
        (int(name.removeprefix(_ID_PREFIX)), value)
        for name, value in candidates.items()
        if _logprob(value) is not None
    ]
    return sorted(pairs, key=lambda pair: -pair[1])[:count]
