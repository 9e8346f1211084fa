"""Hash classes, functions and other Python objects as they are in memory.

What a module defines at its top level is left to the hash of that module's file. A notebook has no
file, and a script's file also holds the run's settings. So their definitions are hashed one by one,
with the variables that they read. The same goes for closures and instances.
"""

import argparse
import contextlib
import dataclasses
import datetime
import enum
import functools
import hashlib
import inspect
import linecache
import numbers
import re
import sys
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Set
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any, get_args, get_origin

import numpy as np
from pydantic import BaseModel

from forkgym.core import imports
from forkgym.core.task import digest
from forkgym.harness.runs import function_source
from forkgym.harness.runs.function_source import Definition
from forkgym.harness.runs.hashes import syntax_hash

SCALARS = (str, bytes, numbers.Number, datetime.date, datetime.time, PurePath, range, type(None))
_SECRET = re.compile(
    r"(api_?key|password|(api|access|auth|client|hf)_(token|secret))$", re.IGNORECASE
)
"""A key may be replaced while a run is stopped, and not even its hash is stored."""
_TEMPORARY = re.compile(r"(?<=/tmp)[a-z0-9_]{8}\b")
"""The random part of a name from `tempfile`, which differs in every run."""
_MOST_DEPTH = 100  # deeper values wait their turn, since a large graph would overflow the stack
_WRITTEN_IN_PYTHON = 1 << 9  # a bit of a class's `__flags__`


