"""A recipe's gradient estimates in a game, against the true gradient."""

import asyncio
from dataclasses import dataclass

import numpy as np

from forkgym.algos.growth.builder import PerTask, Position
from lab.rollouts import TASK, Rollouts

TASKS_PER_BATCH = 4
_RESAMPLES = 200


class RetryFailures(PerTask):
    """Eight episodes; each that failed is forked three times at one turn, drawn at random."""

    async def grow(self, builder):
        failures = [episode for episode in await builder.start(8) if not episode.solved]
        points = [Position(builder.rng.choice(episode.turns[1:])) for episode in failures]
        await builder.fork(points * 3, "retry")


@dataclass
class Estimates:
    gradients: np.ndarray
    """A row for each batch."""
    turns: np.ndarray
    truth: np.ndarray

    def figures(self, rows=slice(None)):
        """The mean's cosine with the truth; and its square along the truth, over the variance.

        The second is for 1,000 sampled turns: twice the ratio means half the turns for equal noise.
        """
        gradients = self.gradients[rows]
        mean = gradients.mean(0)
        along = mean @ self.truth / np.linalg.norm(self.truth)
        noise = gradients.var(0, ddof=1).sum() * self.turns[rows].mean() / 1000
        return along / np.linalg.norm(mean), along * abs(along) / noise

    def resampled(self, seed):
        """The figures of bootstrap samples of the batches."""
        rng, count = np.random.default_rng(seed), len(self.turns)
        return np.array([self.figures(rng.integers(count, size=count)) for _ in range(_RESAMPLES)])


def estimate(recipe, table, keys, turns, seed=0):
    """Batches until so many turns are sampled. The recipe's parts are copied, state and all."""
    growth, credit = (recipe[kind].model_copy(deep=True) for kind in ("growth", "credit"))
    by_episode = getattr(recipe["loss"], "aggregation", "") == "sequence_mean"
    by_episode &= getattr(recipe["loss"], "scope", "") != "turn"

    async def run():
        gradients, counts = [], []
        rollouts = Rollouts(table, keys, seed)
        while sum(counts) < turns:
            rollouts.sampled = 0
            rollouts.ranks.clear()
            trees = await growth([TASK] * TASKS_PER_BATCH, rollouts)
            gradients.append(_gradient(credit(trees), table, by_episode))
            counts.append(rollouts.sampled)
        return Estimates(np.array(gradients), np.array(counts), table.gradient())

    return asyncio.run(run())


def _gradient(paths, table, by_episode):
    """That of the recipe's loss on its first update, before the divisor of the whole batch."""
    pushes = np.zeros_like(table.chances)
    for path in paths:
        tokens = zip(path.turns, path.advantages, path.counts, strict=True)
        counted = [(turn, values[0]) for turn, values, counts in tokens if any(counts)]
        for turn, advantage in counted:
            share = path.weight / len(counted) if by_episode else path.weight
            pushes[turn.context_ids[0], turn.action_ids[0]] += share * advantage
    return (pushes - pushes.sum(1, keepdims=True) * table.chances).ravel()
