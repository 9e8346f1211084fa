"""The difference between two folders, as a patch that `git apply` takes."""

import difflib
import json
import re
import stat
from collections.abc import Iterator

from forkgym.envs.sandbox.files import File, Folder

_MAX_FILE = 2**18
"""A file of more bytes than this is only named in the patch."""
_MAX_PATCH = 2**20
"""Once the patch has this many characters, further files are only named."""
_MAX_COMPARED = 2000
"""difflib is not used if both versions of a file have more lines than this."""
_CONTEXT_LINES = 3


def diff(before: Folder, after: Folder) -> str:
    """Make the patch from `before` to `after`. Binary and very large files are only named."""
    pieces, size = [], 0
    for name in sorted(before.keys() | after.keys()):
        old, new = _file_at(before, name), _file_at(after, name)
        for earlier, later in _changes(old, new):
            pieces.append(_patch(name, earlier, later, has_room=size < _MAX_PATCH))
            size += len(pieces[-1])
    return "".join(pieces)


def _file_at(folder: Folder, name: str) -> File | None:
    """The file or link with this name, or None if it is missing or is a folder."""
    file = folder.get(name)
    if file is None or stat.S_ISDIR(file.mode):
        return None
    return file


def _changes(old: File | None, new: File | None) -> list[tuple[File | None, File | None]]:
    """The steps from one version of a file to the other, as git sees them."""
    if old is None and new is None:
        return []
    if old is None or new is None:
        return [(old, new)]
    if stat.S_ISLNK(old.mode) != stat.S_ISLNK(new.mode):
        return [(old, None), (None, new)]  # git cannot turn a file into a link, or back
    if old.data == new.data and _mode(old) == _mode(new):
        return []
    return [(old, new)]


def _patch(name: str, old: File | None, new: File | None, has_room: bool) -> str:
    """The part of the patch for one file. A side is None if the file does not exist there."""
    old_path, new_path = _quoted(f"a/{name}"), _quoted(f"b/{name}")
    head = f"diff --git {old_path} {new_path}\n"
    if old is None:
        head += f"new file mode {_mode(new)}\n"
        old_path = "/dev/null"
    elif new is None:
        head += f"deleted file mode {_mode(old)}\n"
        new_path = "/dev/null"
    elif _mode(old) != _mode(new):
        head += f"old mode {_mode(old)}\nnew mode {_mode(new)}\n"
    old_lines = _lines(old.data if old else b"")
    new_lines = _lines(new.data if new else b"")
    if old_lines is None or new_lines is None or not has_room:
        return f"{head}Binary files {old_path} and {new_path} differ\n"
    lines = _unified(old_lines, new_lines, old_path, new_path)
    return head + "".join(
        line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines
    )


def _unified(old: list[str], new: list[str], old_path: str, new_path: str) -> Iterator[str]:
    """Yield the lines of a unified diff.

    difflib takes quadratic time, so in a long file all from the first change to the last is
    replaced whole.
    """
    if old == new:
        return
    if min(len(old), len(new)) <= _MAX_COMPARED:
        yield from difflib.unified_diff(old, new, old_path, new_path)
        return
    same_at_start = _alike(old, new)
    same_at_end = _alike(old[same_at_start:][::-1], new[same_at_start:][::-1])
    removed = old[same_at_start : len(old) - same_at_end]
    added = new[same_at_start : len(new) - same_at_end]
    before = old[max(0, same_at_start - _CONTEXT_LINES) : same_at_start]
    after = old[len(old) - same_at_end :][:_CONTEXT_LINES]
    first = same_at_start - len(before) + 1
    kept = len(before) + len(after)
    hunk_head = f"@@ -{first},{kept + len(removed)} +{first},{kept + len(added)} @@"
    yield f"--- {old_path}\n+++ {new_path}\n{hunk_head}\n"
    for sign, lines in ((" ", before), ("-", removed), ("+", added), (" ", after)):
        yield from (sign + line for line in lines)


def _alike(old: list[str], new: list[str]) -> int:
    """Count the lines that both lists start with."""
    differing = (n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b)
    return next(differing, min(len(old), len(new)))


def _lines(data: bytes) -> list[str] | None:
    """A file's lines with their newlines, or None if the file is too large or is not text."""
    if len(data) > _MAX_FILE or b"\0" in data:
        return None
    try:
        return re.findall(r"[^\n]*\n|[^\n]+", data.decode())
    except UnicodeDecodeError:
        return None


def _mode(file: File | None) -> str:
    """A file's mode as git writes it: for a link, an executable or a plain file."""
    assert file is not None
    if stat.S_ISLNK(file.mode):
        return "120000"
    if file.mode & stat.S_IXUSR:
        return "100755"
    return "100644"


def _quoted(path: str) -> str:
    """Quote an unusual path, since a name with a newline could pass for a line of the patch."""
    path = path.encode("utf-8", "replace").decode()
    return json.dumps(path, ensure_ascii=False) if re.search(r'[\x00-\x1f"\\]', path) else path
