"""Play a fixed number of episodes for each task, as evaluation and validation do."""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from forkgym.core.concurrency import gather
from forkgym.core.llm_client.spending import CostLimit
from forkgym.core.task import derive_seed
from forkgym.core.tree import Tree
from forkgym.harness.config.schema import Attempts
from forkgym.harness.rollout.attempts import play_sample
from forkgym.harness.rollout.branch import Node
from forkgym.harness.rollout.rollouts import Rollouts

if TYPE_CHECKING:
    from forkgym.harness.rollout.ray.pool import Workers


def eval_seed(seed: int) -> int:
    """An evaluation's seed. Validation shares it, so evaluating a checkpoint repeats that score."""
    return derive_seed(seed, "eval")


@dataclass(eq=False)
class Job:
    """A task, and the samples that its tree lacks."""

    root: Node
    samples: list[int]
    unfinished: set[int] = field(init=False)

    def __post_init__(self) -> None:
        self.unfinished = set(self.samples)


async def play_all(
    rollouts: Rollouts,
    jobs: Iterator[Job],
    attempts: Attempts,
    keep: Callable[[Tree], None],
    workers: "Workers | None" = None,
) -> bool:
    """Play the samples of all jobs concurrently, and pass each tree to `keep` when it is whole.

    If the run stops early, `keep` gets the unfinished trees with only their finished samples.
    Returns whether all samples were played, which a limit on the cost can prevent.
    """
    begun: dict[Job, None] = {}

    def samples() -> Iterator[tuple[Job, int]]:
        for job in jobs:
            begun[job] = None
            yield from ((job, sample) for sample in job.samples)

    async def work(queue: Iterator[tuple[Job, int]]) -> None:
        with contextlib.suppress(CostLimit):
            for job, sample in queue:
                if workers:
                    await workers.play(rollouts, job.root, sample, attempts)
                else:
                    await play_sample(rollouts, job.root, sample, attempts)
                job.unfinished.remove(sample)
                if not job.unfinished:
                    del begun[job]
                    keep(job.root.tree)

    try:
        async with rollouts:
            queue = samples()
            await gather(work(queue) for _ in range(rollouts.budgets.concurrency))
    finally:
        for job in begun:
            has_finished_samples = len(job.unfinished) < len(job.samples)
            if has_finished_samples:
                drop_samples(job.root.tree, job.unfinished)
                keep(job.root.tree)
    return not begun


def drop_samples(tree: Tree, samples: set[int]) -> None:
    """Remove these samples from a tree, with all of their attempts."""
    count = tree.meta.get("attempts", 1)
    tree.roots = [root for root in tree.roots if root.rank // count not in samples]
