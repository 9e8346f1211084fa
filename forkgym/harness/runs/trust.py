"""Refuse to run code that is named by a folder which someone else wrote.

A run's folder says which environment it was trained or scored on, and so may name files to import,
commands and hosts. These are used only if this user's own forkgym wrote them down.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym.core.cache import cache_folder
from forkgym.core.errors import UsageError
from forkgym.core.syntax.named import is_users_own
from forkgym.envs.wrappers.named import WRAPPERS
from forkgym.harness.config.values import Values, flatten

_KEYS = ("env", "env_args", "wrappers", "mix", "agent")


def remember(written: Mapping[str, Any]) -> None:
    """Note in the user's cache that they wrote this config, given as its file holds it."""
    with contextlib.suppress(OSError):  # the config then counts as someone else's
        path = _mark(written)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


def remember_server(written: Mapping[str, Any]) -> None:
    """Note that the user has sent requests, with any keys, to the server that this config names."""
    remember({"env": _server_of(written)})


def is_own_server(written: Mapping[str, Any]) -> bool:
    """Whether `remember_server` has noted this config's server, with the same keys' variables.

    `is_own` does not tell, since it holds for anyone's run on an environment that the user has run.
    """
    return is_own({"env": _server_of(written)})


def _server_of(written: Mapping[str, Any]) -> list[object]:
    server = written.get("server", {})
    address = [written.get("backend"), written.get("base_url")]
    return [*address, server.get("api_key_env"), server.get("headers_env")]


def remember_syntax(name: str) -> None:
    """Note that the user has named this call syntax. That vouches for nothing else in any run."""
    if is_users_own(name):
        remember({"chat": {"syntax": name}})


def is_own(written: Mapping[str, Any]) -> bool:
    """Whether `remember` has noted a config that names the same code as this one."""
    return os.path.exists(_mark(written))


def check(file: Path, written: Mapping[str, Any], taken: Values, given: Values) -> None:
    """Raise `UsageError` if a setting taken from someone else's file could run code.

    `written` is what the file holds, `given` the user's own settings, and `taken` the two merged.
    The check is skipped if the user gives `trust`.
    """
    if given.get("trust") is True or is_own(written):
        return
    own = dict(flatten(given))
    named = {key: taken[key] for key in _KEYS if key in taken}
    for key, value in flatten(named | _own_syntax(taken)):
        if key not in own and not _is_inert(key.split("."), value):
            raise UsageError(
                f"{file} was not written by you on this machine, and its {key} = {value!r:.200} "
                "could run code. Read the file and give --trust, or give that setting yourself."
            )


def check_syntax(file: Path, written: Mapping[str, Any]) -> None:
    """Refuse to import the call syntax that someone else's run names."""
    syntax = _own_syntax(written)
    if syntax and not (is_own(written) or is_own(syntax)):
        raise UsageError(
            f"{file} was not written by you on this machine, and its chat.syntax = "
            f"{written['chat']['syntax']!r:.200} would run code. Read that code. To accept it, "
            "give that setting yourself in any forkgym eval."
        )


def _own_syntax(settings: Mapping[str, Any]) -> Values:
    """The setting that names a call syntax to import, if there is one."""
    chat = settings.get("chat")
    syntax = chat.get("syntax") if isinstance(chat, Mapping) else None
    return {"chat": {"syntax": syntax}} if is_users_own(syntax) else {}


def _mark(written: Mapping[str, Any]) -> Path:
    named = [*map(written.get, _KEYS), written.get("record", {}).get("env_source")]
    if syntax := _own_syntax(written):
        named.append(syntax)
    if written.get("record", {}).get("kind") == "eval":
        named.append("eval")  # an evaluation vouches for no model's folder
    text = json.dumps(named, sort_keys=True, default=repr)
    return cache_folder("trusted") / hashlib.sha256(text.encode()).hexdigest()


def _is_inert(path: list[str], value: object) -> bool:
    if path[0] == "mix" and len(path) > 2:
        of_the_data = ("name", "data", "eval_data", "columns", "encoding")
        return path[2] in of_the_data or _is_inert(path[2:], value)
    if path == ["env"]:  # an installed one, and not a file or a module
        return isinstance(value, str) and ":" not in value
    if path[0] == "wrappers" and path[2:] == ["name"]:
        return value in [*WRAPPERS]
    is_number = isinstance(value, int | float) and "unconfined" not in path
    return is_number or value is None or value == []
