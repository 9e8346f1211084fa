"""Keep keys and passwords out of all that forkgym stores, shows or exports.

Secrets are taken out of settings before those are stored. The process remembers each one that it
has met, and masks it where it turns up again, as in the text of an exception.
"""

import dataclasses
import functools
import logging
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any
from urllib.parse import quote

from forkgym.core.messages import Message
from forkgym.core.secret_patterns import (
    is_secret,
    is_unusual,
    looks_random,
    name_within,
    secrets_in,
)

log = logging.getLogger(__name__)

HIDDEN = "<secret>"
"""What stands in the place of a secret."""
_SMALLEST_SECRET_NUMBER = 10_000

_known: set[str] = set()
_may_be_answers: set[str] = set()
"""Those of `_known` that were called just `secret`, as what a game hides is."""


def without_secrets(value: Any, name: str = "") -> Any:
    """A copy of some settings with `HIDDEN` in place of each secret, which is remembered.

    The result depends on nothing but the settings, so two runs can be compared by it.

    Args:
        value: A table of settings, or the value of one.
        name: The setting's name, if `value` is the value of one.

    Example:
        >>> without_secrets({"api_key": "abc", "url": "https://me:abc@host/v1", "sort_key": "id"})
        {'api_key': '<secret>', 'url': 'https://me:<secret>@host/v1', 'sort_key': 'id'}
    """
    if isinstance(value, dict):
        return {
            key: without_secrets(item, name_within(name, str(key))) for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return _list_without_secrets(value, name)
    if isinstance(value, str):
        return _text_without_secrets(value, name)
    is_long_number = isinstance(value, int) and value >= _SMALLEST_SECRET_NUMBER
    if is_long_number and is_secret(name, str(value)):  # `--set` reads a PIN as a number
        return HIDDEN
    return value


def _list_without_secrets(items: Sequence[Any], name: str) -> list[Any]:
    """A list may be a command line, in which a flag is the name of the word after it."""
    if len(items) == 2 and all(isinstance(item, str) for item in items):  # such as a header
        first, second = items
        is_named = re.fullmatch(r"[A-Za-z][\w-]*", first) and is_secret(first, second)
        if is_named and not any(secrets_in(second)):
            return [first, without_secrets(second, first)]
    cleaned, flag = [], ""
    for item in items:
        if isinstance(item, str) and re.fullmatch(r"--[\w-]+", item):
            cleaned.append(item)
            flag = item
        else:
            cleaned.append(without_secrets(item, flag or name))
            flag = ""
    return cleaned


def _text_without_secrets(text: str, name: str) -> str:
    if name.endswith("_env"):  # as in `token_env`, which names the variable that holds the token
        without_secrets(os.environ.get(text), name.removesuffix("_env"))
    spans = [*secrets_in(text)]
    if is_secret(name, text):
        spans.append((0, len(text)))
    for start, end in spans:
        # Masking a password such as `postgres` wherever it stands would garble ordinary text.
        if is_unusual(secret := text[start:end]):
            _known.update([secret, quote(secret, safe="", errors="replace")])
            if name == "secret":
                _may_be_answers.add(secret)
    return _hidden_at(text, spans)


def remember_secrets(settings: Mapping[str, Any]) -> None:
    """Note the secrets in these settings and in the process's variables, to mask them later."""
    without_secrets(dict(settings))
    without_secrets(dict(os.environ))


def masked(value: Any) -> Any:
    """A copy of a text, or of JSON data, with `HIDDEN` in place of each remembered secret."""
    return _replaced(value, [*_known])


def masked_error(message: str) -> str:
    """Mask an error's message. It may also quote a key that no setting holds, as in a URL."""
    spans = [(start, end) for start, end in secrets_in(message) if looks_random(message[start:end])]
    return str(masked(_hidden_at(message, spans)))


def masked_result(message: Message) -> Message:
    """Mask a tool's result before the model reads it, since its tokens are stored and trained on.

    Only generated keys are masked. A password that a person made up may be part of the task.
    """
    content = _replaced(message.content, [*filter(looks_random, _known - _may_be_answers)])
    if content == message.content:
        return message
    _warn_once()
    return dataclasses.replace(message, content=content)


def masked_pieces(pieces: Sequence[str]) -> list[str]:
    """Mask a text that is cut into pieces, such as tokens. A secret's later pieces become empty."""
    whole = "".join(pieces)
    letters = list(whole)
    for secret in sorted(_known, key=len):
        for match in re.finditer(re.escape(secret), whole):
            letters[match.start() : match.end()] = [HIDDEN] + [""] * (len(secret) - 1)
    result, start = [], 0
    for piece in pieces:
        result.append("".join(letters[start : start + len(piece)]))
        start += len(piece)
    return result


@functools.cache
def _warn_once() -> None:
    log.warning("Warning: a result held one of your keys. The model reads %s instead.", HIDDEN)


def _replaced(value: Any, secrets: list[str]) -> Any:
    if not secrets:
        return value
    if isinstance(value, dict):
        return {_replaced(key, secrets): _replaced(item, secrets) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_replaced(item, secrets) for item in value]
    if isinstance(value, str):
        for secret in sorted(secrets, key=len, reverse=True):  # one may be a part of another
            value = value.replace(secret, HIDDEN)
    return value


def _hidden_at(text: str, spans: Iterable[tuple[int, int]]) -> str:
    """Put `HIDDEN` in place of these parts of a text. Parts that overlap count as one."""
    pieces, done = [], 0
    for start, end in sorted(spans):
        if start >= done:
            pieces += [text[done:start], HIDDEN]
        done = max(done, end)
    return "".join(pieces) + text[done:]
