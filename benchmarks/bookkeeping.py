"""Time all that a training step does around the model, at a real size. Exits with 1 on a miss.

The first part takes 256 tasks x 8 episodes x 30 turns through the real token policy, credit rule,
learner, loss, statistics and file. Only the tokenizer, the sampler and the model are stand-ins,
whose own time is left out. The second part times a tiny model's steps at ten times the turns.
"""

import argparse
import asyncio
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

import forkgym
from forkgym import Message, Task
from forkgym.agents.token_policy import TokenPolicy
from forkgym.algos import Clipped, Graph
from forkgym.core import Request, Sampling, Tree, tree_format
from forkgym.core.sampling import Completion
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from forkgym.envs import read_tasks
from forkgym.harness import files, stats
from forkgym.harness.algorithm import _note_advantages
from tests import kit

PROMPT, ACTION, OBSERVATION, EPISODES, TURNS = 2000, 250, 750, 8, 30
MOST_SECONDS, MOST_GB, MOST_GROWTH = 20, 3, 12

seconds = Counter()


@contextmanager
def timed(name):
    start = time.perf_counter()
    yield
    seconds[name] += time.perf_counter() - start


class RandomTokens:
    """Stands in for the renderer and the sampler. Its ids are new objects, as theirs are."""

    stop_ids, max_context = (), None

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self._prompt = self._rng.integers(1000, 150_000, PROMPT)

    def _ids(self, count):
        return self._rng.integers(1000, 150_000, count).tolist()

    def rendered(self, turn):
        with timed("stand-ins"):
            turn.extends = turn.parent
            turn.context_ids = self._ids(OBSERVATION) if turn.parent else self._prompt.tolist()
        return turn

    def read(self, context, action, tools):
        return Message("assistant", "word" * len(action))

    async def complete(self, ids, sampling, *, seed, stop_ids):
        with timed("stand-ins"):
            logprobs = (-self._rng.random(ACTION, dtype=np.float32)).tolist()
            return Completion(self._ids(ACTION), logprobs, [0] * ACTION, stopped=True)


class NoModel(Network):
    """Is given every pack and its plan, and scores all tokens alike."""

    def score(self, pack, plan, **_):
        return self.model.lm_head.weight[:1, :1].expand(1, len(pack.ids)) - 0.5


async def grow(number):
    tree, source = Tree(Task(id=str(number))), RandomTokens(number)
    policy, sampling = TokenPolicy(source, source), Sampling(max_tokens=ACTION)
    for episode in range(EPISODES):
        last = None
        for _ in range(TURNS):
            request = Request(task=tree.task, parent=last, sampling=sampling, earlier_tools=[])
            turn = await policy.act(request)
            turn.rank = 0 if last else episode
            turn.observation = (Message("user", "word" * OBSERVATION),)
            last = tree.add(turn)
        last.terminated, last.reward = True, float(episode % 2)
    return tree


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def one_large_step(tasks):
    network = NoModel(kit.model(), packing=False)
    network.packs = True
    learner = PackedLearner(network, Learning(pack_tokens=16384, max_logprob_gap=9))
    before = peak_gb()
    with timed("sampling"):
        trees = [asyncio.run(grow(number)) for number in range(tasks)]
    seconds["sampling"] -= seconds.pop("stand-ins")
    with_trees = peak_gb()
    with timed("credit"):
        paths = Graph()(trees)
        _note_advantages(paths)
    with timed("packing and loss"):
        metrics = learner.update(paths, Clipped())
    with timed("statistics"):
        stats.summarize(trees).figures()
    with timed("file"), tempfile.TemporaryDirectory() as folder:
        files.append(Path(folder, "trees.jsonl"), map(tree_format.dumps, trees))

    print(f"{tasks} tasks: {metrics['packed_tokens']:,} distinct tokens")
    for name, spent in seconds.items():
        print(f"  {name:<17}{spent:6.1f} s")
    memory = peak_gb() - before
    print(f"  {'in all':<17}{seconds.total():6.1f} s, for a target of {MOST_SECONDS}")
    print(f"  {memory:.2f} GB at the peak, for a target of {MOST_GB}")
    print(f"  of which the trees themselves take {with_trees - before:.2f} GB")
    return seconds.total() < MOST_SECONDS and memory < MOST_GB


class Endless(forkgym.Env):
    """Says the same for as many turns as the run allows, and pays at random."""

    def load_tasks(self):
        return [{"id": number} for number in range(64)]

    async def start(self, task):
        return f"Task {task['id']}"

    async def respond(self, reply):
        self.reward(self.np_random.random())
        return "Go on."


def step_seconds(model, turns):
    """The median step but the first, in which every token of a turn ends it."""
    sampling = {"max_tokens": 2, "stop": [*map(chr, range(128)), "\ufffd"]}
    with tempfile.TemporaryDirectory() as out:
        own = {"max_turns": turns, "steps": 6, "tasks_per_step": 2, "validation": {"tasks": 0}}
        forkgym.train(env=Endless, model=model, sampling=sampling, out=out, quiet=True, **own)
        rows = read_tasks(f"{out}/metrics.jsonl")[1:]
    assert all(row["mean_turns"] == turns for row in rows)
    return statistics.median(row["rollout_seconds"] + row["update_seconds"] for row in rows)


def ten_times_the_turns(turns):
    with tempfile.TemporaryDirectory() as folder:
        model = kit.save_model(folder, max_position_embeddings=2**15)
        short, long = step_seconds(model, turns), step_seconds(model, 10 * turns)
    print(f"A step of {turns} turns takes {short:.2f} s, and of {10 * turns} turns {long:.2f} s:")
    print(f"  {long / short:.1f} times as long, for a target of {MOST_GROWTH}")
    return long / short <= MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=256, help="0 leaves the first part out")
    parser.add_argument("--turns", type=int, default=4, help="0 leaves the second part out")
    options = parser.parse_args()
    torch.set_num_threads(1)
    met = [one_large_step(options.tasks)] if options.tasks else []
    met += [ten_times_the_turns(options.turns)] if options.turns else []
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
