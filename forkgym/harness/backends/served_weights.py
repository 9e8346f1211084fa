"""Send the learner's weights to vLLM, and confirm that it samples from them."""

import math
import shutil
from collections import deque
from pathlib import Path

import torch

from forkgym.agents.vllm.replicas import Replicas
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.weight_sync import Weights, WeightSync
from forkgym.core.errors import MismatchError
from forkgym.core.sampling import Sampling
from forkgym.core.task import derive_seed
from forkgym.core.tree import Turn
from forkgym.engine.network import Network
from forkgym.engine.trial_adapter import exaggerate_adapter
from forkgym.engine.whole_weights import WholeWeights
from forkgym.harness.backends.backend import Backend
from forkgym.harness.backends.weights_check import (
    PROBE_TOKENS,
    ROUNDING_IN_16_BITS,
    ROUNDING_IN_32_BITS,
    Fault,
    Rival,
    WeightsCheck,
)
from forkgym.harness.config.schema import TrainConfig


class ServedWeights:
    """Keeps the servers of a training run at the learner's current weights."""

    def __init__(
        self,
        backend: Backend,
        sampler: Replicas,
        network: Network,
        whole: WholeWeights,
        config: TrainConfig,
        sync: WeightSync,
        folder: Path,
    ) -> None:
        self._backend, self._sampler, self._network = backend, sampler, network
        self._whole = whole
        self._config = config
        self._sync = sync
        self._folder = folder
        # A request in flight may make the server read an older adapter again.
        versions_in_use = 1 + config.staleness if config.learner.lora_rank else 1
        self._kept: deque[Path] = deque(maxlen=versions_in_use)
        self._published: int | None = None
        backend.callback(shutil.rmtree, folder, ignore_errors=True)

    async def publish(self, context: list[int]) -> None:
        """Send the learner's weights to the servers if they have changed, and check the servers.

        `context` is the prompt for that check. The model has changed most on one that it trained
        on.
        """
        network, config = self._network, self._config
        if config.vllm.sleep:
            await self._backend.run(torch.cuda.empty_cache)
        if self._published == (version := network.version):
            return
        if self._published is None and config.learner.lora_rank:
            await self._send_trial_adapter(context)
        folder = self._folder / f"v{version}"
        await self._send(folder, context, config.learner.max_logprob_gap)
        self._published = version
        self._kept.append(folder)
        for older in set(self._folder.glob("*")) - {*self._kept}:
            shutil.rmtree(older)

    async def make_room(self) -> None:
        """Have the servers free their memory, where they share a card with the learner."""
        if self._config.vllm.sleep:
            await self._sampler.sleep()

    async def _send_trial_adapter(self, context: list[int]) -> None:
        """Send an exaggerated adapter, to expose at once a server that ignores adapters.

        In bfloat16, real updates take several steps to show.
        """
        restore = await self._backend.run(exaggerate_adapter, self._network.model)
        try:
            # Exaggeration magnifies rounding too, so a large gap alone does not fail a server. It
            # fails only if a known fault explains its log-probabilities better.
            await self._send(self._folder / "trial", context, max_gap=math.inf)
        finally:
            await self._backend.run(restore)

    async def _send(self, folder: Path, context: list[int], max_gap: float) -> None:
        """Stage the learner's weights, have each server load them, and check that it has."""
        is_adapter = bool(self._config.learner.lora_rank)
        weights = Weights(self._network.model, self._network.version, is_adapter, folder)
        await self._backend.run(self._sync.stage, weights)
        await self._sampler.load(
            lambda server: self._sync.load(server, weights),
            lambda server: self._check(server, context, max_gap),
        )

    async def _check(self, member: VllmSampler, context: list[int], max_gap: float) -> None:
        """Probe a server until it is clear whether it samples from the learner's weights."""
        network, config = self._network, self._config
        is_exact = network.dtype == torch.float32
        rounding = ROUNDING_IN_32_BITS if is_exact else ROUNDING_IN_16_BITS
        check = WeightsCheck(max_gap, rounding)
        sampling = Sampling(temperature=config.sampling.temperature, max_tokens=PROBE_TOKENS)
        seed = network.version
        while not check.is_decided:
            if limit := self._sampler.max_context:
                room = max(1, limit - PROBE_TOKENS)
                context = context[-room:]
            sampled = await member.complete(context, sampling, seed=seed, stop_ids=())
            probe = Turn(context_ids=context, action_ids=sampled.ids, logprobs=sampled.logprobs)
            await self._backend.run(self._vote, check, probe)
            # A confident model would repeat its reply to one prompt, with the same rounding errors.
            context = context + sampled.ids
            seed = derive_seed(seed, "probe")
        if check.failure:
            raise MismatchError(check.failure)

    def _vote(self, check: WeightsCheck, probe: Turn) -> None:
        """Score a probe as the learner does, and as a server with each possible fault would."""
        network, temperature = self._network, self._config.sampling.temperature

        def without_adapter() -> list[float]:
            with network.model.disable_adapter():
                return network.logprobs(probe, temperature)

        rivals: dict[Fault, Rival] = {}
        if temperature != 1:
            rivals["temperature"] = lambda: network.logprobs(probe, 1.0)
        if self._config.learner.lora_rank:
            rivals["adapter"] = without_adapter
        check.add(probe.logprobs, network.logprobs(probe, temperature), rivals)
