"""Make the tests' imports of the workspace's modules give proxies to the solution's sandbox."""

import builtins
import importlib
import importlib.machinery
import os
import sys
import types
from collections.abc import Collection
from typing import Any

from .link import UnreadableError
from .proxy import is_proxy
from .remote import Solution

_remotes: dict[str, Any] = {}
"""The proxy for each module of the solution's that has been imported, by name."""


class _Module(types.ModuleType):
    """A module whose attributes are those of the solution's module, also when they are patched."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__version__":
            raise AttributeError(name)
        return getattr(_remotes[self.__name__], name)

    def __setattr__(self, name: str, value: Any) -> None:
        if type(value) is _Module:
            return  # an import is binding a submodule, as it has done in the solution's sandbox
        if name.startswith("__") or issubclass(type(value), types.ModuleType):
            super().__setattr__(name, value)
        else:
            setattr(_remotes[self.__name__], name, value)

    def __delattr__(self, name: str) -> None:
        delattr(_remotes[self.__name__], name)

    def __dir__(self) -> list[str]:
        return dir(_remotes[self.__name__])


class Importer:
    """An import hook for the workspace's modules.

    Args:
        solution: The link to the sandbox that holds them.
        modules: Their top-level names.
        defined: The names of the functions and classes in the task's own code.
    """

    def __init__(self, solution: Solution, modules: list[str], defined: Collection[str]) -> None:
        self.solution = solution
        self.modules = modules
        self.defined = defined

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        parts = name.split(".")
        if parts[0] not in self.modules or "test" in parts or "tests" in parts:
            return None
        places = [os.path.join(folder, parts[-1]) for folder in path or self._search_path()]
        if any(os.path.isfile(f"{place}.py") for place in places):  # it is test code
            return None
        spec = importlib.machinery.ModuleSpec(name, self)  # type: ignore[arg-type]
        spec.submodule_search_locations = places  # a package may have tests inside it
        return spec

    def create_module(self, spec: Any) -> types.ModuleType:
        return _Module(spec.name)

    def exec_module(self, module: types.ModuleType) -> None:
        folders = list(map(self.solution.surroundings.relative, self._search_path()))
        remote = self.solution.ask("import", module.__name__, folders)
        if not is_proxy(remote):
            raise UnreadableError(f"{module.__name__} is not a module")
        _remotes[module.__name__] = remote

    def import_lacking(self, name: str, lacking: list[str]) -> None:
        """Finish a `from name import *`, with those of the `lacking` names that it exports."""
        names = sys._getframe(1).f_globals
        module = importlib.import_module(name, names["__package__"])
        if type(module) is not _Module:
            return
        exported = self.solution.ask("exported", _remotes[module.__name__])
        for each in lacking:
            is_taken = each in names or hasattr(builtins, each)
            if each in exported and (each in self.defined or not is_taken):
                names[each] = getattr(module, each)

    def _search_path(self) -> list[str]:
        """The workspace's folders that are on `sys.path`, where the tests may have added some."""
        work = self.solution.surroundings.files.work
        folders = map(os.path.abspath, sys.path)
        return [folder for folder in folders if f"{folder}/".startswith(f"{work}/")]
