"""The kinds of token that a reply is made of, as `TokenBatch.spans` numbers them."""

from enum import IntEnum


class Span(IntEnum):
    """The part of its reply that a token belongs to. One in several parts has the highest."""

    TEXT = 0
    """Anything outside reasoning and calls, and all of a reply that the policy did not sample."""
    REASONING = 1
    SYNTAX = 2
    """The fixed text of a tool call, such as its brackets and its arguments' names."""
    NAME = 3
    """A call's first token, which decides to call, and the tool's name."""
    ARGUMENT = 4
    """An argument's value, or a stretch of a call in which the values could not be located."""


SPAN_OF_LABEL = {
    "reasoning": Span.REASONING,
    "call": Span.SYNTAX,
    "name": Span.NAME,
    "value": Span.ARGUMENT,
}
"""By the first word of a label in `Turn.spans`."""
