"""The tests' view of a solution that runs in another sandbox."""

import ast
import builtins
import reprlib
import types
from collections.abc import Iterator
from typing import Any

from .plain import Channel, decode, encode


class Raised(Exception):
    """The base of every exception that comes from the solution."""


class Solution:
    """A proxy for the solution, which forwards each operation to the solution's sandbox."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.printed = self.outcome = ""
        """Text for feedback: the solution's output so far, and what its last call gave."""
        self._changes: list[tuple[Any, Any]] = []
        self._objects: dict[int, Remote] = {}
        self._errors: dict[tuple[str, ...], type[Exception]] = {}

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the solution do an operation, and return its result or raise its exception."""
        encoded = encode(arguments, _refer)
        try:
            reply = self.channel.exchange(ask=operation, arguments=encoded)
            self.printed = (self.printed + reply["printed"])[:1000]
            if "raised" in reply:
                failure = self._error(reply["raised"])(str(reply["said"]))
                self.outcome = f"It raised {type(failure).__name__}: {failure}{reply['at']}"
            else:
                value = decode(reply["value"], self._resolve)
                if operation == "call":
                    if "changed" in reply:
                        listed, named = decode(reply["changed"], self._resolve)
                        _, positional, keywords = arguments
                        self._changes += zip(positional, listed, strict=True)
                        self._changes += [(old, named[key]) for key, old in keywords.items()]
                    self.outcome = f"It returned {_SHORT.repr(value)}"
                return value
        except Exception:
            self.outcome = "Its result could not be read."
            raise Raised(self.outcome) from None
        raise failure

    def settle(self) -> None:
        """Apply to the tests' arguments the changes that the solution made to its copies.

        This happens only after a whole statement. Otherwise a solution could pass
        `f(x) == sorted(x)` by emptying `x`.
        """
        for old, new in self._changes:
            if type(old) is type(new) and isinstance(old, list | bytearray):
                old[:] = new
            elif type(old) is type(new) and isinstance(old, dict | set):
                old.clear()
                old.update(new)
        self._changes.clear()

    def _resolve(self, number: int, kind: str, lineage: list[str] | None = None) -> Any:
        if lineage:
            return self._error(lineage)
        return self._objects.setdefault(number, Remote(self, int(number), str(kind)))

    def _error(self, lineage: list[str]) -> type[Exception]:
        """Mirror an exception class by name and ancestry, for tests that expect an exception."""
        if (key := tuple(lineage)) not in self._errors:
            bases: tuple[type, ...]
            known = getattr(builtins, lineage[0], None)
            if isinstance(known, type) and issubclass(known, BaseException):
                # `StopIteration` or `SystemExit` would end a loop or a test as if all were well.
                harmless = issubclass(known, Exception) and not known.__name__.startswith("Stop")
                bases = (Raised, known) if harmless and known is not Exception else (Raised,)
            elif lineage[1:]:
                bases = (self._error(lineage[1:]),)
            else:
                bases = (Raised,)
            self._errors[key] = type(lineage[0], bases, {})
        return self._errors[key]


class Remote:
    """A proxy for an object of the solution's that is not plain data. It equals only itself.

    Comparisons and `in` are never passed on, since they would show the solution the expected value.
    """

    _solution: Solution
    _number: int
    _kind: str

    def __init__(self, solution: Solution, number: int, kind: str) -> None:
        vars(self).update(_solution=solution, _number=number, _kind=kind)

    def __getattr__(self, name: str) -> Any:
        if name.startswith(("__", "_pytest", "pytest")):  # questions from the test runner
            raise AttributeError(name)
        return self._solution.ask("get", self, name)

    def __setattr__(self, name: str, value: Any) -> None:
        self._solution.ask("set", self, name, value)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Any:
        return self._solution.ask("call", self, arguments, keywords)

    def __getitem__(self, key: Any) -> Any:
        return self._solution.ask("item", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._solution.ask("set_item", self, key, value)

    def __iter__(self) -> Iterator[Any]:
        yield from self._solution.ask("list", self)

    def __next__(self) -> Any:
        return next(iter(self._solution.ask("next", self)))

    def __len__(self) -> int:
        return int(self._solution.ask("len", self))

    def __bool__(self) -> bool:
        return self._solution.ask("bool", self) is True

    def __str__(self) -> str:
        return str(self._solution.ask("str", self))

    def __repr__(self) -> str:
        return f"<{self._kind} object>"


class Settling(ast.NodeTransformer):
    """A rewrite that follows each simple statement of a test with a call of `_settle`."""

    def visit_Assert(self, node: ast.stmt) -> list[ast.stmt]:
        return [node, ast.copy_location(ast.parse("_settle()").body[0], node)]

    visit_Assign = visit_AugAssign = visit_Assert

    def visit_Expr(self, node: ast.Expr) -> ast.stmt | list[ast.stmt]:
        return node if isinstance(node.value, ast.Constant) else self.visit_Assert(node)


def _refer(value: Any) -> Any:
    """Encode a `Remote` as a reference, and refuse any other value that is not plain data."""
    if isinstance(value, Remote):
        return ["ref", value._number]
    owner = getattr(value, "__self__", None)
    is_method = owner is not None and not isinstance(owner, types.ModuleType)
    # Both kinds of value come from the solution's results, so they fail the test and must not
    # make the episode an error.
    if is_method or (isinstance(value, type) and issubclass(value, Raised)):
        raise Raised("a result cannot be passed on")
    raise NotPlainError(f"a test passes a {type(value).__name__}, which is not plain data")


class NotPlainError(TypeError):
    """A test passed a value that is not plain data: the task's fault, and not the solution's."""


_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = _SHORT.maxset = 30
_SHORT.maxstring = _SHORT.maxother = 200
_SHORT.repr_int = lambda x, level: str(x) if x.bit_length() < 999 else "<a huge int>"  # type: ignore[method-assign]
