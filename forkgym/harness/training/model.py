"""The model under training: the policy that samples from it, and the learner that changes it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from forkgym.agents.rendering.renderer import Renderer, load_tokenizer
from forkgym.agents.rendering.vocabulary import ModelVocabulary
from forkgym.agents.token_policy import TokenPolicy
from forkgym.core.critics import CriticSpec
from forkgym.core.errors import UsageError
from forkgym.core.task import derive_seed
from forkgym.core.tree import Tree
from forkgym.engine import process_group, team, weights
from forkgym.engine.critic import ValueLearner
from forkgym.engine.descent import Descent
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.rank_weights import RankWeights
from forkgym.engine.settings import place
from forkgym.engine.shared_card import SharedCard
from forkgym.engine.whole_weights import WholeWeights
from forkgym.harness.backends.backend import Backend
from forkgym.harness.backends.served_weights import ServedWeights
from forkgym.harness.backends.sync_choice import choose_sync, own_weight_sync
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs import checkpoints
from forkgym.harness.training.algorithm import Algorithm


@dataclass
class TrainedModel:
    """A model with its sampler, its learner and, for some credit rules, a critic."""

    backend: Backend
    policy: TokenPolicy
    network: Network
    """The whole model, with the learner's current weights."""
    weights: WholeWeights
    learner: PackedLearner
    critic: Descent | None = None
    served_weights: ServedWeights | None = None
    """None where the built-in sampler is used."""
    rank_weights: RankWeights | None = None
    """None where there is only one process."""
    _probe: list[int] = field(default_factory=list)

    @classmethod
    async def open(
        cls, backend: Backend, config: TrainConfig, folder: Path, algorithm: Algorithm
    ) -> "TrainedModel":
        """Load the model and start or connect to its servers. `backend` closes them again."""
        own_sync = own_weight_sync(config)
        remote = await backend.vllm() if config.backend == "vllm" else None
        if remote and config.vllm.sleep:
            await remote.sleep()  # a restored optimiser may not fit beside a server that is awake
        renderer = await backend.renderer()
        own, teacher, orders = await _learner(backend, config, algorithm, renderer)
        network = own.network
        if own.team.is_sharded:
            # This is a whole copy of the sharded model. If a server samples and there is no
            # critic, the copy is only saved and probed, for which the CPU will do.
            device = "cpu" if remote and not algorithm.credit_contract.critic else ""
            network = await backend.network(config.learner, device)
        rank_weights = None
        if orders:
            rank_weights = RankWeights(own, orders, network)
            own.after_update = rank_weights.refresh
            backend.push_async_callback(backend.run, orders.dismiss)
        limits = (network, teacher, remote)
        limit = min(
            (each.max_context for each in limits if each and each.max_context), default=None
        )
        critic = None
        if algorithm.credit_contract.critic:
            critic = await backend.run(_critic, network, config, algorithm.credit_contract.critic)
        sampler = remote or await backend.local(network, renderer)
        sampler.max_context = limit
        whole = await backend.run(WholeWeights, network.model)
        served_weights = None
        if remote:
            choice = await choose_sync(backend, config, remote.members, network, own_sync)
            card = SharedCard(own, orders) if config.vllm.sleep else None
            served_weights = ServedWeights(
                backend, remote, network, whole, config, choice, card, folder / "adapters"
            )
        policy = TokenPolicy(renderer, sampler)
        return cls(backend, policy, network, whole, own, critic, served_weights, rank_weights)

    async def sync_weights(self) -> None:
        """Make the policy sample from the learner's current weights.

        The built-in sampler reads those very tensors, so only servers need anything sent.
        """
        if self.served_weights:
            await self.served_weights.publish(self._probe or self.policy.renderer.template.probe())

    def probe_with(self, trees: Sequence[Tree]) -> None:
        """Check the servers' next weights on a prompt of these trees, where a change shows most."""
        prompts = (turn.context_ids for tree in trees for turn in tree.roots if turn.action_length)
        self._probe = next(prompts, [])

    async def make_room_to_learn(self) -> None:
        """Have servers that share the learner's card free their memory."""
        if self.served_weights:
            await self.served_weights.make_room()

    @property
    def vocabulary(self) -> ModelVocabulary:
        return ModelVocabulary(self.policy.renderer, self.network.embed)

    def save(self, folder: Path) -> None:
        """Write the learner, any critic and the tokenizer to a checkpoint's folder."""
        if self.rank_weights:
            self.rank_weights.save(folder)
        else:
            weights.save_learner(self.learner, folder)
        if self.critic:
            weights.save_critic(self.critic, folder)
        self.policy.renderer.tokenizer.save_pretrained(folder)

    async def restore(self, folder: Path, version: int) -> None:
        """Load the learner and any critic from a checkpoint, whose weights have this `version`."""
        if self.rank_weights:
            await self.backend.run(self.rank_weights.restore, folder, version)
        else:
            await self.backend.run(weights.restore_learner, self.learner, folder, version)
        if self.critic:
            await self.backend.run(weights.restore_critic, self.critic, folder)


async def follow(config: TrainConfig, algorithm: Algorithm) -> None:
    """Run a rank other than the first: load a learner, and carry out the first rank's orders."""
    async with Backend(config) as backend:
        learner, _, orders = await _learner(backend, config, algorithm, await backend.renderer())
        assert orders is not None
        RankWeights(learner, orders, None)
        SharedCard(learner, orders)
        await backend.run(orders.follow)


async def _learner(
    backend: Backend, config: TrainConfig, algorithm: Algorithm, renderer: Renderer
) -> tuple[PackedLearner, Network | None, Orders | None]:
    """This process's learner, any teacher, and the channel for orders if there are ranks."""
    resumed = checkpoints.latest(Path(config.out)) if config.out else None
    network = await backend.network(config.learner, resumed=resumed)
    if network.flex and network.device.type == "cpu":
        raise UsageError("FlexAttention has no backward pass on a CPU. Unset compute.attention.")
    teacher = await backend.run(_teacher, config, renderer) if config.teacher else None
    orders, members = None, None
    _, world_size = place()
    if world_size > 1:
        orders = Orders(await backend.run(process_group.join, network.device))
        kind = team.Sharded if config.compute.parallel == "fsdp" else team.Replicated
        members = await backend.run(kind, network.model)
    learner = PackedLearner(
        network,
        config.learner,
        # A supervised run samples nothing, so it fits the model itself, at temperature 1.
        temperature=config.sampling.temperature if algorithm.samples else 1.0,
        reference="reference" in algorithm.needs,
        teacher=teacher,
        decode=renderer.decode,
        team=members,
        orders=orders,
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
    """Load the teacher. It reads the student's token ids, so each id must mean the same to both."""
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
