"""Episodes cut into segments: the stretches of action tokens between forks."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forkgym.core.tree import Episode, Turn


class Segment(NamedTuple):
    """A stretch of action tokens that the same episodes share."""

    members: list[int]
    """The indices of the episodes that pass through it."""
    length: int


def segments(episodes: Sequence[Episode]) -> list[list[Segment]]:
    """Cut each episode into its segments, which may span turns, or start or end inside one."""
    tokens = [list(sources(episode)) for episode in episodes]
    members = defaultdict(list)
    for number, own in enumerate(tokens):
        for token in own:
            members[token].append(number)
    return [
        [Segment(each, len([*run])) for each, run in itertools.groupby(own, members.__getitem__)]
        for own in tokens
    ]


def sources(episode: Episode) -> Iterator[tuple[Turn, int]]:
    """For each action token of an episode, the turn that first sampled it and its index there."""
    for turn in episode.turns:
        for place in range(len(turn.action_ids)):
            source = turn
            while source.reuses and place < source.reused:
                source = source.reuses
            yield source, place
