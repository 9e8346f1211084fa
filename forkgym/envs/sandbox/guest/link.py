"""One end of the conversation between the tests' sandbox and the solution's.

Plain data is copied. Any other object stays where it is under a number, and the other end gets a
proxy. Each end sends a line and waits for a line. A request may be met by a request, as when the
solution calls a function that a test gave it.
"""

import collections
import threading
from typing import Any

from . import errors
from .plain import Channel, decode, encode, is_mutable, refill
from .proxy import BASES, OPERATIONS, FunctionProxy, Handle, Proxy

Message = dict[str, Any]
_REMEMBERED = 8
"""How many of the containers that were last fetched are watched for changes."""


class UnreadableError(Exception):
    """The other end sent something that is no valid reply."""


class Link:
    """The part of the conversation that is the same at both ends."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.lock = threading.RLock()
        self._ours: list[Any] = []
        self._our_numbers: dict[int, int] = {}
        self._theirs: dict[int, Any] = {}
        self._their_numbers: dict[int, int] = {}
        self._fetched: collections.deque[list[Any]] = collections.deque(maxlen=_REMEMBERED)

    # Asking.

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Do what a proxy was asked to do. The tests' end adds its rules here."""
        self.write_back()
        value = self.forward(operation, *arguments)
        if operation in ("get", "getitem") and is_mutable(value):
            self._fetched.append([self.encode(value), f"refill_{operation}", *arguments, value])
        return value

    def write_back(self) -> None:
        """Send the changes made to fetched copies, as by `cart.items.append(1)`."""
        for entry in list(self._fetched):
            before, operation, holder, key, value = entry
            entry[0] = self.encode(value)
            if entry[0] != before:
                self.forward(operation, holder, key, value)

    def forget_fetched(self) -> None:
        self._fetched.clear()

    def forward(self, operation: str, *arguments: Any) -> Any:
        """Have the other end do an operation, and return its result or raise its exception."""
        request = {"ask": operation, "arguments": self.encode(arguments)}
        given = _call_arguments(operation, arguments)
        with self.lock:
            try:
                reply = self.exchange(request)
                while "ask" in reply:
                    reply = self.exchange(self.answer(reply))
                for position, new in reply.get("changed", ()):
                    self.argument_changed(given[position], self.decode(new))
                if "same_as" in reply:
                    return given[reply["same_as"]]
                if "raised" not in reply:
                    return self.decode(reply["value"])
                failure = self.decode(reply["raised"])
            except Exception:
                raise UnreadableError("its result could not be read") from None
        # A StopIteration would end a loop around the call as if all were well.
        if isinstance(failure, StopIteration) or not isinstance(failure, BaseException):
            raise RuntimeError("it raised StopIteration")
        raise failure

    def exchange(self, message: Message) -> Message:
        """Send a message, and return the next one that arrives."""
        incoming: Message = self.channel.exchange(**message)
        return incoming

    def argument_changed(self, old: Any, new: Any) -> None:
        refill(old, new)

    # Answering.

    def answer(self, request: Message) -> Message:
        """Do what the other end asks, and make the reply."""
        reply: Message = {"value": None}
        try:
            arguments = self.decode(request["arguments"])
            given = _call_arguments(request["ask"], arguments)
            before = {n: self.encode(each) for n, each in enumerate(given) if is_mutable(each)}
            try:
                value = self.perform(request["ask"], arguments)
            finally:
                self.write_back()
                after = {n: self.encode(given[n]) for n in before}
                reply["changed"] = [[n, after[n]] for n in before if after[n] != before[n]]
            same = [n for n in before if given[n] is value and after[n] == before[n]]
            reply |= {"same_as": same[0]} if same else {"value": self.encode(value)}
        except BaseException as error:
            reply |= self.describe_failure(error)
        return reply

    def perform(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        return OPERATIONS[operation](*arguments)

    def describe_failure(self, error: BaseException) -> Message:
        return {"raised": self._refer(error)}

    # Values.

    def encode(self, value: Any) -> Any:
        return encode(value, self._refer, self.keeps_instances)

    def decode(self, data: Any) -> Any:
        return decode(data, self.resolve)

    def keeps_instances(self, kind: type) -> bool:
        """Whether a class's instances stay here even if the class extends a plain type."""
        return False

    def is_ours(self, value: object) -> bool:
        """Whether the other end has been given a reference to this object."""
        return id(value) in self._our_numbers

    def _refer(self, value: Any, class_tag: str = "error_class") -> list[Any]:
        """Encode what is not plain data."""
        if id(value) in self._their_numbers:
            return ["yours", self._their_numbers[id(value)]]
        if isinstance(value, type) and issubclass(value, BaseException):
            bases = [base for base in value.__bases__ if issubclass(base, BaseException)]
            lineage = [self._refer(base, "base") for base in bases]
            return [class_tag, self._number(value), value.__module__, value.__name__, lineage]
        if isinstance(value, BaseException):
            kind = self._refer(type(value), "base")
            try:
                attributes = self.encode(errors.attributes_of(value))
            except Exception:
                attributes = self.encode({})
            return ["error", self._number(value), kind, errors.message_of(value), attributes]
        return self.lend(value)

    def lend(self, value: Any) -> list[Any]:
        """Encode an object that stays here, for which the other end makes a proxy."""
        kind = type(value)
        base = next((name for name, base in BASES.items() if issubclass(kind, base)), "")
        return ["ref", self._number(value), kind.__name__, base]

    def _number(self, value: Any) -> int:
        if id(value) not in self._our_numbers:
            self._our_numbers[id(value)] = len(self._ours)
            self._ours.append(value)
        return self._our_numbers[id(value)]

    def resolve(self, tag: str, *parts: Any) -> Any:
        """Decode what is not plain data."""
        number, *description = parts
        if tag == "yours":
            return self._ours[number]
        known = errors.known_class(*description[:2]) if tag in ("base", "error_class") else None
        # With `Error = Exception`, a test's `except Error` would catch its own failed assertion.
        if known and (tag == "base" or not issubclass(AssertionError, known)):
            return known
        if number not in self._theirs:
            made = self._stand_in(tag, description, known)
            self._theirs[number] = made
            self._their_numbers[id(made)] = number
        return self._theirs[number]

    def _stand_in(self, tag: str, description: list[Any], known: type | None) -> Any:
        if tag == "ref":
            kind, base = map(str, description)
            handle = Handle(self.ask, kind, base)
            return FunctionProxy(handle) if kind == "function" else Proxy(handle)
        if tag == "error":
            kind, message, attributes = description
            return errors.rebuild(self.decode(kind), str(message), self.decode(attributes))
        _, name, lineage = description
        bases = [known] if known else [self.decode(base) for base in lineage]
        if not all(isinstance(base, type) and issubclass(base, BaseException) for base in bases):
            raise UnreadableError(name)
        return errors.mirror_class(name, bases, self.ask)


def _call_arguments(operation: str, arguments: tuple[Any, ...]) -> list[Any]:
    """The values that a call passes, by position and then by keyword, if it is a call."""
    if operation != "call":
        return []
    _, positional, keywords = arguments
    return [*positional, *keywords.values()]
