"""Values written as in JSON or Python, or as Gemma does: with bare keys, and a token for quotes."""

import ast
import json
import re
import warnings
from typing import Any

from forkgym.core.messages import MAX_NESTING
from forkgym.core.syntax.fixed_text import after_spaces

ESCAPING_QUOTES = ('"', "'")
_STRING = re.compile(r""""(?:\\.|[^\\"])*+"|'(?:\\.|[^\\'])*+'""", re.DOTALL)
_WORD = re.compile(r"[\w.+-]+")
_BARE_KEY = re.compile(r"[^:,{}\[\]\n]+")
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def read_literal(text: str, start: int, quote: str, depth: int = 0) -> tuple[Any, int]:
    """Read the value at `start`, and return it with the position after it.

    A `quote` other than the usual two encloses text as it is, with no escapes.

    Raises:
        ValueError: If no whole value stands there.
    """
    if depth > MAX_NESTING:
        raise ValueError(f"its values are nested more than {MAX_NESTING} deep")
    start = after_spaces(text, start)
    if quoted := _read_text(text, start, quote):
        return quoted
    if text.startswith(("[", "{"), start):
        return _read_container(text, start, quote, depth)
    if word := _WORD.match(text, start):
        if word[0] in _PYTHON_WORDS:
            return _PYTHON_WORDS[word[0]], word.end()
        try:
            return json.loads(word[0]), word.end()
        except ValueError:
            pass
    raise ValueError(f"arguments must be plain values, with text between {quote} and {quote}")


def write_literal(value: Any, quote: str, null: str) -> str:
    """Write a value as text that `read_literal` reads back."""
    if value is None:
        return null
    if quote == "'" and isinstance(value, str):
        return repr(value)
    if quote in ESCAPING_QUOTES:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, str):
        return f"{quote}{value}{quote}"
    if isinstance(value, dict):
        fields = (f"{key}:{write_literal(item, quote, null)}" for key, item in value.items())
        return f"{{{','.join(fields)}}}"
    if isinstance(value, list):
        return f"[{','.join(write_literal(item, quote, null) for item in value)}]"
    return json.dumps(value)


def _read_text(text: str, start: int, quote: str) -> tuple[str, int] | None:
    if quote not in ESCAPING_QUOTES and text.startswith(quote, start):
        end = text.find(quote, start + len(quote))
        return None if end < 0 else (text[start + len(quote) : end], end + len(quote))
    if not (string := _STRING.match(text, start)):
        return None
    try:
        return json.loads(string[0], strict=False), string.end()
    except ValueError:
        pass
    one_line = string[0].replace("\n", r"\n").replace("\r", r"\r")  # models write raw line breaks
    try:
        with warnings.catch_warnings(action="ignore"):  # such as "\d" in a regular expression
            return ast.literal_eval(one_line), string.end()
    except SyntaxError as error:
        raise ValueError(f"a text could not be read: {error.msg}") from None


def _read_container(text: str, start: int, quote: str, depth: int) -> tuple[Any, int]:
    is_object = text[start] == "{"
    closer = "}" if is_object else "]"
    keys, values = [], []
    position = after_spaces(text, start + 1)
    while not text.startswith(closer, position):
        if is_object:
            key, position = _read_key(text, position, quote)
            keys.append(key)
        value, position = read_literal(text, position, quote, depth + 1)
        values.append(value)
        position = after_spaces(text, position)
        if text.startswith(",", position):
            position = after_spaces(text, position + 1)
        elif not text.startswith(closer, position):
            raise ValueError(f"a comma or a {closer} is missing")
    return dict(zip(keys, values, strict=True)) if is_object else values, position + 1


def _read_key(text: str, start: int, quote: str) -> tuple[str, int]:
    """Read an object's key, and return it with the position after its colon."""
    key, end = _read_text(text, start, quote) or ("", start)
    if end == start and (bare := _BARE_KEY.match(text, start)):
        key, end = bare[0].strip(), bare.end()
    end = after_spaces(text, end)
    if not text.startswith(":", end):
        raise ValueError("each value of an object needs a key and a colon")
    return key, end + 1
