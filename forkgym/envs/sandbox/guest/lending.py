"""Which of the tests' own objects the solution may use, and how.

The solution may call a function that it was given, and use the public attributes of a fake. It
can reach nothing that leads to the tests' variables, their source or the test runner.
"""

import io
import os
import random
import sys
import types
from typing import Any

from .plain import loaded_class

_WORK = f"{os.getcwd()}/"
_NAMES = ("__name__", "__qualname__", "__doc__")


def library_name(value: Any) -> tuple[str, str] | None:
    """The module and name of a library's function or class, which the solution can import."""
    if not isinstance(value, type | types.FunctionType | types.BuiltinFunctionType):
        return None
    module, name = str(value.__module__), value.__name__
    if _is_library(module) and getattr(sys.modules[module], name, None) is value:
        return module, name
    return None


def can_lend(value: Any) -> bool:
    """Whether a proxy for an object would be of any use to the solution."""
    if isinstance(value, types.ModuleType):
        return False
    is_built_in = type(value).__module__ == "builtins"
    return is_built_in or callable(value) or hasattr(value, "__next__") or _is_fake(value)


def may_read(holder: Any, name: str) -> bool:
    if name in _NAMES:
        return True
    if name.startswith("_") or not _is_fake(holder):
        return False
    # A mock's own methods, such as `configure_mock`, can set any attribute of anything.
    return not (_is_mock(holder) and hasattr(type(holder), name)) and name != "method_calls"


def may_write(holder: Any, name: str) -> bool:
    """Whether an attribute is a fake's data, and nothing that a test checks the fake with."""
    is_method = callable(getattr(type(holder), name, None))
    return may_read(holder, name) and not (name in _NAMES or is_method or _is_mock(holder))


def _is_library(module: str) -> bool:
    if module not in sys.modules:
        return False
    return not str(getattr(sys.modules[module], "__file__", "")).startswith(_WORK)


def _is_mock(value: Any) -> bool:
    return isinstance(value, loaded_class("unittest.mock", "NonCallableMock"))


def _is_fake(value: Any) -> bool:
    """Whether an object is of a class that the tests define, or of one that is made to be used."""
    if isinstance(value, loaded_class("unittest", "TestCase")):
        return False
    usual = (io.IOBase, types.SimpleNamespace, random.Random, loaded_class("argparse", "Namespace"))
    return isinstance(value, usual) or _is_mock(value) or not _is_library(type(value).__module__)
