"""Token sequences stored with each shared prefix once."""

from collections.abc import Sequence


class Trie:
    """Each distinct prefix has a slot. Slots are given out in order, so they rise along a path."""

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self._slots: dict[tuple[int, int], int] = {}

    def __len__(self) -> int:
        return len(self.tokens)

    def missing(self, ids: Sequence[int]) -> int:
        """How many slots inserting `ids` would add."""
        slot: int | None = -1
        for position, token in enumerate(ids):
            assert slot is not None
            if (slot := self._slots.get((slot, token))) is None:
                return len(ids) - position
        return 0

    def insert(self, ids: Sequence[int], path: list[int] | None = None) -> list[int]:
        """The slot of each id. `path` holds those of a prefix already inserted, and is extended."""
        path = [] if path is None else path
        for position in range(len(path), len(ids)):
            slot = self._slots.setdefault((path[-1] if path else -1, ids[position]), len(self))
            if slot == len(self):
                self.tokens.append(ids[position])
                self.positions.append(position)
            path.append(slot)
        return path
