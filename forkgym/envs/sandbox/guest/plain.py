"""Encode values as tagged JSON. Decoding gives only built-in types, so no code can travel."""

import collections
import datetime
import decimal
import fractions
import json
import os
import sys
from collections.abc import Callable
from typing import Any

_COLLECTIONS = {kind.__name__: kind for kind in (list, tuple, set, frozenset, collections.deque)}
_MAPPINGS = {kind.__name__: kind for kind in (dict, collections.Counter, collections.OrderedDict)}
_TIMES = (datetime.date, datetime.time, datetime.datetime)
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
}


def encode(value: Any, refer: Callable[[Any], Any]) -> Any:
    """Encode a value for JSON. `refer` is called to encode whatever is not plain data."""
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("numpy"), "generic", ())):
        return encode(value.item(), refer)
    if value is None or issubclass(kind, bool | float | str):
        return value
    if issubclass(kind, int):
        return ["int", hex(value)]
    if issubclass(kind, dict):
        name = kind.__name__ if kind in _MAPPINGS.values() else "dict"
        return [name, *([encode(k, refer), encode(v, refer)] for k, v in value.items())]
    for name, base in _COLLECTIONS.items():
        if issubclass(kind, base) and not hasattr(kind, "_fields"):
            return [name, *(encode(item, refer) for item in value)]
    if issubclass(kind, tuple):
        return ["named", list(value._fields), *(encode(item, refer) for item in value)]
    if kind is type({}.keys()):
        return encode(list(value), refer)
    if kind in (bytes, bytearray):
        return [kind.__name__, value.hex()]
    if kind in (complex, decimal.Decimal):
        return [kind.__name__, str(value)]
    if kind is fractions.Fraction:
        return ["Fraction", encode(value.numerator, refer), encode(value.denominator, refer)]
    if kind in _TIMES:
        return [kind.__name__, value.isoformat()]
    if kind is datetime.timedelta:
        return ["timedelta", value.days, value.seconds, value.microseconds]
    if kind is range:
        return ["range", *(encode(end, refer) for end in (value.start, value.stop, value.step))]
    return refer(value)


def decode(data: Any, resolve: Callable[..., Any] | None = None) -> Any:
    """Rebuild an encoded value. `resolve` is called with the parts of each `["ref", ...]`."""
    if data is None or isinstance(data, bool | float | str):
        return data
    tag, *parts = data
    if tag == "ref" and resolve:
        return resolve(*parts)
    if tag in _MAPPINGS:
        return _MAPPINGS[tag]({decode(k, resolve): decode(v, resolve) for k, v in parts})
    if tag == "named":
        named: Any = collections.namedtuple("named", parts[0], rename=True)  # type: ignore[misc]
        return named(*(decode(part, resolve) for part in parts[1:]))
    if tag in _COLLECTIONS:
        return _COLLECTIONS[tag](decode(part, resolve) for part in parts)
    return _SCALARS[tag](*parts)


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
