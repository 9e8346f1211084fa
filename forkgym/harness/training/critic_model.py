"""Make the critic that a credit rule asks for: a second adapter on the policy's weights."""

from pathlib import Path

from forkgym.core.critics import CriticSpec
from forkgym.core.errors import UsageError
from forkgym.core.task import derive_seed
from forkgym.engine import weights
from forkgym.engine.critic import ValueLearner
from forkgym.engine.descent import Descent
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.sharded_model import ShardedModel
from forkgym.engine.team import Borrowing, Replicated, Team
from forkgym.harness.config.schema import TrainConfig


def spans_ranks(spec: CriticSpec, sharded: ShardedModel | None) -> bool:
    """Whether all ranks train the critic, and not only the first.

    Under FSDP they must all fetch the same weights at the same time. A judge cannot, since it calls
    the output layer once for each chunk of its own tokens.
    """
    return bool(spec.heads) or not sharded


def make_critic(
    policy: Network,
    sharded: ShardedModel | None,
    config: TrainConfig,
    spec: CriticSpec,
    orders: Orders | None,
) -> Descent:
    """Make this process's critic. With `orders`, every rank calls this, and they share its work."""
    seed = derive_seed(config.seed, "critic")
    original = sharded.skeleton if sharded else policy.model
    model = weights.twin(original, seed, frozen_attention=spec.frozen_attention)
    if not any(weight.requires_grad for weight in model.parameters()) and not spec.heads:
        raise UsageError("With its attention frozen, the judge has no weights to train.")
    probe = sharded.lend_to(model, on_all_ranks=bool(orders)) if sharded else None
    like = sharded.network if sharded else policy  # the first rank's own network may differ
    attention = "flex" if like.flex else "blocks"
    network = Network(model, packing=like.packs, attention=attention, dtype=like.dtype, probe=probe)
    if sharded:
        network.holds_weights = False
        network.recomputes = True  # as every model that borrows its weights does
    # Looked up at each call, since the sampler sets it only later.
    network.free_sampler_memory = lambda: policy.free_sampler_memory()

    team = Team()
    if orders:
        team = Borrowing(model, sharded.team) if sharded else Replicated(model)
    settings = config.learner.model_copy(update={"lr": spec.lr, "lr_schedule": ()})
    critic: Descent
    if spec.heads:
        critic = ValueLearner(
            network,
            settings,
            spec.heads,
            slow_copy=spec.slow_copy,
            seed=seed,
            team=team,
            orders=orders,
        )
    else:
        critic = PackedLearner(
            network, settings, reference=True, team=team, orders=orders, name="critic"
        )
    critic.register("restore", lambda folder: weights.restore_critic(critic, folder))
    return critic


def restore(critic: Descent, folder: Path) -> None:
    """Load a critic from a checkpoint, on every rank that has it."""
    critic.on_all_ranks("restore", folder)
