"""A folder held in memory. It is laid out afresh in each sandbox, so the host never holds it."""

import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

_BLOCK_BYTES = 4096


class File(NamedTuple):
    """A file, a folder or a symbolic link, as its `mode` says. A link's `data` is its target."""

    data: bytes
    mode: int = stat.S_IFREG | 0o644
    time: int = 0
    """A counter that stands for the modification time: a file changed later has a greater one."""

    @property
    def text(self) -> str:
        return self.data.decode("utf-8", "replace")


Folder = dict[str, File]
Files = Mapping[str, str | bytes | File]


def as_folder(files: Files) -> Folder:
    """Turn text and bytes into `File`s. Raises `ValueError` for a bad path or content."""
    folder = {}
    for name, file in files.items():
        if not isinstance(file, str | bytes | File):
            raise ValueError(f"the file {name!r} must be text, not {file!r:.40}")
        data = file.encode("utf-8", "replace") if isinstance(file, str) else file
        folder[inside(name)] = data if isinstance(data, File) else File(data)
    return folder


def inside(name: str) -> str:
    """Normalise a relative path. Raises `ValueError` for a path that leaves the folder."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or not parts or "\0" in name:
        raise ValueError(f"{name!r} is not a path inside the folder")
    return "/".join(parts)


def overlaid(under: Folder, over: Folder) -> Folder:
    """Merge two folders, with the files of `over` taking precedence.

    An entry of `under` that is in the way of such a file, like a link above it, is dropped.
    """
    needed = {parent for name in over for parent in parents(name)}
    plain = tuple(f"{name}/" for name, file in over.items() if not stat.S_ISDIR(file.mode))
    kept = {
        name: file
        for name, file in under.items()
        if name not in needed and not name.startswith(plain)
    }
    return kept | over


def parents(name: str) -> list[str]:
    """The folders above a path, outermost first: `a` and `a/b` for `a/b/c`."""
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def next_time(folder: Folder) -> int:
    """A `File.time` that is later than that of every file in the folder."""
    return max((file.time for file in folder.values()), default=0) + 1


def read_folder(top: Path, limit: int, skip: Collection[str] = ()) -> Folder:
    """Read a host folder without following links. Raises `ValueError` beyond `limit` bytes."""
    folder: Folder = {}
    pending, size = [top], 0
    while pending:
        for path in sorted(pending.pop().iterdir()):
            facts, name = path.lstat(), path.relative_to(top).as_posix()
            if path.name in skip:
                continue
            blocks = (facts.st_size + _BLOCK_BYTES - 1) // _BLOCK_BYTES  # rounded up
            size += blocks * _BLOCK_BYTES
            if size > limit:
                raise ValueError(f"{top} is over {limit >> 20} MiB. Raise limits.disk_mb")
            if stat.S_ISDIR(facts.st_mode):
                pending.append(path)
                folder[name] = File(b"", stat.S_IFDIR | 0o755)
            elif stat.S_ISLNK(facts.st_mode):
                folder[name] = File(os.fsencode(os.readlink(path)), stat.S_IFLNK | 0o777)
            elif stat.S_ISREG(facts.st_mode):
                rights = 0o755 if facts.st_mode & stat.S_IXUSR else 0o644
                folder[name] = File(path.read_bytes(), stat.S_IFREG | rights)
    return folder
