"""Batches of random tokens, in the shapes that rollouts have."""

import random
from collections.abc import Sequence

from forkgym.core.batch import Path
from forkgym.core.tree import Turn


def random_tree(
    seed: int, vocabulary: int, *, prompt: int, action: int, result: int, forks: Sequence[int]
) -> list[Path]:
    """Make a path with a random advantage for each episode of one task.

    `prompt`, `action` and `result` are numbers of tokens. `forks` has an entry for each turn, which
    says how many ways an episode goes on there: `[8, 1, 1]` is a flat group of 8 with 3 turns.
    """
    rng = random.Random(seed)

    def tokens(count: int) -> list[int]:
        return rng.choices(range(vocabulary), k=count)

    ends: list[Turn | None] = [None]
    for width in forks:
        children = []
        for parent in ends:
            context = tokens(result if parent else prompt)
            children += [
                Turn(parent=parent, extends=parent, context_ids=context, action_ids=tokens(action))
                for _ in range(width)
            ]
        ends = children
    return [
        Path.per_turn(end.lineage(), [rng.gauss(0, 1)] * len(forks), group=seed) for end in ends
    ]


def flat_group(seed: int, vocabulary: int, *, episodes: int, length: int) -> list[Path]:
    """Make episodes of 8 turns and `length` tokens, the first quarter of which is their prompt."""
    action = length // 32
    result = length // 16
    prompt = length - 8 * action - 7 * result
    forks = [episodes, *[1] * 7]
    return random_tree(seed, vocabulary, prompt=prompt, action=action, result=result, forks=forks)
