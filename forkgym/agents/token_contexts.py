"""The ids that a sampler is given, built up turn by turn."""

from array import array
from weakref import WeakKeyDictionary

from forkgym.core.tree import Turn, stored


class Contexts:
    """The whole contexts of the latest turns, as arrays that the next turns take over.

    Gathering a context anew from the lists of all earlier turns would cost an episode time in
    proportion to the square of its length.
    """

    def __init__(self) -> None:
        self._latest: WeakKeyDictionary[Turn, array[int]] = WeakKeyDictionary()
        self._sweep_at = 0

    def of(self, turn: Turn) -> "array[int]":
        """The ids of `turn.full_context()`. The array is extended in place for the next turn."""
        earlier = turn.extends
        if earlier is not None and earlier in self._latest:
            context = self._latest.pop(earlier)
            context.extend(stored(earlier, "action_ids"))
            context.extend(stored(turn, "context_ids"))
        else:
            context = array("I", turn.full_context())
        self._latest[turn] = context
        if len(self._latest) > self._sweep_at:
            # Nothing follows a turn that has ended its episode.
            for ended in [each for each in self._latest if each.done]:
                del self._latest[ended]
            self._sweep_at = 2 * len(self._latest)
        return context
