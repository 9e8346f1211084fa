"""Send the learner's weights to vLLM, and confirm that it samples from them."""

import contextlib
import logging
import math
import shutil
from collections import deque
from collections.abc import Callable
from pathlib import Path

from forkgym.agents.vllm.replicas import Act, Replicas
from forkgym.agents.vllm.sampler import VllmSampler
from forkgym.agents.vllm.weight_sync import Weights, WeightSource
from forkgym.core.errors import ForkgymError
from forkgym.core.model_folders import base_of
from forkgym.core.redaction import masked_error
from forkgym.engine.network import Network
from forkgym.engine.settings import Compute
from forkgym.engine.shared_card import SharedCard
from forkgym.engine.weights import load_model
from forkgym.engine.whole_weights import WholeWeights
from forkgym.harness.backends import trial_weights
from forkgym.harness.backends.backend import Backend
from forkgym.harness.backends.gpu_sync.sync import GpuSync
from forkgym.harness.backends.server_probes import ServerProbes
from forkgym.harness.backends.sync_choice import SyncChoice
from forkgym.harness.config.schema import TrainConfig

log = logging.getLogger(__name__)

_PROMPT_TOKENS = 512
"""A probe goes on from the end of its prompt. More tokens would cost time, and prove no more."""


class ServedWeights:
    """Keeps the servers of a training run at the learner's current weights."""

    def __init__(
        self,
        backend: Backend,
        sampler: Replicas,
        network: Network,
        whole: WholeWeights,
        config: TrainConfig,
        choice: SyncChoice,
        card: SharedCard | None,
        folder: Path,
    ) -> None:
        """`card` is given if the servers sleep. `folder` is for weights that go through a disk."""
        self.choice = choice
        self._backend, self._sampler, self._network = backend, sampler, network
        self._config, self._card, self._folder = config, card, folder
        # On a CPU, vLLM keeps a copy of a tied output layer, and renews it only under its own name.
        self._whole = whole.with_ties_repeated() if choice.has_cpu_server else whole
        # A request in flight may make the server read an older adapter again.
        versions_in_use = 1 + config.staleness if whole.is_adapter else 1
        self._kept: deque[Path] = deque(maxlen=versions_in_use)
        self._published: int | None = None
        self.leave_room_to_save = card is None
        """Whether the learner can save while the servers are awake."""
        backend.callback(shutil.rmtree, folder, ignore_errors=True)
        if not config.vllm.start and choice.has_cpu_server and _is_tied(network):
            backend.push_async_callback(self._restore_output_layers)
        if card and not config.vllm.start:
            backend.push_async_callback(self._leave_card_for_good, card)

    async def publish(self, context: list[int], on_loaded: Callable[[], None] | None) -> None:
        """Send the learner's weights to the servers if they have changed, and check the servers.

        `context` is the prompt for that check. The model has changed most on one that it trained
        on. `on_loaded` is called before the check, if the servers have passed an earlier one, so
        that they can begin to sample meanwhile.
        """
        if self._card:
            await self._backend.run(self._card.leave)
        if self._published == (version := self._network.version):
            await self._sampler.wake()
            return
        prompt = context[-_PROMPT_TOKENS:]
        folder = self._folder / f"v{version}"
        check = self._probes(prompt, self._config.learner.max_logprob_gap).check

        async def check_meanwhile(server: VllmSampler) -> None:
            if on_loaded:
                on_loaded()
            await check(server)

        if self._published is not None:
            await self._send(self._whole, folder, check_meanwhile)
        elif self._whole.is_adapter:
            await self._send_trial_adapter(prompt)
            await self._send(self._whole, folder, check)
        else:
            await self._send_after_trial_weights(prompt, folder, check)
        self._published = version
        self._kept.append(folder)
        for older in set(self._folder.glob("*")) - {*self._kept}:
            shutil.rmtree(older)
        if self._card:
            self.leave_room_to_save = await self._backend.run(self._card.has_room_to_save)

    async def make_room(self) -> None:
        """Have the servers free their memory, where they share a card with the learner."""
        if self._card:
            # From GPU to GPU, sending all weights again is faster than putting them aside.
            await self._sampler.sleep(drop_weights=isinstance(self.choice.sync, GpuSync))
            await self._backend.run(self._card.take)

    async def _leave_card_for_good(self, card: SharedCard) -> None:
        """Make room for the user's own servers, which are woken at the end of the run."""
        with contextlib.suppress(ForkgymError, RuntimeError):  # a rank has failed, as the run says
            await self._backend.run(card.leave)

    async def _restore_output_layers(self) -> None:
        """Give the user's CPU servers their tied output layer back, which their own files lack."""
        folder = self._folder / "base"

        def save_base() -> None:
            model = load_model(base_of(self._config.model), Compute(device="cpu", dtype="float32"))
            WholeWeights(model).with_ties_repeated().save(folder)

        if changed := [server for server in self._sampler.live if server.serving.label]:
            await self._backend.run(save_base)
        for server in changed:
            try:
                await server.use_weights(folder, 0)
            except ForkgymError as error:
                name = masked_error(server.client.url)  # it may have a secret path
                log.warning("Warning: restart %s, to reset its weights. %s", name, error)

    async def _send_trial_adapter(self, prompt: list[int]) -> None:
        """Send an exaggerated adapter, to expose at once a server that ignores adapters.

        In bfloat16, real updates take several steps to show.
        """
        restore = await self._backend.run(self._whole.exaggerate_adapter)
        try:
            # Exaggeration magnifies rounding too, so a large gap alone does not fail a server. It
            # fails only if a known fault explains its log-probabilities better.
            check = self._probes(prompt, max_gap=math.inf).check
            await self._send(self._whole, self._folder / "trial", check)
        finally:
            await self._backend.run(restore)

    async def _send_after_trial_weights(self, prompt: list[int], folder: Path, check: Act) -> None:
        """Send full weights for the first time, and prove that they replace all of a server's."""
        names = [spec.name for spec in await self._backend.run(self._whole.specs)]
        of_trial: dict[VllmSampler, dict[str, str]] = {}
        proven = []

        async def note(server: VllmSampler) -> None:
            of_trial[server] = await trial_weights.checksums(server, prompt)

        async def compare(server: VllmSampler) -> None:
            if server in of_trial:
                true = await trial_weights.checksums(server, prompt)
                trial_weights.require_all_replaced(server, of_trial[server], true, names)
                proven.append(server)
            await check(server)

        await self._send(trial_weights.Flipped(self._whole), self._folder / "trial", note)
        await self._send(self._whole, folder, compare)
        if not proven:
            raise ForkgymError("All vLLM servers were lost while they took their first weights.")

    async def _send(self, source: WeightSource, folder: Path, check: Act) -> None:
        """Stage weights, have each server load them, and check that it has."""
        sync, is_adapter = self.choice.sync, self._whole.is_adapter
        weights = Weights(source, self._network.version, is_adapter, folder, self.choice.dtype)
        await self._backend.run(sync.stage, weights)
        await self._sampler.load(lambda server: sync.load(server, weights), check)

    def _probes(self, prompt: list[int], max_gap: float) -> ServerProbes:
        limit = self._sampler.max_context
        return ServerProbes(self._backend, self._network, self._config, prompt, max_gap, limit)


def _is_tied(network: Network) -> bool:
    configs = (network.model.config, network.config)  # a multimodal model may say so in either
    return any(getattr(config, "tie_word_embeddings", False) for config in configs)
