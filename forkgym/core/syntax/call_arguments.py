"""The three ways in which chat templates write a call's arguments."""

import json
import re
from dataclasses import dataclass
from typing import Any, Protocol

from forkgym.core.syntax import bare_values, schemas
from forkgym.core.syntax.fixed_text import USUAL_NAME, after_spaces, loosely
from forkgym.core.syntax.json_calls import DECODER
from forkgym.core.syntax.literals import read_literal, write_literal
from forkgym.core.syntax.replies import name_pattern
from forkgym.core.syntax.schemas import Schema

Arguments = dict[str, Any]


class ArgumentSyntax(Protocol):
    """One way of writing the arguments of a call."""

    def read(self, text: str, start: int, schema: Schema, follows: str) -> tuple[Arguments, int]:
        """Read the arguments at `start`, and return them with the position after them.

        `schema` describes them, and `follows` is a pattern for what may come after them. Raises
        `ValueError` if they are broken.
        """

    def write(self, arguments: Arguments) -> str:
        """Write arguments as text that `read` reads back."""


@dataclass(frozen=True)
class JsonArguments:
    """A JSON object, as DeepSeek, Kimi and Mistral write it."""

    def read(self, text: str, start: int, schema: Schema, follows: str) -> tuple[Arguments, int]:
        try:
            value, end = DECODER.raw_decode(text, after_spaces(text, start))
        except json.JSONDecodeError as error:
            raise ValueError(f"its arguments are not valid JSON: {error.msg}") from None
        if not isinstance(value, dict):
            raise ValueError("its arguments must be an object of names and values")
        return value, end

    def write(self, arguments: Arguments) -> str:
        return json.dumps(arguments, ensure_ascii=False)


@dataclass(frozen=True)
class LiteralArguments:
    """Pairs whose values show their own types, such as `city="Oslo", days=3`."""

    assignment: str
    separator: str
    quote: str
    null: str = "null"

    def read(self, text: str, start: int, schema: Schema, follows: str) -> tuple[Arguments, int]:
        keys = name_pattern(USUAL_NAME, schemas.properties(schema))
        separator, assignment = loosely(self.separator), loosely(self.assignment)
        first_key = rf"\s*+({keys})\s*+{assignment}"
        first, later = re.compile(first_key), re.compile(rf"\s*+{separator}{first_key}")
        arguments: Arguments = {}
        position = start
        while key := (later if arguments else first).match(text, position):
            if key[1] in arguments:
                raise ValueError("name each argument once")
            arguments[key[1]], position = read_literal(text, key.end(), self.quote)
        return arguments, position

    def write(self, arguments: Arguments) -> str:
        return self.separator.join(
            f"{key}{self.assignment}{write_literal(value, self.quote, self.null)}"
            for key, value in arguments.items()
        )


@dataclass(frozen=True)
class TaggedArguments:
    """Pairs whose values are bare text between tags, as GLM writes them.

    The tool's schema gives a value its type, unless the tag before it says whether it is text.
    """

    before_key: str
    before_text: str
    """What stands between a key and a value that is text."""
    before_other: str
    after_value: str
    separator: str = ""
    null: str = "null"

    def read(self, text: str, start: int, schema: Schema, follows: str) -> tuple[Arguments, int]:
        keys = name_pattern(USUAL_NAME, schemas.properties(schema))
        before_key, separator = loosely(self.before_key.strip()), loosely(self.separator)
        kinds = f"(?P<text>{_before(self.before_text)})|{_before(self.before_other)}"
        opening = re.compile(rf"{before_key}(?P<key>{keys})(?:{kinds})")
        next_pair = re.compile(rf"\s*+(?:{separator})?\s*+{opening.pattern}")
        # A value ends only at a closing tag that the call's next tag follows.
        next_tag = rf"{separator}\s*+{before_key}|{follows}"
        closing = re.compile(rf"{_after(self.after_value)}(?=\s*+(?:{next_tag}))")
        arguments: Arguments = {}
        position = start
        while pair := next_pair.match(text, position):
            end = closing.search(text, pair.end())
            if not end or pair["key"] in arguments or opening.search(text, pair.end(), end.start()):
                raise ValueError("each argument must occur once, and be closed")
            written = text[pair.end() : end.start()]
            arguments[pair["key"]] = self._value(written, pair, schema)
            position = end.end()
        return arguments, position

    def write(self, arguments: Arguments) -> str:
        pairs = []
        for key, value in arguments.items():
            before = self.before_text if isinstance(value, str) else self.before_other
            shown = bare_values.write(value, self.null)
            pairs.append(f"{self.before_key}{key}{before}{shown}{self.after_value}")
        return self.separator.join(pairs)

    def _value(self, written: str, pair: re.Match[str], schema: Schema) -> Any:
        if self.before_text == self.before_other:
            return bare_values.read(written, pair["key"], schema, self.null)
        return written if pair["text"] else bare_values.parsed(written, may_be_python=True)


def _before(tag: str) -> str:
    """A pattern for the tag before a value. Spaces beyond the template's own are the value's."""
    spaces = tag[len(tag.rstrip()) :]
    return f"{loosely(tag.rstrip())}(?:{re.escape(spaces)})?"


def _after(tag: str) -> str:
    """A pattern for the tag after a value. Spaces beyond the template's own are the value's."""
    spaces = tag[: len(tag) - len(tag.lstrip())]
    return f"(?:{re.escape(spaces)})?{loosely(tag.strip())}"
