"""Control over when Python looks for garbage."""

import gc
import sys
import weakref
from collections.abc import Iterator
from contextlib import contextmanager

_NEVER = 2**30
LARGE_BYTES = 2**26
"""A smaller model is not worth the fraction of a second that a full collection takes."""
_large_models: "weakref.WeakSet[object]" = weakref.WeakSet()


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


def watch_model(model: object, size: int) -> None:
    """Make `free_models` look out for a model of `size` bytes."""
    if size >= LARGE_BYTES:
        _large_models.add(model)


def free_models() -> None:
    """Give back the memory of the models that are no longer in use.

    A finished run's model is held in reference cycles. Python counts objects and not bytes, so it
    could load several more models before it collected those.
    """
    if _large_models:
        gc.collect()
        sys.modules["torch"].cuda.empty_cache()  # whoever loaded a model has imported it
