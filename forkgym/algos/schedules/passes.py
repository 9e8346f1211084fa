"""The usual schedule: epochs of minibatches over the whole batch."""

from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.schedules.metrics import combined
from forkgym.core.batch import Path
from forkgym.core.protocols import Learner, Loss
from forkgym.core.settings import Settings


class Passes(Settings):
    """Goes over the batch `epochs` times, in `minibatches` optimiser steps each time."""

    epochs: int = Field(1, ge=1)
    minibatches: int = Field(1, ge=1)
    """The optimiser steps in each epoch. A tree stays in one minibatch, so that its prefixes stay
    shared."""

    def __call__(self, paths: Sequence[Path], loss: Loss, learner: Learner) -> dict[str, float]:
        places = {group: i for i, group in enumerate(dict.fromkeys(p.group for p in paths))}
        parts = [
            [path for path in paths if places[path.group] % self.minibatches == number]
            for number in range(min(self.minibatches, len(places)))
        ]
        if len(parts) * self.epochs < 2:
            return learner.update(paths, loss)
        if all(path.supervised for path in paths):  # no ratio, and so no pass for `old`
            steps = enumerate(parts * self.epochs)
            return combined(learner.update(part, loss, moved=done > 0) for done, part in steps)
        # Score each minibatch by itself, so that it is packed as in its update. In bfloat16,
        # another packing would round differently, and could push a ratio past a clip bound.
        olds = [learner.score([t for path in part for t in path.turns], loss) for part in parts]
        scored = [*zip(parts, olds, strict=True)] * self.epochs
        return combined(learner.update(part, loss, old) for part, old in scored)
