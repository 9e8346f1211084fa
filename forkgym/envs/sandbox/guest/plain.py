"""Encode values as tagged JSON. Decoding gives only library types, so no code can travel."""

import collections
import datetime
import decimal
import fractions
import importlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}
_TIMES = (datetime.date, datetime.time, datetime.datetime)
_TYPES = {
    kind.__name__: kind
    for kind in (bool, int, float, complex, str, bytes, list, tuple, set, frozenset, dict)
}
"""The classes that are plain data themselves, as in `convert("1", int)`."""
_ARRAY_KINDS = "biufcmMSU"
"""NumPy's codes for arrays of numbers, times and text."""


def _array(dtype: str, shape: list[int], digits: str) -> Any:
    numpy = importlib.import_module("numpy")
    if numpy.dtype(dtype).kind not in _ARRAY_KINDS:
        raise ValueError(f"an array of {dtype} is not plain data")
    return numpy.frombuffer(bytearray.fromhex(digits), dtype).reshape(shape)


# Libraries that few values need are imported late, since each import slows every start.
_SCALARS: dict[str, Callable[..., Any]] = {
    "int": lambda digits: int(digits, 16),  # decimal conversion has a limit on digits
    "complex": complex,
    "timedelta": datetime.timedelta,
    **{kind.__name__: kind.fromisoformat for kind in _TIMES},
    "bytes": bytes.fromhex,
    "bytearray": bytearray.fromhex,
    "Decimal": decimal.Decimal,
    "Fraction": lambda *parts: fractions.Fraction(*map(decode, parts)),
    "range": lambda *parts: range(*map(decode, parts)),
    "slice": lambda *parts: slice(*map(decode, parts)),
    "type": _TYPES.__getitem__,
    "path": lambda text: importlib.import_module("pathlib").Path(text),
    "UUID": lambda text: importlib.import_module("uuid").UUID(text),
    "array": _array,
}


def loaded_class(module: str, name: str) -> Any:
    """A library's class, or an empty tuple, which no class matches, if it is not imported."""
    return getattr(sys.modules.get(module), name, ())


def encode(
    value: Any, refer: Callable[[Any], Any], stays: Callable[[type], bool] = lambda kind: False
) -> Any:
    """Encode a value for JSON.

    Args:
        value: Any value. An instance of a subclass of a plain type loses its class.
        refer: Encodes whatever is not plain data.
        stays: Tells the classes whose instances go to `refer` even if they extend a plain type.
    """
    kind = type(value)
    if value is None or kind in (bool, float, str):
        return value
    if kind is int:
        return ["int", hex(value)]
    if issubclass(kind, loaded_class("numpy", "generic")):
        return encode(value.item(), refer)
    if kind is loaded_class("numpy", "ndarray") and value.dtype.kind in _ARRAY_KINDS:
        return ["array", value.dtype.str, value.shape, value.tobytes().hex()]
    if stays(kind):
        return refer(value)
    if issubclass(kind, float | str):
        return value
    if issubclass(kind, int):
        return ["int", hex(value)]
    if issubclass(kind, dict):
        name = kind.__name__ if kind in _MAPPINGS.values() else "dict"
        pairs = ([encode(k, refer, stays), encode(v, refer, stays)] for k, v in value.items())
        return [name, *pairs]
    for name, base in _COLLECTIONS.items():
        if issubclass(kind, base) and not hasattr(kind, "_fields"):
            return [name, *(encode(item, refer, stays) for item in value)]
    if issubclass(kind, tuple):
        return ["named", list(value._fields), *(encode(item, refer, stays) for item in value)]
    if kind in (bytes, bytearray):
        return [kind.__name__, value.hex()]
    if kind in (complex, decimal.Decimal, loaded_class("uuid", "UUID")):
        return [kind.__name__, str(value)]
    if kind is fractions.Fraction:
        return ["Fraction", encode(value.numerator, refer), encode(value.denominator, refer)]
    if kind in _TIMES:
        return [kind.__name__, value.isoformat()]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind in (range, slice):
        ends = (value.start, value.stop, value.step)
        return [kind.__name__, *(encode(end, refer) for end in ends)]
    if kind is type and value in _TYPES.values():
        return ["type", value.__name__]
    if is_path(value):
        return ["path", os.fspath(value)]
    return refer(value)


def decode(data: Any, resolve: Callable[..., Any] | None = None) -> Any:
    """Rebuild an encoded value. `resolve` is called with the tag and parts that `refer` made."""
    if data is None or isinstance(data, bool | float | str):
        return data
    tag, *parts = data
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decode(k, resolve): decode(v, resolve) for k, v in parts})
    if tag == "named":
        named: Any = collections.namedtuple("named", parts[0], rename=True)  # type: ignore[misc]
        return named(*(decode(part, resolve) for part in parts[1:]))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(part, resolve) for part in parts)
    if resolve and tag not in _SCALARS:
        return resolve(tag, *parts)
    return _SCALARS[tag](*parts)


def is_path(value: Any) -> bool:
    kind = type(value)
    return issubclass(kind, os.PathLike) and kind.__module__ != "unittest.mock"


def is_mutable(value: Any) -> bool:
    """Whether a value is plain data that can be changed in place."""
    kinds = (list, dict, set, bytearray, collections.deque, loaded_class("numpy", "ndarray"))
    return issubclass(type(value), kinds)


def refill(old: Any, new: Any) -> None:
    """Give a mutable value the contents of its changed copy."""
    if not (is_mutable(old) and is_mutable(new)):
        return
    if isinstance(old, dict | set):
        old.clear()
        old.update(new)
    elif isinstance(old, collections.deque):
        old.clear()
        old.extend(new)
    else:
        old[:] = new


class Channel:
    """A link to forkgym. It takes the standard streams, so `print` and `input` cannot touch it."""

    def __init__(self) -> None:
        self._input, self._output = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
        nothing = os.open(os.devnull, os.O_RDWR)
        os.dup2(nothing, 0)
        os.dup2(nothing, 1)

    def exchange(self, **message: Any) -> Any:
        """Send one line of JSON and return the reply. Exit if forkgym has closed the input."""
        self._output.write(json.dumps(message).encode() + b"\n")
        self._output.flush()
        if not (line := self._input.readline()):
            os._exit(0)
        return json.loads(line)
