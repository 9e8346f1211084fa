"""The value critic or the judge that a credit rule is given in one step."""

import asyncio
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from forkgym.algos.schedules.metrics import combined
from forkgym.core.batch import Path
from forkgym.core.concurrency import gather
from forkgym.core.critics import Target, Values
from forkgym.core.errors import ContextError, ForkgymError, PolicyError
from forkgym.core.protocols import Loss
from forkgym.core.sampling import Request
from forkgym.core.task import Task, derive_seed
from forkgym.core.tree import Turn, offered
from forkgym.engine.critic import ValueLearner
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.rollout.rollouts import memory_for
from forkgym.harness.tasksets.privileged import privileged
from forkgym.harness.tasksets.taskset import TaskSet
from forkgym.harness.training.informed import Informer
from forkgym.harness.training.model import TrainedModel


class Proposer:
    """What a value critic and a judge have in common. One is made for each step.

    It samples further actions for the credit rule, and gathers the step's metrics.
    """

    def __init__(
        self, model: TrainedModel, config: TrainConfig, taskset: TaskSet, seed: int
    ) -> None:
        self.seed = seed
        self._model, self._config, self._taskset = model, config, taskset
        self._learner: Any = model.critic
        self._run = model.backend.run
        self._renderer, self._memory = model.policy.renderer, memory_for(model.policy, config)
        self._numbers = itertools.count()
        self._slots = asyncio.Semaphore(config.concurrency)
        self._rows: list[dict[str, float]] = []
        self._failures: list[PolicyError] = []

    def report(self, **metrics: float) -> None:
        self._rows.append(metrics)

    def metrics(self) -> dict[str, float]:
        """The step's reported metrics, combined, with the number of proposals that failed."""
        return combined(self._rows) | {"failed_proposals": len(self._failures)}

    async def propose(self, turns: Sequence[Turn]) -> list[Turn | None]:
        earlier = len(self._failures)
        made = await gather(self._propose(turn, next(self._numbers)) for turn in turns)
        if turns and len(self._failures) - earlier == len(turns):
            raise ForkgymError(f"No new action could be sampled: {self._failures[-1]}")
        self.report(proposed_tokens=sum(turn.sampled_tokens for turn in made if turn))
        return made

    async def _propose(self, turn: Turn, number: int) -> Turn | None:
        config = self._config
        request = Request(
            task=Task(),
            tools=offered(turn),
            sampling=config.summary_sampling if turn.kind == "summary" else config.sampling,
            seed=derive_seed(self.seed, "proposal", number),
            max_context=self._config.max_context,
            prefix=(turn, 0),
        )
        try:
            async with self._slots:
                new = await self._model.policy.act(request)
        except ContextError:
            return None
        except PolicyError as error:
            self._failures.append(error)
            return None
        for name in ("kind", "parent", "prompt", "history", "follows", "tools"):
            setattr(new, name, getattr(turn, name))
        new.reuses = None
        return new

    def _fitting(self, turn: Turn) -> Turn | None:
        """The turn, or None if it is too long for the critic's context."""
        limit = self._learner.network.max_context
        if limit and len(turn.full_context()) + len(turn.action_ids) > limit:
            return None
        return turn


class ValueCritic(Proposer):
    """A `Critic`: value heads on a twin of the model, as GAE and ArCHer use."""

    async def values(self, turns: Sequence[Turn], *, slow: bool = False) -> Values:
        found: Values = await self._run(self._learner.values, turns, slow)
        return found

    async def fit(self, targets: Sequence[Target], *, follow: float = 0.0) -> None:
        self._rows.append(await self._run(self._learner.fit, targets, follow))

    def next_state(self, turn: Turn) -> Turn | None:
        if not (turn.truncated and turn.observation):
            return None
        following = Turn(parent=turn, action_ids=[0])
        self._memory.prepare(following)
        return self._fitting(self._renderer.rendered(following))


class PrivilegedJudge(Proposer):
    """A `Judge`: a twin of the model that is told what the policy is not, as in SWEET-RL."""

    def __init__(
        self, model: TrainedModel, config: TrainConfig, taskset: TaskSet, seed: int
    ) -> None:
        super().__init__(model, config, taskset, seed)
        self._informer = Informer(self._renderer, self._learner.network.max_context)

    def privileged(self, task: Task) -> str:
        return privileged(self._taskset, task)

    def informed(self, turn: Turn, note: str) -> Turn | None:
        if not (found := self._informer.informed(turn, note)):
            self.report(unjudged_tokens=len(turn.action_ids))
        return found

    async def gains(self, turns: Sequence[Turn]) -> Mapping[Turn, float]:
        now = await self._run(self._learner.score, turns)
        first = await self._run(self._learner.reference, turns)
        return {turn: float((now[turn] - first[turn]).mean()) for turn in turns}

    async def update(self, paths: Sequence[Path], loss: Loss) -> None:
        found = await self._run(self._learner.update, paths, loss)
        self.report(**{f"critic_{key}": found[key] for key in found.keys() & {"loss", "grad_norm"}})


def open_critic(model: TrainedModel, config: TrainConfig, taskset: TaskSet, seed: int) -> Proposer:
    """The critic that a credit rule is given in one step, of the kind that it asked for."""
    kind = ValueCritic if isinstance(model.critic, ValueLearner) else PrivilegedJudge
    return kind(model, config, taskset, seed)
