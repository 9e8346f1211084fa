"""Keep the token ids of long episodes cheap, in time and in memory."""

import operator
from array import array
from functools import cache
from weakref import WeakKeyDictionary

from forkgym.core.tree import Turn

_LARGEST_VOCABULARY = 2**18 + 2**12


class Contexts:
    """The whole contexts of the latest turns, as arrays from which the next turns' are copied.

    Gathering a context anew from the lists of all earlier turns would cost an episode time in
    proportion to the square of its length.
    """

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Turn, array[int]] = WeakKeyDictionary()

    def of(self, turn: Turn) -> "array[int]":
        """The ids of `turn.full_context()`."""
        earlier = turn.extends
        if earlier is not None and earlier in self._latest:
            context = self._latest.pop(earlier) + array("I", earlier.action_ids + turn.context_ids)
        else:
            context = array("I", turn.full_context())
        self._latest[turn] = context
        # Nothing follows a turn that has ended its episode.
        while (oldest := next(iter(self._latest))).done and oldest is not turn:
            del self._latest[oldest]
        return context


def interned(ids: list[int]) -> list[int]:
    """The same ids, as objects that all turns share. Each then takes 8 bytes in place of 40."""
    if len(ids) < 2:  # of one id, `itemgetter` would make no tuple
        return ids
    try:
        return list(operator.itemgetter(*ids)(_shared_ids()))
    except IndexError:  # a vocabulary larger than any today
        return ids


@cache
def _shared_ids() -> list[int]:
    return list(range(_LARGEST_VOCABULARY))
