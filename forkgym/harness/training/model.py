"""The model under training: the policy that samples from it, and the learner that changes it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple, cast

from forkgym.agents.rendering.renderer import Renderer, load_tokenizer
from forkgym.agents.rendering.vocabulary import ModelVocabulary
from forkgym.agents.token_policy import TokenPolicy
from forkgym.core.errors import UsageError
from forkgym.core.tree import Tree
from forkgym.engine import process_group, team, weights
from forkgym.engine.descent import Descent
from forkgym.engine.devices import device_of
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.rank_weights import RankWeights
from forkgym.engine.settings import place
from forkgym.engine.sharded_model import ShardedModel, sharded_teacher
from forkgym.engine.shared_card import SharedCard
from forkgym.engine.teacher import KEEPS_NO_STATES
from forkgym.engine.whole_weights import WholeWeights
from forkgym.harness.backends.backend import Backend
from forkgym.harness.backends.served_weights import ServedWeights
from forkgym.harness.backends.sync_choice import choose_sync, own_weight_sync
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs import checkpoints
from forkgym.harness.training import critic_model
from forkgym.harness.training.algorithm import Algorithm
from forkgym.harness.training.embedding_table import EmbeddingTable


@dataclass
class TrainedModel:
    """A model with its sampler, its learner and, for some credit rules, a critic."""

    backend: Backend
    policy: TokenPolicy
    network: Network
    """The model with the learner's current weights, which this process can run by itself."""
    weights: WholeWeights
    learner: PackedLearner
    critic: Descent | None = None
    served_weights: ServedWeights | None = None
    """None where the built-in sampler is used."""
    rank_weights: RankWeights | None = None
    """None where there is only one process."""
    embeddings: EmbeddingTable | None = None
    """None unless the model is sharded."""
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
        own, whole, teacher, orders, sharded = await _load(backend, config, algorithm, renderer)
        rank_weights = None
        if orders:
            rank_weights = RankWeights(own, whole, orders)
            backend.push_async_callback(backend.run, orders.dismiss)
        network, embeddings = own.network, None
        if sharded:
            network = await backend.run(sharded.for_first_rank)
            embeddings = EmbeddingTable(backend, network, len(renderer.tokenizer))
        limits = (network, teacher, remote)
        limit = min(
            (each.max_context for each in limits if each and each.max_context), default=None
        )
        critic = None
        if spec := algorithm.credit_contract.critic:
            make = partial(critic_model.make_critic, network, sharded, config, spec)
            if orders and critic_model.spans_ranks(spec, sharded):
                orders.register("make_critic", partial(make, orders))
                critic = await backend.run(orders.give, "make_critic")
            else:
                critic = await backend.run(make, None)
        sampler = remote or await backend.local(network, renderer)
        sampler.max_context = limit
        served_weights = None
        if remote:
            choice = await choose_sync(backend, config, remote.members, network, own_sync)
            card = SharedCard(own, orders) if config.vllm.sleep else None
            served_weights = ServedWeights(
                backend, remote, network, whole, config, choice, card, folder / "adapters"
            )
        policy = TokenPolicy(renderer, sampler)
        return cls(
            backend, policy, network, whole, own, critic, served_weights, rank_weights, embeddings
        )

    async def sync_weights(self, on_loaded: Callable[[], None] | None = None) -> None:
        """Make the policy sample from the learner's current weights.

        The built-in sampler reads those very tensors, so only servers need anything sent.
        `on_loaded` may be called, even several times, once they have it and before their check.
        """
        if self.embeddings:
            await self.embeddings.refresh()
        if self.served_weights:
            prompt = self._probe or self.policy.renderer.template.probe()
            await self.served_weights.publish(prompt, on_loaded)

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
        return ModelVocabulary(self.policy.renderer, (self.embeddings or self.network).embed)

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
            await self.backend.run(critic_model.restore, self.critic, folder)


async def follow(config: TrainConfig, algorithm: Algorithm) -> None:
    """Run a rank other than the first: load a learner, and carry out the first rank's orders."""
    async with Backend(config) as backend:
        renderer = await backend.renderer()
        learner, whole, _, orders, sharded = await _load(backend, config, algorithm, renderer)
        assert orders is not None
        SharedCard(learner, orders)
        RankWeights(learner, whole, orders)
        spec = algorithm.credit_contract.critic
        if spec and critic_model.spans_ranks(spec, sharded):
            arguments = (learner.network, sharded, config, spec, orders)
            orders.register("make_critic", partial(critic_model.make_critic, *arguments))
        await backend.run(orders.follow)


class _Loaded(NamedTuple):
    """What every rank has."""

    learner: PackedLearner
    weights: WholeWeights
    teacher: Network | None
    orders: Orders | None
    """None where there is only one process."""
    sharded: ShardedModel | None
    """None except under FSDP."""


async def _load(
    backend: Backend, config: TrainConfig, algorithm: Algorithm, renderer: Renderer
) -> _Loaded:
    """Join any other ranks, and load this process's learner."""
    _, world_size = place()
    orders, sharded, members = None, None, None
    if world_size > 1:
        orders = Orders(await backend.run(process_group.join, device_of(config.compute.device)))
    resumed = checkpoints.latest(Path(config.out)) if config.out else None
    if orders and config.compute.parallel == "fsdp":
        settings = (config.compute, config.learner, config.seed)
        sharded = await backend.run(ShardedModel, config.model, *settings, resumed, orders)
        network, members, whole = sharded.network, sharded.team, sharded.weights
    else:
        network = await backend.network(config.learner, resumed=resumed)
        whole = WholeWeights(network.model)
        if orders:
            members = await backend.run(team.Replicated, network.model)
    if network.flex and network.device.type == "cpu":
        raise UsageError("FlexAttention has no backward pass on a CPU. Unset compute.attention.")
    teacher = (
        await backend.run(_teacher, config, renderer, sharded) if config.teacher_model else None
    )
    if algorithm.keeps_teacher_states and not (teacher or network).head.is_chunked:
        raise UsageError(KEEPS_NO_STATES)
    learner = PackedLearner(
        network,
        config.learner,
        # A supervised run samples nothing, so it fits the model itself, at temperature 1.
        temperature=config.sampling.temperature if algorithm.samples else 1.0,
        reference="reference" in algorithm.needs,
        teacher=teacher or cast(Literal["self", "start"] | None, config.teacher),
        decode=renderer.decode,
        team=members,
        orders=orders,
    )
    return _Loaded(learner, whole, teacher, orders, sharded)


def _teacher(config: TrainConfig, renderer: Renderer, sharded: ShardedModel | None) -> Network:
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
    if sharded:
        return sharded_teacher(config.teacher, config.compute)
    model = weights.load_model(config.teacher, config.compute).requires_grad_(False)
    return Network(model, packing=config.compute.packing, attention=config.compute.attention)
