"""Entry points as text, so that an environment's `spec` can be pickled or written as JSON.

Gymnasium reads `module:attribute` by importing the module and getting the attribute. Here the
attribute is `ID@MODULE`, and `__getattr__` finds it. The class itself would not do as the entry
point: it may be local to a function, or have several ids with different tasks.
"""

import importlib
from collections.abc import Callable
from typing import Any
from urllib.parse import quote, unquote

_creators: dict[str, Callable[..., Any]] = {}


def add_entry_point(id: str, module: str, create: Callable[..., Any]) -> str:
    """Return an entry point for `create`, which another process finds by importing `module`."""
    _creators[id] = create
    return f"{__name__}:{quote(id)}@{quote(module)}"  # quoted, since an id may hold a colon


def __getattr__(name: str) -> Callable[..., Any]:
    id, _, module = map(unquote, name.partition("@"))
    if module and id not in _creators:
        importlib.import_module(module)
    if id not in _creators:
        raise AttributeError(f"{id} is not registered. Import the module that registers it.")
    return _creators[id]
