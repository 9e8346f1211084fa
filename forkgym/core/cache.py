"""Where things that are slow to make are kept between runs."""

import os
from pathlib import Path

import platformdirs


def cache_folder(name: str) -> Path:
    """The path of a named cache, below `$FORKGYM_CACHE` or else the user's cache folder."""
    top = os.environ.get("FORKGYM_CACHE") or platformdirs.user_cache_dir("forkgym")
    return Path(top).expanduser().absolute() / name
