"""A folder held in memory. It is laid out afresh in each sandbox, so the host never holds it."""

import os
import stat
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple


class File(NamedTuple):
    """A file, or by its `mode` a folder or a link, whose `data` is then its target."""

    data: bytes
    mode: int = stat.S_IFREG | 0o644
    time: int = 0
    """Greater for a file that was changed later."""

    @property
    def text(self) -> str:
        return self.data.decode("utf-8", "replace")


Folder = dict[str, File]
Files = Mapping[str, str | bytes | File]


def as_folder(files: Files) -> Folder:
    folder = {}
    for name, file in files.items():
        if not isinstance(file, str | bytes | File):
            raise ValueError(f"the file {name!r} must be text, not {file!r:.40}")
        data = file.encode("utf-8", "replace") if isinstance(file, str) else file
        folder[inside(name)] = data if isinstance(data, File) else File(data)
    return folder


def inside(name: str) -> str:
    """The plain spelling of a relative path. Raises `ValueError` for one that leaves the folder."""
    parts = [part for part in name.split("/") if part not in ("", ".")]
    if name.startswith("/") or ".." in parts or not parts or "\0" in name:
        raise ValueError(f"{name!r} is not a path inside the folder")
    return "/".join(parts)


def overlaid(under: Folder, over: Folder) -> Folder:
    """Whatever stands in the way of a file from `over`, such as a link above it, is dropped."""
    needed = {parent for name in over for parent in parents(name)}
    plain = tuple(f"{name}/" for name, file in over.items() if not stat.S_ISDIR(file.mode))
    return {n: f for n, f in under.items() if n not in needed and not n.startswith(plain)} | over


def parents(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:count]) for count in range(1, len(parts))]


def next_time(folder: Folder) -> int:
    return max((file.time for file in folder.values()), default=0) + 1


def read_folder(top: Path, limit: int, skip: Collection[str] = ()) -> Folder:
    """Links stay links. Raises `ValueError` beyond `limit` bytes."""
    folder: Folder = {}
    pending, size = [top], 0
    while pending:
        for path in sorted(pending.pop().iterdir()):
            facts, name = path.lstat(), path.relative_to(top).as_posix()
            if path.name in skip:
                continue
            if (size := size + -(-facts.st_size // 4096) * 4096) > limit:
                raise ValueError(f"{top} is over {limit >> 20} MiB. Raise limits.disk_mb")
            if stat.S_ISDIR(facts.st_mode):
                pending.append(path)
                folder[name] = File(b"", stat.S_IFDIR | 0o755)
            elif stat.S_ISLNK(facts.st_mode):
                folder[name] = File(os.fsencode(os.readlink(path)), stat.S_IFLNK | 0o777)
            elif stat.S_ISREG(facts.st_mode):
                rights = 0o755 if facts.st_mode & 0o100 else 0o644
                folder[name] = File(path.read_bytes(), stat.S_IFREG | rights)
    return folder
