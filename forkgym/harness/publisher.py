"""Send the learner's weights to vLLM, and confirm that it samples from them."""

import math
import shutil
from collections import deque
from pathlib import Path

import torch

from forkgym.agents.replicas import Replicas
from forkgym.agents.vllm import VllmSampler
from forkgym.core.errors import MismatchError
from forkgym.core.sampling import Sampling
from forkgym.core.task import derive_seed
from forkgym.core.tree import Turn
from forkgym.engine.network import Network
from forkgym.engine.trial_adapter import exaggerate_adapter
from forkgym.engine.weights import save_weights
from forkgym.harness import files
from forkgym.harness.backends import Backend
from forkgym.harness.config import TrainConfig
from forkgym.harness.weights_check import (
    PROBE_TOKENS,
    ROUNDING_IN_16_BITS,
    ROUNDING_IN_32_BITS,
    Fault,
    Rival,
    WeightsCheck,
)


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
        if self._published is None and config.learner.lora_rank:
            await self._send_trial_adapter(context)
        folder = self._folder / f"v{version}"
        await self._send(folder, context, config.learner.max_logprob_gap)
        self._published = version
        self._kept.append(folder)
        for older in set(self._folder.iterdir()) - {*self._kept}:
            shutil.rmtree(older)

    async def make_room(self) -> None:
        """For the learner, on a card that it shares with the servers."""
        if self._config.vllm.sleep:
            await self._sampler.sleep()

    async def _send_trial_adapter(self, context: list[int]) -> None:
        """Find a server that ignores adapters now. In bfloat16, real updates take steps to show."""
        restore = await self._backend.run(exaggerate_adapter, self._network.model)
        try:
            # It magnifies rounding too, so only a rival that fits better counts against a server.
            await self._send(self._folder / "trial", context, max_gap=math.inf)
        finally:
            await self._backend.run(restore)

    async def _send(self, folder: Path, context: list[int], max_gap: float) -> None:
        """Write the learner's weights to a folder, have each server load them, and check it."""
        version = self._network.version
        with files.writing(folder):
            await self._backend.run(save_weights, self._network.model, folder)

        async def load(member: VllmSampler) -> None:
            use = member.use_adapter if self._config.learner.lora_rank else member.use_weights
            await use(folder, version)

        await self._sampler.load(load, lambda member: self._check(member, context, max_gap))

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
