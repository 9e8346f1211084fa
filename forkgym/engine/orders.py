"""How the first rank, which runs the training loop, has all ranks call a function."""

import contextlib
import pickle
from collections.abc import Callable
from typing import Any

import cloudpickle
import torch.distributed as dist

from forkgym.core.errors import ForkgymError, MismatchError, describe


class Orders:
    """The channel from the first rank to the others.

    Every rank registers the same functions. The first then calls `give`, and the others wait in
    `follow`. All of this happens on each rank's model thread.
    """

    def __init__(self, group: Any) -> None:
        """`group` is a gloo process group of all ranks, in which they may wait for days."""
        self.group = group
        self._handlers: dict[str, Callable[..., Any]] = {}
        self._failure: Exception | None = None
        """Why an order has failed here, if one has. The other ranks may then be waiting inside a
        pass, and would never hear another order."""

    def register(self, name: str, handler: Callable[..., Any]) -> None:
        """Name the function that this rank calls for an order."""
        self._handlers[name] = handler

    def give(self, name: str, *arguments: Any) -> Any:
        """Have all ranks call a function with the same arguments, and return this rank's result."""
        if self._failure:
            raise ForkgymError(
                f"{describe(self._failure)} (The ranks are out of step, so nothing more is saved.)"
            ) from self._failure
        order = cloudpickle.dumps((name, arguments))
        try:
            self._broadcast(order)
            return self._handlers[name](*arguments)
        except MismatchError:
            raise
        except Exception as error:
            self._failure = error
            raise

    def follow(self) -> None:
        """Carry out the first rank's orders until it calls `dismiss`. The other ranks run this."""
        while (order := self._broadcast(None)) is not None:
            name, arguments = pickle.loads(order)  # from the first rank of this very job
            # Every rank raises a `MismatchError` alike, so they stay in step. After any other
            # error, the launcher must end the job.
            with contextlib.suppress(MismatchError):
                self._handlers[name](*arguments)

    def dismiss(self) -> None:
        """Tell the other ranks to return from `follow`, unless they can no longer hear orders."""
        with contextlib.suppress(RuntimeError):  # a rank has died, which is the error to show
            if not self._failure:
                self._broadcast(None)

    def _broadcast(self, order: bytes | None) -> bytes | None:
        dist.broadcast_object_list(box := [order], 0, self.group)
        return box[0]
