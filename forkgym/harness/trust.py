"""A folder that someone else wrote names no code that is run.

A trained model's folder says which environment it was trained on, and so may name files to import,
commands and hosts. Those are followed only if this user's own forkgym wrote them down.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.envs.cache import cache_folder
from forkgym.envs.wrapping import WRAPPERS
from forkgym.harness.values import Values, leaves

_KEYS = ("env", "env_args", "wrappers", "mix", "agent")


def remember(written: Mapping[str, Any]) -> None:
    """`written` is a config as its file holds it."""
    with contextlib.suppress(OSError):  # then it must be given again, like a stranger's
        (path := _mark(written)).parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def is_own(written: Mapping[str, Any]) -> bool:
    return os.path.exists(_mark(written))


def check(file: Path, written: Mapping[str, Any], taken: Values, given: Values) -> None:
    """`taken` are the settings with what was taken from the file, and `given` the user's own."""
    if given.get("trust") is True or is_own(written):
        return
    own = dict(leaves(given))
    for key, value in leaves({key: taken[key] for key in _KEYS if key in taken}):
        if key not in own and not _is_inert(key.split("."), value):
            raise UsageError(
                f"{file} was not written by you on this machine, and its {key} = {value!r:.200} "
                "could run code. Read the file and give --trust, or give that setting yourself."
            )


def _mark(written: Mapping[str, Any]) -> Path:
    named = [*map(written.get, _KEYS), written.get("record", {}).get("env_source")]
    text = json.dumps(named, sort_keys=True, default=repr)
    return cache_folder("trusted") / hashlib.sha256(text.encode()).hexdigest()


def _is_inert(path: list[str], value: object) -> bool:
    if path[0] == "mix" and len(path) > 2:
        return path[2] in ("name", "data", "eval_data", "columns") or _is_inert(path[2:], value)
    if path == ["env"]:  # an installed one, and not a file or a module
        return isinstance(value, str) and ":" not in value
    if path[0] == "wrappers" and path[2:] == ["name"]:
        return value in [*WRAPPERS]
    is_number = isinstance(value, int | float) and "unconfined" not in path
    return is_number or value is None or value == []
