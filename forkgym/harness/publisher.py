"""Send the learner's weights to vLLM, and confirm that it samples from them."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch

from forkgym.agents.vllm import VllmSampler
from forkgym.core.errors import MismatchError
from forkgym.core.sampling import Sampling
from forkgym.core.tree import Turn
from forkgym.engine.learner import PackedLearner
from forkgym.engine.packing import pack
from forkgym.engine.weights import save_weights
from forkgym.harness.backends import Backend

_PROBE_TOKENS = 16
_NOISE = 1e-3


class Publisher:
    def __init__(
        self, backend: Backend, sampler: VllmSampler, learner: PackedLearner, folder: Path
    ) -> None:
        self._backend = backend
        self._sampler = sampler
        self._learner = learner
        self._folder = folder
        self._published: int | None = None
        backend.callback(shutil.rmtree, folder, ignore_errors=True)

    async def publish(self, context: list[int]) -> None:
        """`context` is a prompt to probe with; the model has changed most on one it trained on."""
        network = self._learner.network
        if self._published == network.version:
            return
        folder = self._folder / f"v{network.version}"
        await self._backend.run(save_weights, network.model, folder)
        await self._sampler.use_adapter(folder, network.version)
        self._published = network.version
        for older in set(self._folder.iterdir()) - {folder}:
            shutil.rmtree(older)

        if limit := self._sampler.max_context:
            context = context[: max(1, limit - _PROBE_TOKENS)]
        sampling = Sampling(temperature=self._learner.temperature, max_tokens=_PROBE_TOKENS)
        sampled = await self._sampler.complete(context, sampling, seed=network.version, stop_ids=())
        probe = Turn(context_ids=context, action_ids=sampled.ids, logprobs=sampled.logprobs)
        await self._backend.run(self._check, probe)

    def _check(self, probe: Turn) -> None:
        """An early update is smaller than bfloat16's noise, so rival explanations are tried."""
        temperature, model = self._learner.temperature, self._learner.network.model
        gap = self._gap(probe, temperature, nullcontext())
        if gap <= _NOISE:
            return
        if temperature != 1 and self._gap(probe, 1.0, nullcontext()) < gap / 2:
            raise MismatchError(
                "The server's log-probabilities ignore the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        if self._gap(probe, temperature, model.disable_adapter()) < gap / 2:
            raise MismatchError(
                "The server accepted the adapter but samples from the base model: its "
                f"log-probabilities are {gap:.3g} a token from the learner's, nearer the base's."
            )
        if gap > (limit := self._learner.settings.max_logprob_gap):
            raise MismatchError(
                f"The server's log-probabilities are {gap:.3g} a token from the learner's, over "
                f"learner.max_logprob_gap = {limit}. Does it serve the same model, unquantised?"
            )

    def _gap(self, probe: Turn, temperature: float, weights: AbstractContextManager[Any]) -> float:
        network = self._learner.network
        with weights, torch.no_grad(), network.attention():
            own = network.score(pack([probe], 0)[0], temperature)[0].tolist()
        gaps = [abs(a - b) for a, b in zip(own, probe.logprobs, strict=True) if b is not None]
        if not gaps:
            raise MismatchError("The server gave no log-probabilities to confirm its weights by.")
        return float(sum(gaps) / len(gaps))
