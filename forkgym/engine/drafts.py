"""Guess a sequence's next tokens from its own past, for speculative decoding by prompt lookup.

Agents repeat much of their context: the syntax of a call, names, and passages. A pass over a few
rows takes hardly longer than a pass over one, so the guesses are computed in rows of their own.
Where the sampler then draws the guessed token, the logits after it are already there. A guess has
no say in what is drawn, so the tokens and their probabilities are those of plain sampling.
"""

import numpy as np

from forkgym.engine.arrays import Ints

MOST_ROWS = {"cpu": 16}
"""The number of rows up to which guesses may fill a pass, by type of device.

A GPU gets no guesses, since each of its rows would read the whole context again. A CPU's rows read
a common prefix once.
"""
_SHORTEST_MATCH = 3
"""The fewest matching tokens that lead to a guess, since shorter matches are mostly chance."""


def draft(ids: Ints, most: int) -> list[int]:
    """Guess up to `most` tokens, by copying what followed the sequence's ending the last time.

    The longer the ending that occurred before, the likelier the guess, and so the longer the draft.
    """
    longest_useful = most + _SHORTEST_MATCH - 1
    ends = np.flatnonzero(ids[:-1] == ids[-1])
    matched = 1
    while matched < longest_useful and len(ends):
        reaching = ends[ends >= matched]
        longer = reaching[ids[reaching - matched] == ids[-1 - matched]]
        if not len(longer):
            break
        ends = longer
        matched += 1
    count = matched - _SHORTEST_MATCH + 1
    if count <= 0:
        return []
    start = ends[-1] + 1
    guesses: list[int] = ids[start : start + count].tolist()
    return guesses
