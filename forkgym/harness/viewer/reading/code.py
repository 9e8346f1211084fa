"""Code as numbered, highlighted lines, and diffs as coloured ones."""

import atexit
import contextlib
import json
import re
import subprocess
import sys
import threading
from pathlib import Path

from forkgym.harness.viewer.reading.nodes import Node, append, lines_of

_DIFF_START = re.compile(r"^(@@ -\d|diff --git |\*\*\* Begin Patch|--- .*\n\+\+\+ )", re.MULTILINE)
_DIFF_HEADERS = ("@@", "diff ", "index ", "--- a/", "+++ b/", "--- /dev/", "+++ /dev/", "*** ")


class _LexerProcess:
    """Runs lexer_process.py, from the first time that it is needed until the viewer ends."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[str] | None = None
        atexit.register(self._close)

    def tokens(self, language: str, code: str) -> list[tuple[str, str]] | None:
        """Each token's kind and text, or None if the code could not be split."""
        with self._lock:
            try:
                self._process = process = self._process or self._started()
                assert process.stdin and process.stdout
                print(json.dumps([language, code]), file=process.stdin, flush=True)
                tokens: list[tuple[str, str]] | None = json.loads(process.stdout.readline())
            except (OSError, ValueError):  # it has died, and the next request starts another
                self._close()
                return None
            return tokens

    def _started(self) -> "subprocess.Popen[str]":
        # With -P, no file of this folder can stand in for a module of the standard library.
        command = [sys.executable, "-P", str(Path(__file__).with_name("lexer_process.py"))]
        pipe = subprocess.PIPE
        return subprocess.Popen(command, stdin=pipe, stdout=pipe, text=True)

    def _close(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            with contextlib.suppress(OSError), process:
                process.kill()


_lexers = _LexerProcess()


def code_block(code: str, language: str = "") -> Node:
    """Render code line by line.

    Args:
        code: The code.
        language: A name that Pygments knows, or a file's name. Other code has no colours.
    """
    if language in ("diff", "patch") or _DIFF_START.match(code):
        return diff_block(code)
    lines: list[list[Node]] = [[]]
    for kind, text in _tokens(code, language):
        for piece in lines_of(text):
            append(lines[-1], kind, piece)
            if piece.endswith("\n"):
                lines.append([])
    return ["listing", *(["line", *line] for line in lines if line)]


def _tokens(code: str, language: str) -> list[tuple[str, str]]:
    """Split code into tokens whose texts add up to it exactly."""
    # Lexers expect a last newline, which is taken off again.
    tokens = _lexers.tokens(language, code + "\n") if language else None
    if not tokens or "".join(text for _, text in tokens) != code + "\n":
        return [("", code)]
    *tokens, (kind, last) = (token for token in tokens if token[1])
    return [*tokens, (kind, last[:-1])]


def has_diff(text: str) -> bool:
    """Whether a unified diff begins on some line of a text."""
    return _DIFF_START.search(text) is not None


def diff_block(text: str) -> Node:
    """Render a diff, with a colour for its inserted and its deleted lines."""
    start = _DIFF_START.search(text)
    before = text[: start.start()] if start else ""
    lines: list[Node] = [["line", before]] if before else []
    for line in lines_of(text[len(before) :]):
        if line.startswith(_DIFF_HEADERS):
            lines.append(["line", ["name", line]])
        else:
            lines.append([{"+": "inserted", "-": "deleted"}.get(line[0], "line"), line])
    return ["diff", *lines]
