"""Give the solution what a test has set up around it: files, variables, and a few patches."""

import contextlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

from .plain import is_path
from .shared_files import SharedFiles, is_importable

PATCHABLE = {
    "builtins": ("input", "print"),
    "sys": ("argv", "stdin"),
    "time": ("time", "monotonic", "perf_counter", "sleep"),
    "random": ("random", "randint", "randrange", "uniform", "choice", "sample", "shuffle"),
}
"""The libraries' attributes whose patches reach the solution, by module."""
_PATH = re.compile(r"[\w./ -]{1,255}")
_EXTENSION = re.compile(r"\.[A-Za-z]\w{0,7}$")
_MAX_NAMED = 32
"""How many of the paths that were last passed to the solution stay shared."""


class Surroundings:
    """The tests' record of what the solution has been told about its surroundings."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        self._forward = forward
        self.files = SharedFiles()
        self.temporary = os.path.join(os.path.dirname(self.files.work), "shared")
        os.mkdir(self.temporary)
        os.environ["TMPDIR"] = self.temporary
        self.files.roots = [self.temporary]
        self._variables = _variables()
        self._folder = "."
        self._originals = {
            (module, name): getattr(importlib.import_module(module), name)
            for module, names in PATCHABLE.items()
            for name in names
        }
        self._patched = dict(self._originals)
        self._at_start = {
            self.relative(os.path.join(folder, name))
            for folder, folders, files in os.walk(".")
            for name in folders + files
        }
        self._withheld: set[str] = set()

    def relative(self, path: str) -> str:
        """A path as both sides know it: relative in the working folder, and absolute elsewhere."""
        full = os.path.abspath(path)
        return "." if full == self.files.work else full.removeprefix(f"{self.files.work}/")

    def update(self) -> None:
        """Pass on the changes to the variables, the current folder and the patched attributes."""
        if (variables := _variables()) != self._variables:
            names = variables.keys() | self._variables.keys()
            changed = [name for name in names if variables.get(name) != self._variables.get(name)]
            self._variables = variables
            self._forward("set_variables", {name: variables.get(name) for name in changed})
        with contextlib.suppress(FileNotFoundError):  # the current folder may have been deleted
            if (folder := self.relative(".")) != self._folder:
                self._folder = folder
                self._forward("chdir", folder)
        for (module, name), original in self._originals.items():
            value = getattr(sys.modules[module], name)
            if type(value).__module__.startswith("_pytest"):  # pytest's capture replaces stdin
                value = original
            if value is not self._patched[module, name]:
                self._patched[module, name] = value
                self._forward("patch", module, name, [] if value is original else [value])

    def share_named(self, arguments: list[Any]) -> None:
        """Share the files of the working folder that a test names in a call's arguments."""
        for argument in arguments:
            is_short_list = type(argument) in (list, tuple) and len(argument) <= _MAX_NAMED
            for value in argument if is_short_list else [argument]:
                if type(value) is str or is_path(value):
                    self._share(os.fsdecode(value))

    def _share(self, text: str) -> None:
        if not _PATH.fullmatch(text) or not (_EXTENSION.search(text) or os.path.exists(text)):
            return
        path = self.relative(text)
        if os.path.isabs(path) or path in self.files.roots or path in self._withheld:
            return
        holds_code = any(is_importable(name) for *_, names in os.walk(text) for name in names)
        if path != "." and not holds_code and not is_importable(path):
            named = [*self.files.roots[1:], path]
            self.files.roots = [self.temporary, *named[-_MAX_NAMED:]]

    def withhold_named(self, message: dict[str, Any]) -> None:
        """Never share a file of the tests that the solution was the first to name.

        Otherwise it could read expected results through a test such as `decode(encode(x))`.
        """
        if self._at_start:
            texts = filter(_PATH.fullmatch, _texts(list(message.values())))
            self._withheld |= self._at_start.intersection(map(self.relative, texts))


def _variables() -> dict[str, str]:
    # pytest's own variables name the test's case, which may hold the expected value.
    return {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}


def _texts(encoded: Any) -> Iterator[str]:
    """Yield the strings in an encoded value."""
    if isinstance(encoded, str):
        yield encoded
    elif isinstance(encoded, list):
        for part in encoded:
            yield from _texts(part)
