"""SeeUPO's schedule: one optimiser step for each turn index."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import Field

from forkgym.algos.schedules.metrics import combined
from forkgym.core.batch import Path
from forkgym.core.protocols import Learner, Loss
from forkgym.core.settings import Settings


class LastTurnFirst(Settings):
    """SeeUPO (arXiv 2602.06554) updates each turn index in its own step, last turn first.

    The advantages of an episode's earlier turns are multiplied by how much likelier its later turns
    have become.
    """

    clip: float = Field(0.2, ge=0, lt=1)
    """Each turn's probability ratio, and their running product, are clipped to within this distance
    of 1."""

    def __call__(self, paths: Sequence[Path], loss: Loss, learner: Learner) -> dict[str, float]:
        if not any(path.turns for path in paths):
            return learner.update([], loss)
        return combined(self._steps(paths, loss, learner))

    def _steps(
        self, paths: Sequence[Path], loss: Loss, learner: Learner
    ) -> Iterator[dict[str, float]]:
        factors = [1.0] * len(paths)
        moved = False
        # For each path: where its turns are in the path, by their index in the episode.
        places = [
            {len(turn.lineage()) - 1: place for place, turn in enumerate(path.turns)}
            for path in paths
        ]
        for t in sorted(set().union(*places), reverse=True):
            rows: dict[int, Path] = {}
            for i, path in enumerate(paths):
                place = places[i].get(t)
                if place is None or not any(path.counts[place]):
                    continue
                rows[i] = replace(
                    path,
                    turns=[path.turns[place]],
                    advantages=[[a * factors[i] for a in path.advantages[place]]],
                    counts=[path.counts[place]],
                )
            turns = [row.turns[0] for row in rows.values()]
            before = learner.score(turns, loss) if t else None
            metrics = learner.update([*rows.values()], loss, before, moved=moved)
            yield metrics
            moved = moved or bool(metrics.get("grad_norm"))
            if before is None:
                return
            after = learner.score(turns)
            for (i, row), turn in zip(rows.items(), turns, strict=True):
                change = float((after[turn] - before[turn])[row.counts[0]].mean())
                ratio = self._clipped(math.exp(min(change, 1)))
                factors[i] = self._clipped(factors[i] * ratio)

    def _clipped(self, ratio: float) -> float:
        return max(1 - self.clip, min(1 + self.clip, ratio))
