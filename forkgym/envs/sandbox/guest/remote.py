"""The tests' view of a solution that runs in another sandbox, and that may try to cheat."""

import opcode
import reprlib
import sys
import types
from collections.abc import Collection, Iterator
from typing import Any

from . import lending
from .errors import message_of
from .link import Link, Message
from .operators import QUESTIONS, Operators
from .plain import Channel, refill
from .proxy import BINARY, is_proxy
from .surroundings import Surroundings

_SHORT = reprlib.Repr()
_SHORT.maxlist = _SHORT.maxtuple = _SHORT.maxdict = _SHORT.maxset = 30
_SHORT.maxstring = _SHORT.maxother = 200
_SHORT.repr_int = lambda x, level: str(x) if x.bit_length() < 999 else "<a huge int>"  # type: ignore[method-assign]


class Solution(Link):
    """The tests' end of the link. `classes` and `new_classes` are as for `Operators`."""

    def __init__(
        self, channel: Channel, classes: Collection[str], new_classes: Collection[str] = ()
    ) -> None:
        super().__init__(channel)
        self.operators = Operators(self.forward, classes, new_classes)
        self.surroundings = Surroundings(self.forward)
        self.printed = ""
        """The start of the solution's output, for feedback."""
        self.obstacle = ""
        """What a test has tried that cannot be done across sandboxes. It is the task's fault."""
        self._last_call: tuple[Any] | str = ""
        """The last call's result in a tuple, or the exception since then in words."""
        self._place = ""
        self._changes: list[tuple[Any, Any, list[types.FrameType]]] = []
        self._requests_open = 0
        self._failed_check: BaseException | None = None

    def ask(self, operation: str, *arguments: Any) -> Any:
        """Have the solution do an operation, as far as that lets it judge no test."""
        try:
            self.surroundings.update()
            value = self._guarded(operation, arguments)
        except BaseException as error:
            vars(error)["_from_solution"] = True
            if operation != "len":  # `list(result)` asks for a length, and can do without
                self._last_call = f"{type(error).__name__}: {message_of(error)}{self._place}"
            raise
        finally:
            # The solution may have caught a failed assertion of a function that it was given.
            failed_check, self._failed_check = self._failed_check, None
            if failed_check is not None:
                raise failed_check
        self.operators.note(operation, arguments, value)
        if operation == "call":
            self._last_call = (value,)
        return value

    def _guarded(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        self.write_back()
        if operation in BINARY:
            return self.operators.binary(operation, *arguments)
        if operation == "contains":
            return self.operators.contains(*arguments)
        if operation == "exit":
            return self._leave(*arguments)
        is_question = operation == "get" and arguments[1] in QUESTIONS and is_proxy(arguments[0])
        if is_question and not self.operators.is_of_the_task(arguments[0]):
            return self.operators.question(*arguments)
        if operation == "call":
            self.surroundings.share_named([*arguments[1], *arguments[2].values()])
        return super().ask(operation, *arguments)

    def _leave(self, manager: Any, error: BaseException | None) -> bool:
        """End a `with` block. The solution may swallow only what the block's own `raise` raised."""
        if error is not None and _is_failed_check(error):
            self.forward("exit", manager, AssertionError())  # the message holds the expected value
            return False
        swallows = self.forward("exit", manager, error) is True
        return swallows and error is not None and _was_raised_on_purpose(error)

    def take_outcome(self) -> str:
        """Say what the solution last returned or raised, for feedback, and forget it."""
        last = self._last_call
        if isinstance(last, tuple):
            outcome = f"It returned {_SHORT.repr(last[0])}"
        else:
            outcome = f"It raised {last}" if last else ""
        self.forget_outcome()
        return outcome

    def forget_outcome(self) -> None:
        self._last_call = ""

    def exchange(self, message: Message) -> Message:
        files = self.surroundings.files
        incoming = super().exchange(message | {"roots": files.roots, "files": files.changes()})
        files.apply(incoming.pop("files", {}))
        printed, logged = incoming.pop("stdout"), incoming.pop("stderr")
        sys.stdout.write(printed)
        sys.stderr.write(logged)
        self.printed = (self.printed + printed + logged)[:1000]
        self._place = str(incoming.get("at", ""))
        self.surroundings.withhold_named(incoming)
        return incoming

    def argument_changed(self, old: Any, new: Any) -> None:
        self._changes.append((old, new, list(_stack())))

    def settle(self, unused: Any = None) -> None:
        """End a statement of a test. `unused` is the value that the statement drops, if any.

        The solution's changes to its arguments are applied only now, and not in a helper that the
        same statement calls. Otherwise it could pass `f(x) == sorted(x)` by emptying `x`.
        """
        if isinstance(self._last_call, tuple) and unused is self._last_call[0]:
            self.operators.excuse(unused)
        self.write_back()
        self.forget_fetched()
        caller = sys._getframe(1)
        for old, new, stack in self._changes:
            if caller in stack:
                refill(old, new)
        self._changes = [change for change in self._changes if caller not in change[2]]

    def type_of(self, value: Any) -> Any:
        """Stand in for `type(value)` in the tests."""
        return self.ask("type", value) if is_proxy(value) else type(value)

    def answer(self, request: Message) -> Message:
        self._requests_open += 1
        try:
            return super().answer(request)
        finally:
            self._requests_open -= 1

    def perform(self, operation: str, arguments: tuple[Any, ...]) -> Any:
        """Do what the solution asks with an object that a test gave it, if that is allowed."""
        target = arguments[0]
        if operation == "call" and not self.is_ours(target):
            raise TypeError("it is not callable")
        if operation in ("get", "refill_get", "set", "delete"):
            allowed = lending.may_read if operation == "get" else lending.may_write
            name = arguments[1]
            if not (self.is_ours(target) and type(name) is str and allowed(target, name)):
                raise AttributeError(f"the attribute {name!r} of a test's object is out of reach")
        try:
            return super().perform(operation, arguments)
        except BaseException as error:
            if not _is_failed_check(error):
                raise
            self._failed_check = error
        raise AssertionError

    def lend(self, value: Any) -> list[Any]:
        if name := lending.library_name(value):
            return ["library", *name]
        if lending.can_lend(value):
            return super().lend(value)
        kind = type(value)
        problem = f"a test passes a {kind.__module__}.{kind.__name__}, which cannot be sent"
        if not self._requests_open:  # what the solution went looking for is no fault of the task
            self.obstacle = problem
        raise TypeError(problem)

    def resolve(self, tag: str, *parts: Any) -> Any:
        value = super().resolve(tag, *parts)
        if is_proxy(value):
            self.operators.arrived(value)
        elif tag == "error" and isinstance(value, BaseException):
            vars(value)["_from_solution"] = True
        return value


def is_from_solution(error: BaseException) -> bool:
    return "_from_solution" in vars(error)


def _is_failed_check(error: BaseException) -> bool:
    """Whether an exception is a test's own verdict: an assertion's, or that of `pytest.fail`."""
    names = {kind.__name__ for kind in type(error).__mro__}
    return bool(names & {"AssertionError", "OutcomeException"}) and not is_from_solution(error)


def _was_raised_on_purpose(error: BaseException) -> bool:
    """Whether an exception comes straight from a `raise` statement in the current function."""
    step = error.__traceback__
    if step is None or step.tb_next is not None:
        return False
    return step.tb_frame.f_code.co_code[step.tb_lasti] == opcode.opmap["RAISE_VARARGS"]


def _stack() -> Iterator[types.FrameType]:
    frame: types.FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back
