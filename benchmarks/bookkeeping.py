"""Time all that a training step does around the model, at a real size. Exits with 1 on a miss.

The first part takes 256 tasks x 8 episodes x 30 turns through the real token policy, credit rule,
learner, loss, statistics and file. The tokenizer, the sampler, the environment and the model are
stand-ins, whose own time is left out. The second part times a tiny model's steps at ten times the
turns.
"""

import argparse
import asyncio
import random
import resource
import statistics
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import torch

import forkgym
from forkgym import Message, Task
from forkgym.agents.token_policy import TokenPolicy
from forkgym.algos import Clipped, Graph
from forkgym.core import Request, Sampling, Tree, tree_format
from forkgym.core.garbage import full_collections_postponed
from forkgym.core.sampling import Completion
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from forkgym.envs import read_tasks
from forkgym.harness.metrics import stats
from forkgym.harness.runs import atomic
from forkgym.harness.training.stored_advantages import note_advantages
from tests.support import kit

PROMPT, ACTION, OBSERVATION, EPISODES, TURNS = 2000, 250, 750, 8, 30
MOST_SECONDS, MOST_GB, MOST_GROWTH = 20, 3, 12
ROUNDS, STEPS = 3, 6

seconds = Counter()


class Timed:
    """Adds the time of a block to `seconds`. It is entered at every turn, so it must be cheap."""

    def __init__(self, name):
        self._start, self._name = time.perf_counter(), name

    def __enter__(self):
        pass

    def __exit__(self, *_):
        seconds[self._name] += time.perf_counter() - self._start


class RandomTokens:
    """Stands in for the renderer and the sampler. Its ids are new objects, as theirs are."""

    stop_ids, max_context = (), None

    def __init__(self, seed):
        self._rng = np.random.default_rng(seed)
        self._prompt = self._rng.integers(1000, 150_000, PROMPT)

    def _ids(self, count):
        return self._rng.integers(1000, 150_000, count).tolist()

    def rendered(self, turn):
        with Timed("stand-ins"):
            turn.extends = turn.parent
            turn.context_ids = self._ids(OBSERVATION) if turn.parent else self._prompt.tolist()
        return turn

    def read(self, context, action, tools):
        with Timed("stand-ins"):
            return Message("assistant", "word" * len(action))

    async def complete(self, ids, sampling, *, seed, stop_ids):
        with Timed("stand-ins"):
            logprobs = (-self._rng.random(ACTION, dtype=np.float32)).tolist()
            return Completion(self._ids(ACTION), logprobs, [0] * ACTION, stopped=True)


class NoModel(Network):
    """Is given every pack and its plan, and scores all tokens alike."""

    def score(self, pack, plan, **_):
        with Timed("stand-ins"):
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
            with Timed("stand-ins"):  # for the environment
                turn.observation = (Message("user", "word" * OBSERVATION),)
            last = tree.add(turn)
        last.terminated, last.reward = True, float(episode % 2)
    return tree


async def grow_all(tasks):
    return [await grow(number) for number in range(tasks)]


def peak_gb():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9


def one_large_step(tasks):
    network = NoModel(kit.model(), packing=False)
    network.packs = True
    learner = PackedLearner(network, Learning(pack_tokens=16384, max_logprob_gap=9))
    before = peak_gb()
    with Timed("sampling"):
        trees = asyncio.run(grow_all(tasks))
    seconds["sampling"] -= seconds.pop("stand-ins")
    with_trees = peak_gb()
    with full_collections_postponed():  # as in the training loop
        with Timed("credit"):
            paths = Graph()(trees)
            note_advantages(paths)
        with Timed("packing and loss"):
            metrics = learner.update(paths, Clipped())
        seconds["packing and loss"] -= seconds.pop("stand-ins")
        with Timed("statistics"):
            stats.summarize(trees).figures()
        with tempfile.TemporaryDirectory() as folder, Timed("file"):
            atomic.append(Path(folder, "trees.jsonl"), map(tree_format.encode, trees))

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


class Stopwatch:
    """A curriculum that notes the time once in each step, and takes the tasks at random."""

    def __init__(self):
        self.times = []

    def __call__(self, tasks, count, seed):
        return random.Random(seed).sample(tasks, count)

    def observe(self, trees):
        self.times.append(time.perf_counter())


def step_seconds(model, turns):
    """The median step, whole and without its files and checkpoint. Any token ends a turn."""
    sampling = {"max_tokens": 2, "stop": [*map(chr, range(128)), "\ufffd"]}
    stopwatch = Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        forkgym.train(
            env=Endless,
            model=model,
            sampling=sampling,
            curriculum=stopwatch,
            max_turns=turns,
            steps=STEPS,
            tasks_per_step=2,
            validation={"tasks": 0},
            out=out,
            quiet=True,
        )
        rows = read_tasks(f"{out}/metrics.jsonl")
    assert all(row["mean_turns"] == turns for row in rows)
    whole = statistics.median(np.diff(stopwatch.times))
    inner = statistics.median(row["rollout_seconds"] + row["update_seconds"] for row in rows)
    return whole, inner, statistics.median(row["packed_tokens"] for row in rows)


def ten_times_the_turns(turns):
    with tempfile.TemporaryDirectory() as folder:
        model = kit.save_model(folder, max_position_embeddings=2**15)
        # They take turns, so that a slow minute of the machine falls on both.
        rounds = [[step_seconds(model, n) for n in (turns, 10 * turns)] for _ in range(ROUNDS)]
    short, long = np.median(rounds, axis=0)
    whole, inner, tokens = long / short
    print(f"A step of {turns} turns takes {short[0]:.2f} s, and of {10 * turns} {long[0]:.2f} s:")
    print(f"  {whole:.1f} times as long, for a target of {MOST_GROWTH}")
    print(f"  sampling and the update alone take {inner:.1f} times as long")
    print(f"  and it has {tokens:.1f} times the distinct tokens")
    return whole <= MOST_GROWTH


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=256, help="0 leaves the first part out")
    parser.add_argument("--turns", type=int, default=4, help="0 leaves the second part out")
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    met = [one_large_step(options.tasks)] if options.tasks else []
    met += [ten_times_the_turns(options.turns)] if options.turns else []
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
