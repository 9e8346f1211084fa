"""ROSE's growth rule, which forks where the likely next tokens differ in meaning."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from forkgym.algos.growth.builder import (
    PerTask,
    Position,
    TreeBuilder,
    first_best,
    own_positions,
    without_errors,
)
from forkgym.algos.growth.uncertainty import MOST_CANDIDATES, candidates, entropy
from forkgym.core.protocols import Vocabulary


class ROSEGrowth(PerTask):
    """ROSE (arXiv 2601.05053) starts each episode anew, or forks at the highest semantic entropy.

    The fork point is chosen among the sampled tokens of all of the task's episodes so far.
    """

    top_logprobs: ClassVar[int] = MOST_CANDIDATES

    episodes: int = Field(8, ge=1)
    restart: float = Field(0.5, ge=0, le=1)
    """The chance that an episode starts from the root."""

    async def grow(self, builder: TreeBuilder) -> None:
        scores: dict[Position, float] = {}
        for _ in range(self.episodes):
            if not scores or builder.rng.random() < self.restart:
                played = await builder.start(1)
            else:
                played = await builder.fork([first_best(scores)], "semantic", save=True)
            for episode in without_errors(played):
                for at in own_positions(episode):
                    scores[at] = semantic_entropy(at, builder.rollouts.vocabulary)


def semantic_entropy(at: Position, vocabulary: Vocabulary) -> float:
    """A token's entropy, times minus the expected similarity of two different candidates for it.

    Similarity is the cosine between the candidates' input embeddings.
    """
    if not (top := candidates(*at)):
        return 0.0
    ids, logprobs = zip(*top, strict=True)
    rows, chances = vocabulary.embed(ids), np.exp(logprobs)
    rows = rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(min=1e-12)
    cosines = rows @ rows.T
    np.fill_diagonal(cosines, 0)
    return float(-(chances @ cosines @ chances) * entropy(*at))
