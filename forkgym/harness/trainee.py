"""The model under training: the policy that samples from it, and the learner that changes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from forkgym.agents.renderer import Renderer, load_tokenizer
from forkgym.agents.token_policy import TokenPolicy
from forkgym.agents.vocabulary import ModelVocabulary
from forkgym.core.critics import CriticSpec
from forkgym.core.errors import UsageError
from forkgym.core.task import derive_seed
from forkgym.engine import process_group, team, weights
from forkgym.engine.critic import ValueLearner
from forkgym.engine.descent import Descent
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.ranks import Ranks
from forkgym.engine.settings import place
from forkgym.harness.algorithm import Algorithm
from forkgym.harness.backends import Backend
from forkgym.harness.config import TrainConfig
from forkgym.harness.publisher import Publisher


@dataclass
class Trainee:
    backend: Backend
    policy: TokenPolicy
    network: Network
    """The whole model, with the learner's current weights."""
    learner: PackedLearner | Ranks
    critic: Descent | None = None
    publisher: Publisher | None = None

    @classmethod
    async def open(
        cls, backend: Backend, config: TrainConfig, folder: Path, algorithm: Algorithm
    ) -> "Trainee":
        remote = await backend.vllm() if config.backend == "vllm" else None
        renderer = await backend.renderer()
        own, teacher, orders = await _learner(backend, config, algorithm, renderer)
        network = own.network
        learner: PackedLearner | Ranks = own
        if own.team.is_sharded:
            # Beside a server it is only saved and probed, for which the CPU will do.
            device = "cpu" if remote and not algorithm.critic else ""
            network = await backend.network(config.learner, device)
        if orders:
            learner = Ranks(own, orders, network)
            backend.push_async_callback(backend.run, learner.dismiss)
        limits = (network, teacher, remote)
        limit = min(
            (each.max_context for each in limits if each and each.max_context), default=None
        )
        critic = None
        if algorithm.critic:
            critic = await backend.run(_critic, network, config, algorithm.critic)
        sampler = remote or await backend.local(network, renderer)
        sampler.max_context = limit
        publisher = None
        if remote:
            publisher = Publisher(backend, remote, network, config, folder / "adapters")
        return cls(backend, TokenPolicy(renderer, sampler), network, learner, critic, publisher)

    async def publish(self, context: list[int] | None = None) -> None:
        """Make the policy sample from the learner's current weights."""
        if self.publisher:
            await self.publisher.publish(context or self.policy.renderer.template.probe())

    @property
    def vocabulary(self) -> ModelVocabulary:
        return ModelVocabulary(self.policy.renderer, self.network.embed)

    def save(self, folder: Path) -> None:
        if isinstance(self.learner, Ranks):
            self.learner.save(folder)
        else:
            weights.save_learner(self.learner, folder)
        if self.critic:
            weights.save_critic(self.critic, folder)
        self.policy.renderer.tokenizer.save_pretrained(folder)

    async def restore(self, folder: Path, version: int) -> None:
        if isinstance(self.learner, Ranks):
            await self.backend.run(self.learner.restore, folder, version)
        else:
            await self.backend.run(weights.restore_learner, self.learner, folder, version)
        if self.critic:
            await self.backend.run(weights.restore_critic, self.critic, folder)


async def follow(config: TrainConfig, algorithm: Algorithm) -> None:
    """What every rank but the first does."""
    async with Backend(config) as backend:
        learner, _, orders = await _learner(backend, config, algorithm, await backend.renderer())
        await backend.run(Ranks(learner, orders, None).follow)


async def _learner(
    backend: Backend, config: TrainConfig, algorithm: Algorithm, renderer: Renderer
) -> tuple[PackedLearner, Network | None, Any]:
    """This process's learner, the teacher, and among several ranks the group for orders."""
    network = await backend.network(config.learner)
    if network.flex and network.device.type == "cpu":
        raise UsageError("FlexAttention has no backward pass on a CPU. Unset compute.attention.")
    teacher = await backend.run(_teacher, config, renderer) if config.teacher else None
    orders, members = None, None
    if place()[1] > 1:
        orders = await backend.run(process_group.join, network.device)
        kind = team.Sharded if config.compute.parallel == "fsdp" else team.Replicated
        members = await backend.run(kind, network)
    learner = PackedLearner(
        network,
        config.learner,
        # Nothing is sampled from a tempered policy there, so the model itself is fitted.
        temperature=config.sampling.temperature if algorithm.samples else 1.0,
        reference="reference" in algorithm.needs,
        teacher=teacher,
        decode=renderer.decode,
        team=members,
    )
    return learner, teacher, orders


def _critic(policy: Network, config: TrainConfig, spec: CriticSpec) -> Descent:
    seed = derive_seed(config.seed, "critic")
    model = weights.twin(policy.model, seed, frozen_attention=spec.frozen_attention)
    if not any(weight.requires_grad for weight in model.parameters()) and not spec.heads:
        raise UsageError("With its attention frozen, the judge has no weights to train.")
    attention = "flex" if policy.flex else "blocks"
    network = Network(model, packing=policy.packs, attention=attention, dtype=policy.dtype)
    # Looked up at each call, since the sampler sets it only later.
    network.free_sampler_memory = lambda: policy.free_sampler_memory()
    settings = config.learner.model_copy(update={"lr": spec.lr, "lr_schedule": ()})
    if spec.heads:
        return ValueLearner(network, settings, spec.heads, slow_copy=spec.slow_copy, seed=seed)
    return PackedLearner(network, settings, reference=True)


def _teacher(config: TrainConfig, renderer: Renderer) -> Network:
    """It reads the student's very ids, so each must mean the same to it."""
    assert config.teacher is not None
    theirs = load_tokenizer(config.teacher).get_vocab()
    for token, id in sorted(renderer.tokenizer.get_vocab().items()):
        if theirs.get(token) != id:
            raise UsageError(
                f"The teacher needs the student's tokenizer, but {token!r} is {id} for the student "
                f"and {theirs.get(token, 'unknown')} for the teacher. To learn from its text, "
                "evaluate it on training tasks and give that run to forkgym sft."
            )
    model = weights.load_model(config.teacher, config.compute).requires_grad_(False)
    return Network(model, packing=config.compute.packing, attention=config.compute.attention)
