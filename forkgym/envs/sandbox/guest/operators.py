"""Decide when an operator in a test may be left to the solution's object.

A test that expects a number from `f(2)` must not let the result judge `== 4` or `- 4` itself: it
would see the expected value, and could agree with anything. A test that builds `Money(4)` does
mean to try that class's operators. So an object's own operator is used only in these cases:

- The test built the object from one of the task's classes, and the solution has not handed it back
  as a result since.
- Both operands are instances of the task's classes, or one is and is multiplied.
- The operator is `==`, and both operands are of one class.

In any other case the object's plain data is used, if it has any, and else nothing.
"""

import collections
import decimal
import fractions
import itertools
from collections.abc import Callable, Collection, Iterator
from typing import Any

from .plain import encode
from .proxy import IN_PLACE, OPERATIONS, handle_of, is_proxy

QUESTIONS = ("startswith", "endswith", "issubset", "issuperset", "isdisjoint")
"""The methods of plain data that are given an expected value, as an operator is."""
_MAX_DECOYS = 8


class _Origin:
    """How the tests came by one of the solution's objects."""

    def __init__(self) -> None:
        self.times_as_result = 0
        """How often it arrived where the test may have expected plain data."""
        self.is_class = False
        self.built_from: tuple[Any, tuple[Any, ...], dict[str, Any]] | None = None
        """The class and the arguments with which a test built it."""
        self.was_recycled = False
        """Whether its class returned an object that existed already."""


class Operators:
    """The tests' side of the operators on the solution's objects.

    Args:
        forward: Has the solution do an operation.
        classes: The names of the classes in the task's own code.
        new_classes: Names that become the task's classes when a test fetches them.
    """

    def __init__(
        self, forward: Callable[..., Any], classes: Collection[str], new_classes: Collection[str]
    ) -> None:
        self._forward = forward
        self._classes = set(classes)
        self._new_classes = new_classes
        self._origins: dict[int, _Origin] = collections.defaultdict(_Origin)
        self.refused = ""
        """The last operator that was not left to the solution, in words."""

    def arrived(self, proxy: Any) -> None:
        self._origins[id(proxy)].times_as_result += 1

    def excuse(self, value: Any) -> None:
        """Take back an object's last arrival, at which the test expected no plain data."""
        if is_proxy(value):
            origin = self._origins[id(value)]
            origin.times_as_result = max(0, origin.times_as_result - 1)

    def note(self, operation: str, arguments: tuple[Any, ...], result: Any) -> None:
        """Record what an operation shows about its result's origin."""
        if not is_proxy(result):
            return
        origin = self._origins[id(result)]
        if operation == "get" and arguments[1] in self._new_classes:
            self._classes.add(arguments[1])
        if operation == "type" or (operation == "get" and arguments[1] in self._classes):
            self.excuse(result)
            origin.is_class = True
        elif operation == "call" and self._is_class(arguments[0]):
            self.excuse(result)
            origin.was_recycled = bool(origin.built_from or origin.times_as_result)
            origin.built_from = (arguments[0], arguments[1], arguments[2])
        elif operation in ("enter", "iter", *IN_PLACE) and result is arguments[0]:
            self.excuse(result)

    def binary(self, name: str, left: Any, right: Any) -> Any:
        """Apply an operator with two operands, or return `NotImplemented`."""
        proxies = [side for side in (left, right) if is_proxy(side)]
        all_built = all(map(self._is_built, proxies))
        if name == "eq":
            # What is neither plain nor a proxy, such as `pytest.approx`, does its own comparing.
            if (all_built and _is_data((left, right))) or self._same_class(left, right):
                return self._equal(left, right)
        else:
            shows_no_expected_value = len(proxies) == 2 or name == "mul"
            if all_built or (shows_no_expected_value and all(map(self.is_of_the_task, proxies))):
                return self._forward(name, left, right)
        left_data, right_data = self._as_data(left), self._as_data(right)
        if left_data and right_data:
            return OPERATIONS[name](left_data[0], right_data[0])
        self._refuse(f"__{name}__", proxies[0])
        return NotImplemented

    def contains(self, holder: Any, item: Any) -> Any:
        if self._is_built(holder):
            return self._forward("contains", holder, item)
        if data := self._as_data(holder):
            return item in data[0]
        self._refuse("__contains__", holder)
        return item in list(holder)

    def question(self, holder: Any, name: str) -> Any:
        """Get one of the `QUESTIONS` from an object's plain data."""
        if data := self._as_data(holder):
            return getattr(data[0], name)
        self._refuse(name, holder)
        raise AttributeError(self.refused)

    def is_of_the_task(self, proxy: Any) -> bool:
        return self._is_built(proxy) or handle_of(proxy).kind in self._classes

    def _is_class(self, value: Any) -> bool:
        origin = self._origins[id(value)] if is_proxy(value) else _Origin()
        return origin.is_class and not origin.times_as_result

    def _is_built(self, proxy: Any) -> bool:
        origin = self._origins[id(proxy)]
        return origin.built_from is not None and not origin.times_as_result

    def _same_class(self, left: Any, right: Any) -> bool:
        return is_proxy(left) and is_proxy(right) and handle_of(left).kind == handle_of(right).kind

    def _as_data(self, value: Any) -> list[Any]:
        """A list with the value's plain data as its one item, or an empty list if it has none."""
        if not is_proxy(value):
            return [value]
        return [data for data in self._forward("as_data", value) if not is_proxy(data)]

    def _refuse(self, method: str, proxy: Any) -> None:
        self.refused = f"{method} of a result of the class {handle_of(proxy).kind} was not used"

    def _equal(self, left: Any, right: Any) -> bool:
        """Ask the solution whether two values are equal, and whether it can ever say no."""
        if not self._forward("eq", left, right):
            return False
        if left is right and not self._origins[id(left)].was_recycled:
            return True
        was_tried = False
        for kept, changed in ((left, right), (right, left)):
            try:
                for decoy in itertools.islice(self._variants(changed), _MAX_DECOYS):
                    was_tried = True
                    if not self._forward("eq", kept, decoy):
                        return True
            except Exception:  # a class that refuses the changed arguments tells them apart
                return True
        if was_tried:
            raise AssertionError("== holds for these values whatever they are built from")
        return True

    def _variants(self, value: Any) -> Iterator[Any]:
        """Yield values that differ from this one in one place."""
        kind = type(value)
        if kind is bool:
            yield not value
        elif kind in (int, float, decimal.Decimal, fractions.Fraction):
            yield from (other for other in (value + 1, value - 1) if other != value)
        elif kind is str:
            yield f"x{value}"
        elif kind in (list, tuple):
            for index, item in enumerate(value):
                for other in self._variants(item):
                    yield kind([*value[:index], other, *value[index + 1 :]])
            if kind is list:
                yield [*value, 1]
        elif kind is dict:
            for key, item in value.items():
                yield from (value | {key: other} for other in self._variants(item))
            yield value | {"x": 1}
        elif kind is set:
            yield value ^ {1}
        elif is_proxy(value) and (built_from := self._origins[id(value)].built_from):
            maker, positional, keywords = built_from
            count = len(positional)
            for values in self._variants((*positional, *keywords.values())):
                named = dict(zip(keywords, values[count:], strict=True))
                yield self._forward("call", maker, values[:count], named)


def _is_data(value: Any) -> bool:
    """Whether a value holds nothing but plain data and proxies."""
    others: list[Any] = []
    encode(value, others.append)
    return all(map(is_proxy, others))
