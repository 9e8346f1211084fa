"""Tool calls whose form comes from a schema, and whose values are copied from some text."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from forkgym.core.messages import Message, ToolCall, ToolSchema
from forkgym.core.syntax import schemas

TEXT_ENDS = ('"', "<", "\n")
"""Where a text value ends, in any call syntax."""
_DEEPEST = 4
"""How far values may nest, since a schema can refer to itself."""
_MOST_CHARACTERS = 2000
_WORD = r"(?:(?<!\w)-(?=\d))?\w(?:[\w.@/-]*\w)?"
_NAME_WORD = rf"(?:[A-Z]\.(?= )|(?=[A-ZÀ-Þ]|-?\d){_WORD})"
_QUOTATION = re.compile(r'"([^"\n]{1,80})"')
_NAME = re.compile(rf"(?<!\w){_NAME_WORD}(?:(?:, (?=\d)| (?:of |the |von |de )*){_NAME_WORD})*")
"""A name or a date: words that begin with a capital or a digit, and small words between them."""


def phrases(texts: Iterable[str]) -> list[str]:
    """The parts of some texts that could be a value or an answer, with the likeliest first.

    Text by text, these are the quotations, the names, and then all words from the longest down. A
    word that opens the text has its capital anyway, and so is the last of the names.
    """
    found: list[str] = []
    for whole in texts:
        text = whole[:_MOST_CHARACTERS]
        words = sorted(re.findall(_WORD, text), key=len, reverse=True)
        names = sorted(_NAME.findall(text), key=text.startswith)
        name_words = [word for word in words if word[0].isupper() or word[0].isdigit()]
        found += [*map(str.strip, _QUOTATION.findall(text)), *names, *name_words, *words]
    return [*dict.fromkeys(found)]


def calls_by_copying(
    tool: ToolSchema, words: Sequence[str], results: Sequence[Message], most: int
) -> Iterator[ToolCall]:
    """Yield up to `most` calls with every required argument, with the likeliest first.

    A value is one that the schema lists, one that the `results` give under the argument's name, or
    one of the `words`.
    """
    name, root = tool["function"]["name"], tool["function"].get("parameters") or {}
    options = [
        _options(field, root, [*_values_named(str(key), results), *words], most)
        for _, key, field in open_values({}, root, root)
    ]
    # Only the choices with the least sums of ranks are kept, since all would be too many to list.
    choices: list[tuple[int, ...]] = [()]
    for values in options:
        longer = [(*ranks, rank) for ranks in choices for rank in range(len(values))]
        choices = sorted(longer, key=sum)[:most]
    for ranks in choices:
        arguments: dict[str, Any] = {}
        places = open_values(arguments, root, root)
        for (holder, key, _), values, rank in zip(places, options, ranks, strict=True):
            holder[key] = values[rank]
        yield ToolCall(name, arguments)


def _values_named(argument: str, results: Sequence[Message]) -> Iterator[str]:
    """Yield what stands under an argument's name: as a JSON field, or as a tool's short result."""
    field = re.compile(rf'"{re.escape(argument)}": ?(?:"([^"\\]*)"|(-?[\d.]+))')
    for result in results:
        text = result.content[:_MOST_CHARACTERS].strip()
        yield from ("".join(found) for found in field.findall(text))
        if argument in (result.name or "").split("_") and re.fullmatch(_WORD, text):
            yield text


def _options(
    field: schemas.Schema, root: schemas.Schema, words: Sequence[str], most: int
) -> list[Any]:
    # A value that no text names gets one try. To try them all would find lucky guesses.
    if listed := schemas.listed_values(field, root):
        return [value for value in listed if str(value) in words] or listed[:1]
    if "boolean" in schemas.types(field, root):
        return [True]
    values = (value_in(word, field, root) for word in dict.fromkeys(words))
    return [*dict.fromkeys(itertools.islice((v for v in values if v is not None), most))]


def open_values(
    filled: dict[str, Any], schema: schemas.Schema, root: schemas.Schema, depth: int = _DEEPEST
) -> Iterator[tuple[Any, Any, schemas.Schema]]:
    """Build an object's required parts in `filled`, and yield each place that needs a plain value.

    A place is a dict or a list, a key or an index, and the value's schema. A list gets one item.
    """
    described = [*schemas.parts(schema, root)]
    fields = {k: v for part in described for k, v in (part.get("properties") or {}).items()}
    for name in dict.fromkeys(name for part in described for name in schemas.required_by(part)):
        holder: Any = filled
        key: Any = name
        field = fields.get(name, True)
        if "array" in schemas.types(field, root):
            holder = filled[name] = [None]
            key = 0
            field = next((p["items"] for p in schemas.parts(field, root) if "items" in p), True)
        if "object" not in schemas.types(field, root):
            yield holder, key, field
            continue
        holder[key] = {}
        if depth:
            yield from open_values(holder[key], field, root, depth - 1)


def value_in(written: str, field: schemas.Schema, root: schemas.Schema) -> Any:
    """The value at the start of a text, or None if it has none of the schema's type."""
    text = re.split("|".join(TEXT_ENDS), written.strip().lstrip('"'))[0].strip()
    if listed := schemas.listed_values(field, root):
        named = (value for value in listed if text.lower().startswith(str(value).lower()))
        return next(named, listed[0])
    types = schemas.types(field, root)
    if "boolean" in types:
        return not text.lower().startswith(("f", "0"))
    if "integer" not in types:
        return text or None
    if not (number := re.match(r"-?\d{1,18}(\.\d+)?", text)):
        return None
    return float(number[0]) if number[1] and "number" in types else int(number[0].split(".")[0])
