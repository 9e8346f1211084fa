"""For runs that send full weights to servers."""

from forkgym.core import Path


def imitate(trees):
    """A credit rule that gives a gradient at every step, whatever the rewards."""
    return [Path.per_episode(episode, 1.0) for tree in trees for episode in tree.episodes()]


def assert_sampled_from_the_learners_weights(rows, steps=3):
    assert len(rows) == steps and not any(row["errors"] for row in rows)
    assert sum(bool(row.get("grad_norm")) for row in rows) >= 2
    assert max(row.get("logprob_gap_max", 0) for row in rows) < 1e-3
