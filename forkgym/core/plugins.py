"""What installed packages add through entry points."""

import logging
from collections.abc import Iterator
from importlib.metadata import entry_points
from typing import Any

from forkgym.core.errors import describe

log = logging.getLogger(__name__)


def plugins(group: str) -> Iterator[tuple[str, Any]]:
    """Each entry point's name and object. A broken one must not cost the others."""
    for point in sorted(entry_points(group=group), key=lambda point: (point.name, point.value)):
        try:
            loaded = point.load()
        except Exception as error:
            log.warning("Warning: the plug-in %s did not load: %s", point.value, describe(error))
        else:
            yield point.name, loaded
