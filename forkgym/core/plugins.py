"""What installed packages add through entry points."""

import logging
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any

from forkgym.core.errors import describe

log = logging.getLogger(__name__)


def plugins(group: str) -> Iterator[tuple[str, Any]]:
    """Yield the name and object of each entry point in a group.

    One that fails to load is skipped with a warning, so that the others still work.
    """
    for point in sorted(entry_points(group=group), key=lambda point: (point.name, point.value)):
        try:
            loaded = point.load()
        except Exception as error:
            log.warning("Warning: the plug-in %s did not load: %s", point.value, describe(error))
        else:
            yield point.name, loaded
