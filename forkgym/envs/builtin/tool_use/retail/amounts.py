"""The numbers in a conversation, and which of the agent's have a source. All are in cents."""

import json
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

_DIGITS = r"\d{1,20}(?:\.\d{1,20})?"
NUMBER = re.compile(rf"(?<!\w)(?<!\d\.)\$?{_DIGITS}(?!\w|\.\d)")
"""A number that stands as a whole word, so that neither 110 nor 10.5 holds 10."""
_MULTIPLIER = re.compile(r"\* ?\d{1,2}(?![\d.])|(?<![\d.])\d{1,2} ?\*")
_LARGEST_COUNT = 30_00
_LARGEST_SUM = 50_000_00
_MOST_TERMS = 64


def cents(number: str) -> int:
    """The value of a number's text, such as `$5.10`, in hundredths."""
    return round(Decimal(number.removeprefix("$")) * 100)


def numbers_in(text: str) -> list[int]:
    """All the numbers in a text, also those inside a word such as `paypal_123`."""
    return [cents(number) for number in re.findall(_DIGITS, text)]


def is_count(value: int) -> bool:
    """Whether a number is small and whole, as a count of orders or of days is."""
    return value % 100 == 0 and value <= _LARGEST_COUNT


class Sources:
    """What the agent was given, and what it can have worked out from that."""

    def __init__(self, texts: Iterable[str], calculations: Iterable[tuple[str, str]]) -> None:
        """Read the sources.

        Args:
            texts: What the policy, the tools and the customer have said.
            calculations: Each expression that the agent had calculated, with its result.
        """
        self.given: set[int] = set()
        self._orders: list[list[int]] = []
        """The prices of the items in each order that a tool has shown."""
        for text in texts:
            self.given.update(numbers_in(text))
            self._read_record(text)
        self._calculations = [
            (numbers_in(_MULTIPLIER.sub("", expression)), result)
            for expression, result in calculations
        ]

    def _read_record(self, text: str) -> None:
        """If a text is a JSON record, note the sizes of its collections and its items' prices."""
        try:
            record = json.loads(text)
        except (ValueError, RecursionError):
            return
        if not isinstance(record, dict):
            return
        self.given.update(100 * len(value) for value in record.values() if _is_collection(value))
        if "order_id" in record:
            self._orders.append([cents(str(item["price"])) for item in record.get("items", ())])

    def worked_out(self, said: Sequence[Sequence[int]]) -> set[int]:
        """The numbers in the agent's replies that were not given, but follow from given amounts.

        These are the sums and differences of two amounts, the sums of one order's prices or of one
        reply's amounts, and what the calculator made of such amounts. A count is never worked out,
        since the sums of a few small numbers reach all the others.

        Args:
            said: The numbers in each reply.
        """
        terms = {value for value in self.given if not is_count(value)}
        for operands, result in self._calculations:
            if operands and terms.issuperset(operands):
                terms.update(value for value in numbers_in(result) if not is_count(value))
        for values in said:
            new = [v for v in dict.fromkeys(values) if v not in terms and not is_count(v)]
            for value in new:
                if any(value + term in terms or value - term in terms for term in terms):
                    terms.add(value)
            for value in new:  # a total may come before its parts
                named = [each for each in values if each in terms][:_MOST_TERMS]
                if any(_is_sum(value, parts) for parts in (named, *self._orders)):
                    terms.add(value)
        return {value for values in said for value in values if value in terms} - self.given


def _is_collection(value: Any) -> bool:
    """Whether a JSON value is a list, or holds records by their ids."""
    if isinstance(value, dict):
        return all(isinstance(each, dict) for each in value.values())
    return isinstance(value, list)


def _is_sum(total: int, parts: Iterable[int]) -> bool:
    """Whether some of the parts add up to the total."""
    if total > _LARGEST_SUM:
        return False
    reachable = 1  # its bit n is set if some of the parts so far add up to n
    for part in parts:
        if 0 < part <= total:
            reachable |= reachable << part
    return bool(reachable >> total & 1)
