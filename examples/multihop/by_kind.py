"""Compare the exact match of two evaluations, for each kind of question.

    python examples/multihop/by_kind.py BASELINE OTHER

The intervals are those of `forkgym compare`, which refuses evaluations with different retrievers.
"""

import sys
from statistics import fmean

import forkgym
from forkgym.harness.metrics import intervals

KINDS = ("chain", "either-or", "yes-no")


def kind_of(task: forkgym.Task) -> str:
    """Only the answer of a chain cannot be guessed between two."""
    answer = task["answers"][0]
    if answer in ("yes", "no"):
        return "yes-no"
    if " or " in task["question"] and answer.lower() in task["question"].lower():
        return "either-or"
    return "chain"


def successes(run: str, kinds: tuple[str, ...]) -> dict[str, list[float]]:
    """For each question of these kinds, 1 or 0 for each of its episodes."""
    return {
        tree.task["question"]: [float(episode.solved) for episode in tree.scored()]
        for tree in forkgym.read_trees(run)
        if kind_of(tree.task) in kinds
    }


def compare(baseline: str, other: str, kinds: tuple[str, ...]) -> str:
    """One line with both scores, and the paired difference with its 95% interval."""
    first, second = successes(baseline, kinds), successes(other, kinds)
    if first.keys() != second.keys():
        raise SystemExit(f"{baseline} and {other} have different questions.")
    if len(first) < 2:
        return "too few questions"
    differences = [fmean(second[question]) - fmean(first[question]) for question in first]
    flip = intervals.flip_size([*first.values(), *second.values()])
    difference, interval = intervals.paired(differences, flip)
    assert interval is not None
    low, high = interval
    before, after = (fmean(map(fmean, scores.values())) for scores in (first, second))
    change = f"{difference:+.3f} [{low:+.3f}, {high:+.3f}]"
    return f"{len(first):3} questions  {before:.3f} to {after:.3f}  {change}"


if __name__ == "__main__":
    if len(sys.argv) != 3:
        raise SystemExit(__doc__)
    baseline, other = sys.argv[1:]
    print(f"{'all':10}", compare(baseline, other, KINDS))
    for kind in KINDS:
        print(f"{kind:10}", compare(baseline, other, (kind,)))
