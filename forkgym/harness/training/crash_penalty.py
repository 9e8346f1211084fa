"""Make sure that an episode which escapes its grader never gains by that in training."""

import contextlib
from collections.abc import Iterator, Sequence

from forkgym.core.tree import CUT_OFF, Episode, Tree


@contextlib.contextmanager
def crashes_charged(trees: Sequence[Tree]) -> Iterator[None]:
    """Inside this context, episodes that were never graded are charged as a wrong answer would be.

    Each is compared with its task's episodes or, without siblings, with the whole batch. The stored
    rewards do not change.
    """
    groups = [tree.scored() for tree in trees]
    batch = [episode for group in groups for episode in group]
    charges = []
    for group in groups:
        peers = group if len(group) > 1 else batch
        for episode in group:
            if charge := _charge(episode, peers):
                charges.append((episode.last, episode.last.reward, charge))
    for turn, reward, charge in charges:
        turn.reward = reward - charge
    try:
        yield
    finally:
        for turn, reward, _ in charges:
            turn.reward = reward


def _charge(episode: Episode, peers: Sequence[Episode]) -> float:
    """What to take off an episode's reward.

    One that crashed or hung earns what the worst of its peers does, and at most 0. One that a token
    limit cut off keeps what it has earned, less any penalty that its peers got for their answers.
    """
    if _has_crashed(episode):
        return episode.reward - min(0.0, *(peer.reward for peer in peers))
    if not (episode.last.truncated and episode.last.reason in CUT_OFF):
        return 0.0
    penalised = [peer for peer in peers if not peer.last.truncated and peer.reward < 0]
    if not penalised:
        return 0.0
    penalty = -min(peer.last.reward for peer in penalised)
    lead = episode.reward - min(peer.reward for peer in penalised)
    return max(0.0, min(penalty, lead))


def _has_crashed(episode: Episode) -> bool:
    agent_crashed_at_a_limit = "ended_by_refusal" in episode.last.details
    return bool(episode.crash) or agent_crashed_at_a_limit
