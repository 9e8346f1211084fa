"""Holds a solution and answers calls to it. It is never told what an answer should be."""

import importlib
import io
import itertools
import os
import sys
import types
from typing import Any

from .plain import Channel, decode, encode

_SHOWN = 1000
_PROCESS = os.getpid()


class _Printed(io.BytesIO):
    """A buffer that keeps only the first `_SHOWN` bytes that the solution prints."""

    def write(self, data: Any) -> int:
        super().write(data[: max(0, _SHOWN - self.tell())])
        return len(data)

    def close(self) -> None:
        """Stay open, so that the output survives when the solution drops a wrapper around it."""

    def take(self) -> str:
        text = self.getvalue().decode(errors="replace")
        self.truncate(self.seek(0))
        return text


def main() -> None:
    channel = Channel()
    objects: list[Any] = []
    numbers: dict[int, int] = {}

    def refer(value: Any) -> Any:
        if id(value) not in numbers:
            numbers[id(value)] = len(objects)
            objects.append(value)
        if isinstance(value, type) and issubclass(value, Exception):
            return ["ref", numbers[id(value)], "class", _lineage(value)]
        return ["ref", numbers[id(value)], type(value).__name__]

    printed = _Printed()
    sys.stdout = sys.stderr = io.TextIOWrapper(printed, errors="replace", write_through=True)
    request = channel.exchange(ready=True)
    os.dup2(1, 2)
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    while True:
        try:
            arguments = decode(request["arguments"], objects.__getitem__)
            given = encode(arguments[1:], refer)
            reply = {"value": encode(_OPERATIONS[request["ask"]](*arguments), refer)}
            if request["ask"] == "call" and (after := encode(arguments[1:], refer)) != given:
                reply["changed"] = after
        except BaseException as error:
            reply = {"raised": _lineage(type(error)), "said": _said(error), "at": _place(error)}
        if os.getpid() != _PROCESS:  # a child of the solution's must not answer too
            os._exit(0)
        request = channel.exchange(**reply, printed=printed.take())


def _load(paths: list[str]) -> types.ModuleType:
    module = sys.modules["solution"] = types.ModuleType("solution")
    for path in paths:
        with open(path, "rb") as file:
            exec(compile(file.read(), path, "exec"), vars(module))
    return module


def _lineage(kind: type) -> list[str]:
    return [base.__name__ for base in kind.__mro__]


def _said(error: BaseException) -> str:
    try:
        return str(error)[:_SHOWN]
    except Exception:
        return ""


def _place(error: BaseException) -> str:
    """The innermost line of solution.py in an error's traceback, as text to append to it."""
    place, step = "", error.__traceback__
    while step:
        if step.tb_frame.f_code.co_filename == "solution.py":
            place = f" (line {step.tb_lineno})"
        step = step.tb_next
    return place


_OPERATIONS: dict[str, Any] = {
    "load": _load,
    "import": importlib.import_module,
    "call": lambda function, arguments, keywords: function(*arguments, **keywords),
    "get": getattr,
    "set": setattr,
    "item": lambda holder, key: holder[key],
    "set_item": lambda holder, key, value: holder.__setitem__(key, value),
    "list": list,
    "next": lambda iterator: [*itertools.islice(iterator, 1)],
    "len": len,
    "bool": bool,
    "str": str,
}
