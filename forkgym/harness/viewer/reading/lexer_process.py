"""A program that splits code into tokens with Pygments, and gives up on code that takes too long.

Some lexers need exponential time on odd input, and a thread cannot be stopped inside a regular
expression. A process's main thread can, by a signal. This file is run by its path and imports
nothing of forkgym, so that it starts at once. Each line of its input is a request in JSON, and
each line of its output the answer.
"""

import functools
import json
import signal
import sys
from typing import Any, NoReturn

from pygments import lexers
from pygments.token import Token
from pygments.util import ClassNotFound

_LEAST_SECONDS, _MOST_SECONDS = 0.05, 1.5
_SECONDS_PER_CHARACTER = 5e-5
_KINDS = (
    (Token.Comment, "comment"),
    (Token.Keyword, "keyword"),
    (Token.Operator.Word, "keyword"),
    (Token.String, "string"),
    (Token.Number, "number"),
    (Token.Name.Function, "name"),
    (Token.Name.Class, "name"),
    (Token.Name.Builtin, "name"),
    (Token.Name.Decorator, "name"),
    (Token.Name.Tag, "name"),
)


class _TooSlow(BaseException):
    """Stops a lexer. It is no `Exception`, so that no lexer catches it."""


def _give_up(*_: object) -> NoReturn:
    raise _TooSlow


@functools.lru_cache(256)
def _lexer(language: str) -> Any:
    """The lexer for a language or a file's name, or None if there is none."""
    find = lexers.get_lexer_for_filename if "." in language else lexers.get_lexer_by_name
    try:
        return find(language)
    except ClassNotFound:
        return None


@functools.cache
def _kind(token: Any) -> str:
    return next((kind for family, kind in _KINDS if token in family), "")


def _tokens(language: str, code: str) -> list[tuple[str, str]] | None:
    """Each token's kind and text, or None if there is no lexer, or it fails or is too slow."""
    seconds = min(_MOST_SECONDS, _LEAST_SECONDS + _SECONDS_PER_CHARACTER * len(code))
    try:
        if (lexer := _lexer(language)) is None:
            return None
        # This timer counts the process's own work, so a busy machine does not set it off.
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        try:
            return [(_kind(token), text) for _, token, text in lexer.get_tokens_unprocessed(code)]
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    except (Exception, _TooSlow):
        return None


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # it ends when the viewer closes its input
    signal.signal(signal.SIGVTALRM, _give_up)
    for request in sys.stdin:
        print(json.dumps(_tokens(*json.loads(request))), flush=True)
