"""Holds a solution and answers calls to it. It is never told what an answer should be."""

import collections
import importlib
import io
import os
import sys
import types
from collections.abc import Callable, Mapping, Set
from typing import Any

from .link import Link, Message
from .plain import Channel
from .shared_files import SharedFiles

_PROCESS = os.getpid()
_WORK = os.getcwd()
_PRINTED_IN_ALL = 2**21
_PRINTED_AT_LEAST = 1000
_unpatched: dict[tuple[str, str], Any] = {}


class _Printed(io.BytesIO):
    """A stream's output since the last message. After a flood, it keeps only a little of each."""

    room = _PRINTED_IN_ALL

    def write(self, data: Any) -> int:
        room = max(self.room, _PRINTED_AT_LEAST - self.tell(), 0)
        self.room -= super().write(data[:room])
        return len(data)

    def close(self) -> None:
        """Stay open, so that the output survives when the solution drops a wrapper around it."""

    def take(self) -> str:
        text = self.getvalue().decode(errors="replace")
        self.truncate(self.seek(0))
        return text


class _Tests(Link):
    """The solution's end of the link."""

    def __init__(self, channel: Channel) -> None:
        super().__init__(channel)
        self.files = SharedFiles()
        self.stdout, self.stderr = _Printed(), _Printed()

    def exchange(self, message: Message) -> Message:
        if os.getpid() != _PROCESS:  # a child of the solution's must not speak too
            os._exit(0)
        printed = {"stdout": self.stdout.take(), "stderr": self.stderr.take()}
        return self.receive(super().exchange(message | printed | {"files": self.files.changes()}))

    def receive(self, incoming: Message) -> Message:
        self.files.roots = incoming["roots"]
        self.files.apply(incoming["files"])
        return incoming

    def perform(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        if operation in _OPERATIONS:
            return _OPERATIONS[operation](*arguments)
        return super().perform(operation, arguments)

    def describe_failure(self, error: BaseException) -> Message:
        return super().describe_failure(error) | {"at": _place(error)}

    def keeps_instances(self, kind: type) -> bool:
        # A copy of an enum, a named tuple or a subclass of list would lack its class and methods.
        return str(kind.__module__).partition(".")[0] not in sys.stdlib_module_names

    def resolve(self, tag: str, *parts: Any) -> Any:
        if tag == "library":
            module, name = parts
            return getattr(importlib.import_module(module), name)
        return super().resolve(tag, *parts)


def main() -> None:
    tests = _Tests(Channel())
    sys.stdout = io.TextIOWrapper(tests.stdout, errors="replace", write_through=True)
    sys.stderr = io.TextIOWrapper(tests.stderr, errors="replace", write_through=True)
    request = tests.receive(tests.channel.exchange(ready=True))
    os.dup2(1, 2)
    sys.path[:0] = [_WORK, os.path.join(_WORK, "src")]
    while True:
        reply = tests.answer(request)
        tests.forget_fetched()
        with tests.lock:
            request = tests.exchange(reply)


def _load(paths: list[str]) -> types.ModuleType:
    module = sys.modules["solution"] = types.ModuleType("solution")
    for path in paths:
        with open(path, "rb") as file:
            exec(compile(file.read(), path, "exec"), vars(module))
    return module


def _import(name: str, folders: list[str]) -> types.ModuleType:
    """Import a module, after adding the workspace's folders that the tests import from."""
    places = [os.path.normpath(os.path.join(_WORK, folder)) for folder in folders]
    sys.path[:0] = [place for place in places if place not in sys.path]
    return importlib.import_module(name)


def _exported(module: types.ModuleType) -> list[str]:
    public = [name for name in vars(module) if not name.startswith("_")]
    return list(getattr(module, "__all__", public))


def _as_data(value: Any) -> list[Any]:
    """A list with an object's plain data as its one item, or an empty list if it has none."""
    conversions: list[tuple[Any, Callable[[Any], Any]]] = [
        (int, int.__int__),
        (float, float.__float__),
        (str, str.__str__),
        (bytes, bytes),
        (tuple, tuple),
        (list | collections.UserList, list),
        (collections.deque, collections.deque),
        (Mapping, dict),
        (Set, set),
    ]
    return [convert(value) for kind, convert in conversions if isinstance(value, kind)][:1]


def _set_variables(changes: dict[str, str | None]) -> None:
    for name, value in changes.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


def _patch(module: str, name: str, replacement: list[Any]) -> None:
    """Set a library's attribute to the item in `replacement`. With none, restore it."""
    library = importlib.import_module(module)
    original = _unpatched.setdefault((module, name), getattr(library, name))
    setattr(library, name, replacement[0] if replacement else original)


def _place(error: BaseException) -> str:
    """The innermost line of solution.py in an error's traceback, as text to append to it."""
    place, step = "", error.__traceback__
    while step:
        if step.tb_frame.f_code.co_filename == "solution.py":
            place = f" (line {step.tb_lineno})"
        step = step.tb_next
    return place


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "load": _load,
    "import": _import,
    "exported": _exported,
    "type": type,
    "as_data": _as_data,
    "set_variables": _set_variables,
    "chdir": lambda folder: os.chdir(os.path.join(_WORK, folder)),
    "patch": _patch,
}
"""What only the tests may ask for, beside the operations of a proxy."""
