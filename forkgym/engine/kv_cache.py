"""The built-in sampler's keys and values, with an index of the prefixes that they belong to."""

import bisect

import numpy as np
from torch import Tensor

from forkgym.engine.arrays import Ints, common_length

_MOST_SEQUENCES = 4096
"""The most sequences in the index. Each stores all its slots, even if most of them are shared."""


class KVCache:
    """A key-value cache in which sequences with equal prefixes share their entries.

    Each computed token has a *slot*, which is its row in the cache. A slot is in use while a
    running sequence holds it. After that it stays filled, for the next turn or a fork, until room
    is needed and its sequences are the least recently used.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.in_use = 0
        """How many slots the running sequences hold."""
        self.size = 0
        """One more than the highest slot so far. Memory is taken only as this grows."""
        self._free: list[int] = []
        self._running = np.zeros(0, dtype=np.int32)
        self._indexed = np.zeros(0, dtype=np.int32)
        """`_running` and `_indexed` count the running and the indexed sequences at each slot."""
        self._slots: dict[bytes, Ints] = {}
        """The slots of each indexed sequence by its ids, with the least recently used first."""
        self._sorted: list[bytes] = []
        self._pools: dict[tuple[int, str], Tensor] = {}

    def longest_prefix(self, ids: Ints) -> Ints:
        """Return the slots of the longest prefix of `ids` that is in the index."""
        place = bisect.bisect_left(self._sorted, ids.tobytes())
        best = ids[:0]
        # In sorted order, the sequence that shares the most with another is next to it.
        for name in self._sorted[max(0, place - 1) : place + 1]:
            length = common_length(np.frombuffer(name, dtype=ids.dtype), ids)
            if length > len(best):
                best = self._slots[name][:length]
        return best

    def index(self, ids: Ints, slots: Ints) -> None:
        """Add a running sequence to the index, so that later sequences can reuse its slots."""
        name = ids.tobytes()
        place = bisect.bisect_left(self._sorted, name)
        following = self._sorted[place] if place < len(self._sorted) else b""
        if following.startswith(name):
            if name:
                self._slots[following] = self._slots.pop(following)
            return
        self._sorted.insert(place, name)
        self._slots[name] = slots.copy()
        self._indexed[slots] += 1
        if place and name.startswith(self._sorted[place - 1]):
            self._evict(self._sorted[place - 1])
        if len(self._slots) > _MOST_SEQUENCES:
            self._evict(next(iter(self._slots)))

    def not_in_use(self, slots: Ints) -> int:
        """Count the given slots that no running sequence holds."""
        return int(np.count_nonzero(self._running[slots] == 0))

    def hold(self, slots: Ints) -> None:
        """Mark slots as held by one more running sequence, which keeps them from being freed."""
        self.in_use += self.not_in_use(slots)
        self._running[slots] += 1

    def release(self, slots: Ints) -> None:
        """Undo a `hold`, and free the slots that no running or indexed sequence holds any more."""
        self._running[slots] -= 1
        self.in_use -= self.not_in_use(slots)
        self._free_unheld(slots)

    def allocate(self, count: int) -> Ints:
        """Take and hold `count` slots for new tokens, evicting the least recently used if needed.

        The cache grows beyond its capacity only if all its slots are in use.
        """
        while self._slots and self.size - len(self._free) + count > self.capacity:
            self._evict(next(iter(self._slots)))
        kept = max(0, len(self._free) - count)
        reused = self._free[kept:]
        del self._free[kept:]
        start, self.size = self.size, self.size + count - len(reused)
        if self.size > len(self._running):
            more = (0, self._grown_size() - len(self._running))
            self._running, self._indexed = np.pad(self._running, more), np.pad(self._indexed, more)
        slots = np.array([*reused, *range(start, self.size)], dtype=np.int32)
        self.hold(slots)
        return slots

    def write(self, name: tuple[int, str], slots: Tensor, states: Tensor) -> Tensor:
        """Store one layer's keys or values, given as [tokens, heads, width], at `slots`.

        Returns the layer's *pool*, which is the tensor of its keys or values for all slots.
        """
        pool = self._pools.get(name, states[:0])
        if len(pool) < self.size:
            # Zeros, since the padding of a batch may read a slot that is yet to be written.
            grown = states.new_zeros(self._grown_size(), *states.shape[1:])
            grown[: len(pool)] = pool
            pool = self._pools[name] = grown
        return pool.index_copy_(0, slots, states)

    def _grown_size(self) -> int:
        return max(self.size, min(2 * self.size, self.capacity))

    def _evict(self, name: bytes) -> None:
        del self._sorted[bisect.bisect_left(self._sorted, name)]
        slots = self._slots.pop(name)
        self._indexed[slots] -= 1
        self._free_unheld(slots)

    def _free_unheld(self, slots: Ints) -> None:
        self._free += slots[self._running[slots] + self._indexed[slots] == 0].tolist()
