"""What a credit rule or a shaper's `pay` may be given beside the trees, such as a critic."""

from collections.abc import Callable
from typing import Protocol

from forkgym.core.task import derive_seed
from forkgym.harness.rollout.rollouts import memory_for
from forkgym.harness.training.critic import open_critic
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.prober import ModelProber


class Service(Protocol):
    """Anything that a part is given for one step."""

    def metrics(self) -> dict[str, float]:
        """The figures that it adds to the step's metrics."""


def _critic(plan: Plan, model: TrainedModel, step: int) -> Service:
    seed = derive_seed(plan.config.seed, step, "critic")
    return open_critic(model, plan.config, plan.taskset, seed)


def _prober(plan: Plan, model: TrainedModel, step: int) -> Service:
    memory = memory_for(model.policy, plan.config)
    return ModelProber(model.learner, model.policy.renderer, memory, plan.taskset)


_MAKERS: dict[str, Callable[[Plan, TrainedModel, int], Service]] = {
    "critic": _critic,
    "prober": _prober,
}
"""By the names in `CreditContract.arguments` and `ShaperContract.pay_arguments`."""


class Services:
    """One step's services. Each is made once, and only if a part asks for it."""

    def __init__(self, plan: Plan, model: TrainedModel, step: int) -> None:
        algorithm = plan.algorithm
        asked = set(algorithm.credit_contract.arguments)
        for shaper in algorithm.shaper_contracts:
            asked.update(shaper.pay_arguments)
        self._made = {name: _MAKERS[name](plan, model, step) for name in sorted(asked)}

    @property
    def are_needed(self) -> bool:
        return bool(self._made)

    def get(self, name: str) -> Service:
        return self._made[name]

    def metrics(self) -> dict[str, float]:
        """The metrics of all the services together."""
        found: dict[str, float] = {}
        for service in self._made.values():
            found |= service.metrics()
        return found
