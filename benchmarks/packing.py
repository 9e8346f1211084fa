"""Time a forward and backward pass over rollout trees, packed and plain, in one run.

Plain is one unpadded sequence per episode through the model's own attention. The ideal speed-up is
the ratio of the tokens that the two compute. Exits with 1 below 85% of it.
"""

import argparse
import random
import statistics
import sys
import time
from collections.abc import Iterator

import torch

from forkgym.algos import Clipped
from forkgym.core.batch import Path
from forkgym.core.tree import Turn
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.weights import load_model

# Prompt tokens, then the children of a node at each depth. Actions have 12 tokens, observations 24.
SHAPES = {
    "flat group of 8, 3 turns": (200, (8, 1, 1)),
    "binary tree, 3 turns": (200, (2, 2, 2)),
    "late forks, 5 turns": (100, (2, 1, 1, 2, 2)),
    "long prompt, 2 turns": (800, (4, 1)),
}
TARGET = 0.85


def leaves(
    rng: random.Random, parent: Turn | None, context: list[int], widths: tuple[int, ...]
) -> Iterator[Turn]:
    for _ in range(widths[0]):
        action = [rng.randrange(100, 1000) for _ in range(12)]
        turn = Turn(parent=parent, extends=parent, context_ids=context, action_ids=action)
        observation = [rng.randrange(100, 1000) for _ in range(24)]
        yield from leaves(rng, turn, observation, widths[1:]) if widths[1:] else [turn]


def batch(prompt: int, widths: tuple[int, ...]) -> list[Path]:
    rng = random.Random(0)
    ends = leaves(rng, None, [rng.randrange(100, 1000) for _ in range(prompt)], widths)
    return [Path.per_turn(end.lineage(), [rng.gauss(0, 1)] * len(widths)) for end in ends]


def timed(learner: PackedLearner, paths: list[Path]) -> tuple[float, float, torch.Tensor]:
    learner.optimizer.zero_grad()
    start = time.perf_counter()
    tokens = learner.backward(paths, Clipped())["packed_tokens"]
    gradient = torch.cat([p.grad.flatten() for p in learner.parameters.values()]).cpu()
    return time.perf_counter() - start, tokens, gradient


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    model = load_model(options.model, Compute(), Learning())
    packed = PackedLearner(Network(model), Learning())
    plain = PackedLearner(Network(model, packing=False), Learning(pack_tokens=1))
    timed(packed, batch(20, (2,)))  # warm up

    print(f"{options.model} with LoRA on {model.device}, {torch.get_num_threads()} threads")
    print(f"{'shape':<26}{'tokens':>14}{'ratio':>7}{'speed-up':>10}{'share':>7}{'grad error':>12}")
    shares = []
    for name, shape in SHAPES.items():
        paths = batch(*shape)
        runs = [(timed(plain, paths), timed(packed, paths)) for _ in range(options.repeats)]
        speedup = statistics.median(slow[0] / fast[0] for slow, fast in runs)
        (_, before, expected), (_, after, found) = runs[0]
        shares.append(speedup / (before / after))
        error = (found - expected).norm() / expected.norm()
        print(
            f"{name:<26}{f'{before} to {after}':>14}{before / after:>7.2f}{speedup:>10.2f}"
            f"{shares[-1]:>7.0%}{error:>12.1e}"
        )
    return int(min(shares) < TARGET)


if __name__ == "__main__":
    sys.exit(main())
