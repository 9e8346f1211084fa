"""Copy a turn of an earlier step into a new episode, with the tokens that were sampled then."""

from collections.abc import Mapping

from forkgym.core.tree import STORED, UNFINISHED, Turn

_AS_SAMPLED = (
    *("kind", "prompt", "history", "tools", "message"),
    *("context_ids", "action_ids", "logprobs", "versions", "spans"),
)
_MARKS_OF_SAMPLING = ("cue", UNFINISHED)


def unplayed_copy(earlier: Turn, copies: Mapping[Turn | None, Turn | None]) -> Turn:
    """A copy of a turn as it was before the environment saw it, which counts no sampled token.

    `copies` gives the copy of each turn before it in its episode, and None for None.
    """
    turn = Turn(
        parent=copies[earlier.parent],
        extends=copies[earlier.extends],
        follows=copies[earlier.follows],
        marks={key: earlier.marks[key] for key in _MARKS_OF_SAMPLING if key in earlier.marks},
        **{name: getattr(earlier, name) for name in _AS_SAMPLED},
    )
    turn.marks[STORED] = True
    return turn
