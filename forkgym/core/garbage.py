"""Control over when Python looks for garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30


@contextmanager
def full_collections_postponed() -> Iterator[None]:
    """Within this, Python's cycle collector examines only young objects.

    A full collection visits every turn of a step, which takes a second at a real size. Credit and
    packing make enough objects to set off several, and these find nothing, since the trees are
    still in use. Afterwards one collection frees the trees.
    """
    young, middle, old = gc.get_threshold()
    if old == _NEVER:  # another run in this process has postponed them, and will restore them
        yield
        return
    gc.set_threshold(young, middle, _NEVER)
    try:
        yield
    finally:
        gc.set_threshold(young, middle, old)
