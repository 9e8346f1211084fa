"""Draws a run's demonstrations in order, and keeps count of those that could not be used."""

from collections import Counter
from typing import Any

from forkgym.agents.token_policy import TokenPolicy
from forkgym.core.errors import UsageError
from forkgym.core.tree import Tree
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.rollout.rollouts import memory_for
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.training.demonstrations.pool import Demonstrations

_TRIED = 64
"""After so many demonstrations without a usable one, the run stops."""


class DemonstrationSampler:
    """Draws from the pools of good and failed demonstrations, from the place saved in `state`."""

    def __init__(
        self, pool: Demonstrations, policy: TokenPolicy, config: TrainConfig, state: TrainState
    ) -> None:
        self._pool, self._policy, self._config, self._state = pool, policy, config, state
        self._drawn = Counter(state.demonstrated)

    async def draw(self, count: int, failed: bool, cue: str | None) -> list[Tree]:
        """The next `count` demonstrations in the model's tokens, less any that cannot be used."""
        kind = "failed" if failed else "good"
        if not self._pool.pools[kind]:
            raise UsageError('To draw failed episodes, a part must list "failures" in its `needs`.')
        places = range(self._drawn[kind], self._drawn[kind] + count)
        self._drawn[kind] += count
        limits = (self._config.max_context, self._policy.sampler.max_context)
        max_context = min(filter(None, limits), default=None)
        memory = memory_for(self._policy, self._config)
        return await self._pool.draw(kind, places, cue, memory, max_context)

    def refuse_if_all_unusable(self) -> None:
        """Stop a run that has drawn many demonstrations, or is at its end, and could use none."""
        drawn, skipped = self._drawn.total(), self._pool.skipped
        is_last_step = self._state.step + 1 == self._config.steps
        has_tried_enough = is_last_step or drawn >= min(_TRIED, len(self._pool))
        all_skipped = drawn == self._state.skipped + skipped.total()
        if drawn and has_tried_enough and all_skipped:
            reasons = ", or ".join(skipped)
            raise UsageError(f"None of {drawn} demonstrations could be used: {reasons}.")

    def end_step(self, used: int) -> dict[str, Any]:
        """Move the step's counts into the run's state, and return them as metrics."""
        skipped = self._pool.skipped
        metrics = {"demonstrations": used, "skipped_demonstrations": dict(skipped)}
        self._state.demonstrated = dict(self._drawn)
        self._state.skipped += skipped.total()
        skipped.clear()
        return metrics
