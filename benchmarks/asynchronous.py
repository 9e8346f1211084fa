"""Steps a minute with long-tailed tool delays, synchronous against a staleness of 2, in one run.

The model is tiny, so that the tools set the pace, as where a GPU samples. Exits with 1 below
twice the steps. Run it from the repository's root: python -m benchmarks.asynchronous
"""

import asyncio
import sys
import tempfile

import forkgym
from forkgym.envs import read_tasks
from tests.support import toy

STEPS = 24


class Slow(toy.Agree):
    """Read, then agree."""

    async def score(self, answer):
        # Log-normal: the median is 0.37 s, and one in a hundred takes 6 s or more.
        await asyncio.sleep(self.np_random.lognormal(-1, 1.2))
        return await super().score(answer)


def pace(model, staleness):
    with tempfile.TemporaryDirectory() as out:
        own = {"env": Slow, "steps": STEPS, "tasks_per_step": 4, "growth": {"episodes": 8}}
        own |= {"concurrency": 96, "validation": {"tasks": 0}, "staleness": staleness, "out": out}
        forkgym.train(**toy.settings(model) | own)
        rows = read_tasks(f"{out}/metrics.jsonl")
    rate = 60 * STEPS / sum(row["rollout_seconds"] + row["update_seconds"] for row in rows)
    print(f"staleness {staleness}: {rate:.1f} steps a minute")
    return rate


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        toy.save_babbler(folder)
        slow, fast = (pace(folder, staleness) for staleness in (0, 2))
    print(f"{fast / slow:.2f} times the steps")
    sys.exit(fast < 2 * slow)
