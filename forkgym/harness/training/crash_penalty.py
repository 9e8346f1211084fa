"""Make sure that crashing or hanging the environment never pays in training."""

import contextlib
from collections.abc import Iterator, Sequence

from forkgym.core.tree import Episode, Tree


@contextlib.contextmanager
def crashes_charged(trees: Sequence[Tree]) -> Iterator[None]:
    """Inside this context, an episode that crashed or hung earns no more than its task's worst.

    Such an episode was never graded, so it would otherwise escape the penalty for a wrong answer.
    An episode without siblings is compared with the whole batch. The stored rewards do not change.
    """
    groups = [tree.scored() for tree in trees]
    if not any(_is_charged(episode) for group in groups for episode in group):
        yield
        return
    worst_of_batch = min(episode.reward for group in groups for episode in group)
    charges = []
    for group in groups:
        worst = min(episode.reward for episode in group) if len(group) > 1 else worst_of_batch
        for episode in filter(_is_charged, group):
            charges.append((episode.last, episode.last.reward, episode.reward - min(worst, 0.0)))
    for turn, reward, charge in charges:
        turn.reward = reward - charge
    try:
        yield
    finally:
        for turn, reward, _ in charges:
            turn.reward = reward


def _is_charged(episode: Episode) -> bool:
    has_hung = episode.last.reason == "timeout"
    agent_crashed_at_a_limit = "ended_by_refusal" in episode.last.details
    return bool(episode.crash) or has_hung or agent_crashed_at_a_limit