class Survey:
    """All that some objects are made of. `survey` makes one."""

    def __init__(self, state: Set[str]) -> None:
        """`state` names the variables that the code itself changes, which are left out."""
        self.hashes: defaultdict[str, list[str]] = defaultdict(list)
        """By the name of each definition and variable. Several may have one name."""
        self.files: set[Path] = set()
        """The user's modules that the objects come from or use."""
        self.modules: set[str] = set()
        """The dotted names of the other modules, and of those that functions import."""
        self.changed: set[str] = set()
        self._state = state
        self._seen: dict[int, tuple[object, str]] = {}
        self._depth = 0
        self._too_deep: deque[object] = deque()

    def add(self, name: str, value: Any) -> None:
        """Survey an object, whose hash is to stand under `name` unless it has a name of its own."""
        own = self.hash(value)
        if not isinstance(value, FunctionType | type):
            self.hashes[name].append(own)
        while self._too_deep:
            self.hashes[name].append(digest(self._parts(self._too_deep.popleft())))

    def hash(self, value: Any) -> str:
        """A value's hash. Of a class or function it is that of the name; `hashes` gets the rest."""
        if isinstance(value, SCALARS):
            return _TEMPORARY.sub("", repr(value))
        if id(value) in self._seen:
            return self._seen[id(value)][1]
        # Its number stands for it within itself. It is kept, so that no other gets its id.
        self._seen[id(value)] = (value, f"value {len(self._seen)}")
        if self._depth == _MOST_DEPTH:
            self._too_deep.append(value)
        else:
            self._depth += 1
            self._seen[id(value)] = (value, digest(self._parts(value)))
            self._depth -= 1
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> object:
        match value:
            case FunctionType():
                return value.__qualname__, self._function(value)
            case type():
                self._class(value)
                return value.__qualname__
            case ModuleType():
                return self._home(vars(value))
            case MethodType():
                return self.hash([value.__func__, value.__self__])
            case staticmethod() | classmethod():
                return self.hash(value.__func__)
            case property():
                return self.hash([value.fget, value.fset])
            case functools.partial():
                return self.hash([value.func, value.args, value.keywords])
            case re.Pattern():
                return value.pattern, value.flags
            case enum.Enum():
                return self.hash([type(value), value.name, value.value])
            case dict():
                kept = (item for item in value.items() if not _SECRET.search(str(item[0])))
                return [(self.hash(key), self.hash(item)) for key, item in kept]
            case list() | tuple() | deque():
                return [self.hash(item) for item in value]
            case set() | frozenset():
                return sorted(self.hash(item) for item in value)
        if get_origin(value):  # a type hint such as `list[Order]`
            return self.hash(get_args(value))
        return self._instance(value)

    def _home(self, namespace: Mapping[str, Any]) -> str:
        """Note the module with these globals, and say whose: a `file`, `library` or `notebook`."""
        name, file = str(namespace.get("__name__")), namespace.get("__file__")
        if name in ("__main__", "__mp_main__"):
            return "notebook"
        if file is None:
            return "library" if getattr(namespace.get("__spec__"), "loader", None) else "notebook"
        if imports.is_own(Path(file)):
            self.files.add(Path(file).resolve())
            return "file"
        self.modules.add(name)
        return "library"

    def _function(self, function: FunctionType) -> str | None:
        code, home = function.__code__, self._home(function.__globals__)
        variables = dict(_closure(function))
        if home == "library":  # it may be a decorator's wrapper around the user's function
            return self.hash([each for each in variables.values() if _is_plain(each)])
        has_source = True
        if home == "file":
            has_source = function_source.is_in_file(code, Path(function.__globals__["__file__"]))
            if has_source and "<" not in code.co_qualname:  # neither a closure nor a lambda
                return None
            linecache.checkcache(code.co_filename)
        else:
            read = sorted(function_source.globals_read(code) & function.__globals__.keys())
            variables |= {name: function.__globals__[name] for name in read}
            self.modules.update(function_source.modules_imported(code))
            with contextlib.suppress(NameError):  # a tool's schema is made from its hints
                self.hash(function.__annotations__)

        definition = function_source.definition_of(code) if has_source else None
        if definition and code.co_name not in ("__init__", "__post_init__"):
            self.changed |= function_source.names_changed(definition, code)
        body = syntax_hash(definition) if definition else function_source.bytecode_hash(code)
        rest = self.hash([_docstring(function), function.__defaults__, function.__kwdefaults__])
        self.hashes[code.co_qualname].append(digest(body, rest))
        attributes = {name for each in function_source.nested(code) for name in each.co_names}
        for name, value in variables.items():
            if isinstance(value, ModuleType):
                self._module(value, attributes)
            elif isinstance(value, FunctionType | type):
                self.hashes[code.co_qualname].append(self.hash(value))
            elif name not in self._state and not _SECRET.search(name):
                self.hashes[name].append(self.hash(self._as_read(name, value, definition)))
        return None

    def _module(self, module: ModuleType, attributes: set[str]) -> None:
        """Note a module, and the classes and submodules in it that a function may be using."""
        self.hash(module)
        for name in sorted(attributes & vars(module).keys()):
            value = vars(module)[name]
            if isinstance(value, ModuleType):
                self._module(value, attributes - {name})
            elif isinstance(value, type):
                self.hash(value)

    def _as_read(self, name: str, value: Any, definition: Definition | None) -> Any:
        """Of a variable such as `args` or `CONFIG`, only the entries that the function reads."""
        of_dict = isinstance(value, dict)
        entries: dict[Any, Any] = value if of_dict else _attributes(value)
        keys = definition and function_source.keys_read(definition, name, of_dict=of_dict)
        if not keys or not all(key in entries for key in keys):
            return value
        return {key: entries[key] for key in keys if f"{name}.{key}" not in self._state}

    def _class(self, kind: type) -> None:
        if not kind.__flags__ & _WRITTEN_IN_PYTHON:
            return
        # A class from `exec` claims to be built in.
        module = None if kind.__module__ == "builtins" else sys.modules.get(kind.__module__)
        home = self._home(vars(module) if module else {})
        bases = self.hash(kind.__bases__)
        if home == "library":
            return
        holder: object = module
        for name in kind.__qualname__.split("."):
            holder = getattr(holder, name, None)
        if home == "file" and holder is kind:  # and so neither local nor from before a reload
            return
        members: dict[str, Any] = {"__doc__": _docstring(kind)}
        for name, value in sorted(vars(kind).items()):
            is_pythons = name.startswith("__")
            is_state = {f"{kind.__name__}.{name}", f"cls.{name}"} & self._state
            if not is_state and (isinstance(value, FunctionType) or not is_pythons):
                members[name] = value
        if issubclass(kind, BaseModel):
            for name, field in kind.model_fields.items():
                members[name] = [str(field.annotation), field.default, field.description]
        self.hashes[kind.__qualname__].append(digest(bases, self.hash(members)))

    def _instance(self, value: Any) -> object:
        kind = type(value)
        if hasattr(kind, "__array__"):  # arrays and data frames
            with contextlib.suppress(Exception):  # a tensor on a GPU refuses
                array = np.asarray(value)
                if array.dtype == object:
                    return self.hash(array.tolist())
                return array.shape, hashlib.sha256(array.tobytes()).hexdigest()
        attributes = _attributes(value)
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        is_library = file is not None and not imports.is_own(Path(file))
        is_record = isinstance(value, BaseModel | SimpleNamespace | argparse.Namespace)
        if is_library and not (is_record or dataclasses.is_dataclass(value)):
            # The rest is such state as a client's connections.
            attributes = {
                name: each
                for name, each in attributes.items()
                if isinstance(each, FunctionType) or (_is_plain(each) and name[0] != "_")
            }
        kept = {n: each for n, each in sorted(attributes.items()) if f"self.{n}" not in self._state}
        name = value.__qualname__ if inspect.isbuiltin(value) else None
        return self.hash([kind, name, kept])


def survey(objects: Mapping[str, Any]) -> Survey:
    """Survey objects, given by the names under which their hashes are to stand.

    It takes two passes. The first finds the variables that the code itself changes, such as a cache
    or a counter, whose values would make every run differ from the one before.
    """
    found = Survey(set())
    for _ in range(2):
        found = Survey(found.changed)
        for name, value in objects.items():
            found.add(name, value)
        if not found.changed:
            break
    return found


def _closure(function: FunctionType) -> Iterator[tuple[str, Any]]:
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it has no value yet
            yield name, cell.cell_contents


def _docstring(value: object) -> str:
    return inspect.cleandoc(str(value.__doc__))


def _is_plain(value: object) -> bool:
    return isinstance(value, (FunctionType, *SCALARS))


def _attributes(value: object) -> dict[str, Any]:
    """An instance's attributes. Of a dataclass only the fields, and not what it has cached."""
    if dataclasses.is_dataclass(value):
        return {each.name: getattr(value, each.name, None) for each in dataclasses.fields(value)}
    slots = (n for n, each in vars(type(value)).items() if inspect.ismemberdescriptor(each))
    in_slots = {name: getattr(value, name, None) for name in slots if name[0] != "_"}
    return in_slots | dict(getattr(value, "__dict__", {}))
