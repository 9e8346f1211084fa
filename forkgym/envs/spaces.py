"""The space of all text."""

import string
from typing import Any

import gymnasium

from forkgym.core.messages import Message
from forkgym.core.syntax.python_calls import PYTHON_CALLS
from forkgym.core.syntax.replies import write_reply


class TextSpace(gymnasium.Space[str]):
    """Any string.

    Gymnasium's `Text` accepts only its charset, and in shared memory it corrupts observations
    silently. With this space `AsyncVectorEnv` asks for `shared_memory=False` at once.
    """

    @property
    def is_np_flattenable(self) -> bool:
        return False

    def contains(self, x: Any) -> bool:
        return isinstance(x, str)

    def sample(self, mask: Any = None, probability: Any = None) -> str:
        length = int(self.np_random.integers(1, 17))
        return "".join(self.np_random.choice(list(string.ascii_letters + " "), length))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, TextSpace)

    def __hash__(self) -> int:
        return hash(TextSpace)

    def __repr__(self) -> str:
        return "TextSpace()"


class Reply(str):
    """A reply as text, for wrappers, with its calls written as in Python.

    If no wrapper changes it, the environment gets the message itself.
    """

    message: Message

    @classmethod
    def of(cls, message: Message) -> "Reply":
        """Write a message as text that still carries the message itself."""
        reply = cls(write_reply(message, PYTHON_CALLS))
        reply.message = message
        return reply
