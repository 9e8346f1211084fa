"""The rollout loop with a scripted policy: its turns a second, and how it scales.

Exits with 1 below 2,000 turns a second, or if ten times the episodes or the turns cost over 1.5
times as much time or memory for each turn.
"""

import asyncio
import gc
import statistics
import sys
import time
import tracemalloc

import forkgym
from forkgym.agents import ScriptedPolicy
from forkgym.algos import Flat
from forkgym.harness.config.schema import Budgets
from forkgym.harness.rollout.rollouts import Rollouts

SIZES = {"base": (64, 20), "10x episodes": (640, 20), "10x turns": (64, 200)}
TIMED_TURNS = 12_800


class Counter(forkgym.ToolEnv):
    """Count."""

    def start(self, task):
        self.count = 0
        return "Begin."

    @forkgym.tool
    def add(self, amount: int) -> int:
        """Add to the count. It blocks, as most users' tools do."""
        self.count += amount
        return self.count


async def begin(task):
    return Counter(), task


def play(episodes, turns):
    async def run():
        policy = ScriptedPolicy(lambda task, messages: "add(amount=1)")
        tasks = [forkgym.Task(id=number) for number in range(episodes // 8)]
        budgets = Budgets(max_turns=turns)
        async with Rollouts(begin, policy, budgets, 0) as rollouts:
            return await Flat(episodes=8)(tasks, rollouts)

    trees = asyncio.run(run())
    assert sum(1 for tree in trees for _ in tree.turns()) == episodes * turns


def seconds(episodes, turns):
    """For each turn. Small sizes are repeated, so that all are timed over as many turns."""
    gc.collect()
    began = time.perf_counter()
    for _ in range(TIMED_TURNS // (episodes * turns)):
        play(episodes, turns)
    return (time.perf_counter() - began) / TIMED_TURNS


def peak_bytes(episodes, turns):
    gc.collect()
    tracemalloc.start()
    play(episodes, turns)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (episodes * turns)


if __name__ == "__main__":
    rounds = [{name: seconds(*size) for name, size in SIZES.items()} for _ in range(3)]
    costs = {
        name: (statistics.median(each[name] for each in rounds), peak_bytes(*size))
        for name, size in SIZES.items()
    }
    for name, (taken, size) in costs.items():
        print(f"{name:<13} {SIZES[name]}  {1 / taken:6.0f} turns/s  {size:6.0f} bytes a turn")
    ratios = [a / b for own in costs.values() for a, b in zip(own, costs["base"], strict=True)]
    sys.exit(max(ratios) > 1.5 or max(taken for taken, _ in costs.values()) > 1 / 2000)
