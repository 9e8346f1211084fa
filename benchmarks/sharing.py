"""Count the tokens that the learner gives a model, against the distinct tokens of its batch.

Each workload runs at several budgets, with full attention and with a sliding window. Those marked
/10 have a tenth of their real lengths and budgets. Exits with 1 if the tokens computed with a
gradient are ever over 1.05 times the distinct tokens.
"""

import random
import sys
from collections import Counter
from typing import NamedTuple

import torch

from forkgym.algos import Clipped
from forkgym.core import Path, Turn
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from tests.support import kit

EPISODES, VOCABULARY, WINDOW, TARGET = 8, 256, 128, 1.05
SCALED_BUDGETS = (205, 819, 1638, 3277, 6554, 13107)


class Workload(NamedTuple):
    tasks: int
    turns: range
    prompt: int
    action: int
    observation: int
    budgets: tuple[int, ...]


WORKLOADS = {
    "2k prompt, 12k to 31k episodes /10": Workload(2, range(10, 31), 200, 25, 75, SCALED_BUDGETS),
    "2k prompt, 21k episodes /10": Workload(2, range(20, 21), 200, 25, 75, SCALED_BUDGETS),
    "1k prompt, 3k to 7k episodes": Workload(3, range(5, 17), 1000, 100, 300, (2048, 8192, 16384)),
    "300 prompt, 1.3k episodes": Workload(3, range(8, 9), 300, 40, 100, (2048, 8192)),
    "8k prompt, 10k episodes /10": Workload(2, range(4, 5), 800, 20, 40, SCALED_BUDGETS[:4]),
}


def episodes_of(workload):
    rng, paths = random.Random(0), []

    def ids(count):
        return rng.choices(range(VOCABULARY), k=count)

    for _ in range(workload.tasks):
        prompt = ids(workload.prompt)
        for _ in range(EPISODES):
            turns = [Turn(context_ids=prompt, action_ids=ids(workload.action))]
            for _ in range(rng.choice(workload.turns) - 1):
                context, action = ids(workload.observation), ids(workload.action)
                turns.append(Turn(extends=turns[-1], context_ids=context, action_ids=action))
            paths.append(Path.per_turn(turns, [1.0] * len(turns)))
    return paths


def distinct_tokens(paths):
    """Counted apart from the engine, as the distinct prefixes of the sequences."""
    prefixes = {}
    for last in (path.turns[-1] for path in paths):
        prefix = None
        for token in last.full_context() + last.action_ids[:-1]:
            prefix = prefixes.setdefault((prefix, token), len(prefixes))
    return len(prefixes)


def computed_tokens(paths, budget, window):
    """By whether they had a gradient."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1}
    model, counts = kit.model("Mistral", VOCABULARY, sliding_window=window, **sizes), Counter()
    learner = PackedLearner(Network(model), Learning(pack_tokens=budget))
    model.get_input_embeddings().register_forward_pre_hook(
        lambda _, inputs: counts.update({torch.is_grad_enabled(): inputs[0].numel()})
    )
    learner.backward(paths, Clipped())
    return counts


def main():
    print("Tokens with a gradient + tokens run before without one, over the distinct tokens")
    worst = 0
    for name, workload in WORKLOADS.items():
        paths = episodes_of(workload)
        distinct = distinct_tokens(paths)
        for window in (None, WINDOW):
            cells = []
            for budget in workload.budgets:
                counts = computed_tokens(paths, budget, window)
                worst = max(worst, counts[True] / distinct)
                cells.append(
                    f"{budget}: {counts[True] / distinct:.2f}+{counts[False] / distinct:.2f}"
                )
            print(f"{name}, window {window}:", *cells, sep="  ", flush=True)
    print(f"At most {worst:.3f} with a gradient, for a target of {TARGET}")
    return int(worst > TARGET)


if __name__ == "__main__":
    sys.exit(main())
