"""Ask servers for probes, and score them with the learner, for the weights check."""

from dataclasses import dataclass, field
from functools import partial

import torch

from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.core.errors import MismatchError
from forkgym.core.sampling import Sampling
from forkgym.core.task import derive_seed
from forkgym.core.tree import Turn
from forkgym.engine.network import Network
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


@dataclass
class ServerProbes:
    """Checks any number of servers at once against one version of the learner's weights.

    All get the same prompt and seeds, so most give the same reply. The learner scores it once.
    """

    backend: Backend
    network: Network
    config: TrainConfig
    prompt: list[int]
    max_gap: float
    max_context: int | None
    _scores: dict[tuple[object, ...], list[float]] = field(default_factory=dict)

    async def check(self, server: VllmSampler) -> None:
        """Probe a server until it is clear whether it samples from the learner's weights.

        Raises:
            MismatchError: If it does not.
        """
        is_exact = self.network.dtype == torch.float32
        check = WeightsCheck(self.max_gap, ROUNDING_IN_32_BITS if is_exact else ROUNDING_IN_16_BITS)
        sampling = Sampling(temperature=self.config.sampling.temperature, max_tokens=PROBE_TOKENS)
        context, seed = self.prompt, self.network.version
        while not check.is_decided:
            if self.max_context:
                room = max(1, self.max_context - PROBE_TOKENS)
                context = context[-room:]
            sampled = await server.complete(context, sampling, seed=seed, stop_ids=())
            probe = Turn(context_ids=context, action_ids=sampled.ids, logprobs=sampled.logprobs)
            await self.backend.run(self._vote, check, probe)
            # A confident model would repeat its reply to one prompt, with the same rounding errors.
            context = context + sampled.ids
            seed = derive_seed(seed, "probe")
        if check.failure:
            raise MismatchError(check.failure)

    def _vote(self, check: WeightsCheck, probe: Turn) -> None:
        """Score a probe as the learner does, and as a server with each possible fault would."""
        rivals: dict[Fault, Rival] = {}
        if self.config.sampling.temperature != 1:
            rivals["temperature"] = partial(self._scored, probe, "temperature")
        if self.config.learner.lora_rank:
            rivals["adapter"] = partial(self._scored, probe, "adapter")
        check.add(probe.logprobs, self._scored(probe, None), rivals)

    def _scored(self, probe: Turn, fault: Fault | None) -> list[float]:
        key = (tuple(probe.context_ids), tuple(probe.action_ids), fault)
        if key not in self._scores:
            self._scores[key] = self._score(probe, fault)
        return self._scores[key]

    def _score(self, probe: Turn, fault: Fault | None) -> list[float]:
        temperature = 1.0 if fault == "temperature" else self.config.sampling.temperature
        if fault == "adapter":
            with self.network.model.disable_adapter():
                return self.network.logprobs(probe, temperature)
        return self.network.logprobs(probe, temperature)
