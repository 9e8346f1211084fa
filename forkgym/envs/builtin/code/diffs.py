"""The difference between two folders, as a patch that `git apply` takes."""

import difflib
import json
import re
import stat
from collections.abc import Iterator

from forkgym.envs.sandbox.files import File, Folder

_MAX_FILE = 2**18
_MAX_PATCH = 2**20
_MAX_COMPARED = 2000


def diff(before: Folder, after: Folder) -> str:
    """Binary and very large files are named without their content."""
    pieces, size = [], 0
    for name in sorted(before.keys() | after.keys()):
        old, new = (
            f if f and not stat.S_ISDIR(f.mode) else None
            for f in (before.get(name), after.get(name))
        )
        if (old and old[:2]) != (new and new[:2]):
            pieces.append(_patch(name, old, new, size < _MAX_PATCH))
            size += len(pieces[-1])
    return "".join(pieces)


def _patch(name: str, old: File | None, new: File | None, has_room: bool) -> str:
    a, b = (_quoted(f"{side}/{name}") for side in "ab")
    head = f"diff --git {a} {b}\n"
    if not (old and new):
        head += f"{'new' if new else 'deleted'} file mode {_mode(old or new)}\n"
    elif _mode(old) != _mode(new):
        head += f"old mode {_mode(old)}\nnew mode {_mode(new)}\n"
    a, b = a if old else "/dev/null", b if new else "/dev/null"
    sides = [_lines(file.data if file else b"") for file in (old, new)]
    if sides[0] is None or sides[1] is None or not has_room:
        return f"{head}Binary files {a} and {b} differ\n"
    lines = _unified(sides[0], sides[1], a, b)
    return head + "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _unified(old: list[str], new: list[str], a: str, b: str) -> Iterator[str]:
    """difflib takes quadratic time, so a long stretch of changes is replaced whole."""
    start = _alike(old, new)
    end = _alike(old[start:][::-1], new[start:][::-1])
    gone, come = old[start : len(old) - end], new[start : len(new) - end]
    if old == new:
        return
    if min(len(old), len(new)) <= _MAX_COMPARED:
        yield from difflib.unified_diff(old, new, a, b)
        return
    before, after = old[max(0, start - 3) : start], old[len(old) - end :][:3]
    first, kept = start - len(before) + 1, len(before) + len(after)
    yield f"--- {a}\n+++ {b}\n@@ -{first},{kept + len(gone)} +{first},{kept + len(come)} @@\n"
    for sign, lines in zip(" -+ ", (before, gone, come, after), strict=True):
        yield from (sign + line for line in lines)


def _alike(old: list[str], new: list[str]) -> int:
    """How many lines both start with."""
    differing = (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _lines(data: bytes) -> list[str] | None:
    if len(data) > _MAX_FILE or b"\0" in data:
        return None
    try:
        return re.findall(r"[^\n]*\n|[^\n]+", data.decode())
    except UnicodeDecodeError:
        return None


def _mode(file: File | None) -> str:
    assert file is not None
    return "120000" if stat.S_ISLNK(file.mode) else "100755" if file.mode & 0o100 else "100644"


def _quoted(path: str) -> str:
    """Or a name with a newline could pass for a line of the patch."""
    path = path.encode("utf-8", "replace").decode()
    return json.dumps(path, ensure_ascii=False) if re.search(r'[\x00-\x1f"\\]', path) else path
