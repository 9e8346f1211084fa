"""How many tokens a turn has with its whole context, without building that context."""

from forkgym.core.tree import Turn, stored


class Lengths:
    """Counts each earlier turn once, so that a long episode's turns cost no more than its last."""

    def __init__(self) -> None:
        self._known: dict[Turn | None, int] = {None: 0}

    def of(self, turn: Turn) -> int:
        """The tokens of a turn's whole context and action."""
        unknown = []
        earlier: Turn | None = turn
        while earlier is not None and earlier not in self._known:
            unknown.append(earlier)
            earlier = earlier.extends
        for each in reversed(unknown):
            own = len(stored(each, "context_ids")) + each.action_length
            self._known[each] = self._known[each.extends] + own
        return self._known[turn]
