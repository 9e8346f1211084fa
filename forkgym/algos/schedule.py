"""From a batch of paths to optimiser steps."""

import statistics
from collections import defaultdict
from collections.abc import Sequence

from pydantic import Field

from forkgym.core.batch import Path
from forkgym.core.protocols import Learner, Loss
from forkgym.core.settings import Settings


class Passes(Settings):
    """Go over the batch `epochs` times, in `minibatches` steps each time."""

    epochs: int = Field(1, ge=1)
    minibatches: int = Field(1, ge=1)
    """A tree stays in one minibatch, so that its prefixes stay shared."""

    def __call__(self, paths: Sequence[Path], loss: Loss, learner: Learner) -> dict[str, float]:
        places = {group: i for i, group in enumerate(dict.fromkeys(p.group for p in paths))}
        parts = [
            [path for path in paths if places[path.group] % self.minibatches == number]
            for number in range(min(self.minibatches, len(places)))
        ] * self.epochs
        old = learner.score([t for path in paths for t in path.turns]) if len(parts) > 1 else None
        seen = defaultdict(list)
        for part in parts or [[]]:
            for name, value in learner.update(part, loss, old).items():
                seen[name].append(value)
        return {name: _combine(name, values) for name, values in seen.items()}


def _combine(name: str, values: list[float]) -> float:
    if name.endswith(("_tokens", "_logprobs")):
        return sum(values)
    return max(values) if name.endswith("_max") else statistics.fmean(values)
