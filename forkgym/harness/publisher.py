"""Send the learner's weights to vLLM, and confirm that it samples from them."""

import shutil
from collections import deque
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from forkgym.agents.replicas import Replicas
from forkgym.agents.vllm import VllmSampler
from forkgym.core.errors import MismatchError
from forkgym.core.sampling import Sampling
from forkgym.core.tree import Turn
from forkgym.engine.network import Network
from forkgym.engine.weights import save_weights
from forkgym.harness import files
from forkgym.harness.backends import Backend
from forkgym.harness.config import TrainConfig

_PROBE_TOKENS = 16
_NOISE = 1e-3


class Publisher:
    def __init__(
        self,
        backend: Backend,
        sampler: Replicas,
        network: Network,
        config: TrainConfig,
        folder: Path,
    ) -> None:
        self._backend, self._sampler, self._network, self._config = (
            backend,
            sampler,
            network,
            config,
        )
        self._folder = folder
        # A request in flight may make the server read an older adapter again.
        self._kept: deque[Path] = deque(
            maxlen=1 + config.staleness * bool(config.learner.lora_rank)
        )
        self._published: int | None = None
        backend.callback(shutil.rmtree, folder, ignore_errors=True)

    async def publish(self, context: list[int]) -> None:
        """`context` is a prompt to probe with; the model has changed most on one it trained on."""
        network, config = self._network, self._config
        if config.vllm.sleep:
            await self._backend.run(torch.cuda.empty_cache)
        if self._published == (version := network.version):
            return
        folder = self._folder / f"v{version}"
        with files.writing(folder):
            await self._backend.run(save_weights, network.model, folder)
        if limit := self._sampler.max_context:
            context = context[: max(1, limit - _PROBE_TOKENS)]

        async def load(member: VllmSampler) -> None:
            use = member.use_adapter if config.learner.lora_rank else member.use_weights
            await use(folder, version)

        async def check(member: VllmSampler) -> None:
            sampling = Sampling(temperature=config.sampling.temperature, max_tokens=_PROBE_TOKENS)
            sampled = await member.complete(context, sampling, seed=version, stop_ids=())
            probe = Turn(context_ids=context, action_ids=sampled.ids, logprobs=sampled.logprobs)
            await self._backend.run(self._check, probe)

        await self._sampler.load(load, check)
        self._published = version
        self._kept.append(folder)
        for older in set(self._folder.iterdir()) - {*self._kept}:
            shutil.rmtree(older)

    async def make_room(self) -> None:
        """For the learner, on a card that it shares with the servers."""
        if self._config.vllm.sleep:
            await self._sampler.sleep()

    def _check(self, probe: Turn) -> None:
        """An early update is smaller than bfloat16's noise, so rival explanations are tried."""
        temperature, model = self._config.sampling.temperature, self._network.model
        gap = self._gap(probe, temperature, nullcontext())
        if gap <= _NOISE:
            return
        if temperature != 1 and self._gap(probe, 1.0, nullcontext()) < gap / 2:
            raise MismatchError(
                "The server's log-probabilities ignore the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        is_adapter = self._config.learner.lora_rank
        if is_adapter and self._gap(probe, temperature, model.disable_adapter()) < gap / 2:
            raise MismatchError(
                "The server accepted the adapter but samples from the base model: its "
                f"log-probabilities are {gap:.3g} a token from the learner's, nearer the base's."
            )
        if gap > (limit := self._config.learner.max_logprob_gap):
            raise MismatchError(
                f"The server's log-probabilities are {gap:.3g} a token from the learner's, over "
                f"learner.max_logprob_gap = {limit}. Does it serve the same model, unquantised?"
            )

    def _gap(self, probe: Turn, temperature: float, weights: AbstractContextManager[Any]) -> float:
        with weights:
            own = self._network.logprobs(probe, temperature)
        gaps = [abs(a - b) for a, b in zip(own, probe.logprobs, strict=True) if b is not None]
        if not gaps:
            raise MismatchError("The server gave no log-probabilities to confirm its weights by.")
        return float(sum(gaps) / len(gaps))
