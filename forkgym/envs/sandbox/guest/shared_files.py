"""Keep a few files and folders the same in the tests' sandbox and in the solution's."""

import contextlib
import os
import stat
from typing import Any

_IMPORTABLE = (".py", ".pyc", ".so", "-info", ".egg")


def is_importable(path: str) -> bool:
    """Whether Python or pytest might load code from a path, or from a folder above it."""
    return any(part.lower().endswith(_IMPORTABLE) for part in path.split("/"))


class SharedFiles:
    """One side's view of the shared paths. Links are never shared."""

    def __init__(self) -> None:
        self.work = os.getcwd()
        self.roots: list[str] = []
        """The shared paths. One in the working folder is relative, and any other is absolute."""
        self._known: dict[str, bytes | None] = {}
        """What both sides have: each file's content, and None for a folder."""

    def changes(self) -> dict[str, Any]:
        """What has changed here since the sides were last alike, for the other side's `apply`."""
        found = self._scan()
        removed = [path for path in self._known if path not in found and self._is_shared(path)]
        written = {
            path: None if data is None else data.hex()
            for path, data in found.items()
            if path not in self._known or self._known[path] != data
        }
        self._known = found
        return {"removed": removed, "written": written} if removed or written else {}

    def apply(self, changes: dict[str, Any]) -> None:
        """Make the other side's changes, but none outside the shared paths."""
        for path in filter(self._is_shared, changes.get("removed", ())):
            self._remove(path)
        written = changes.get("written", {})
        for path in sorted(filter(self._is_shared, written)):
            place = os.path.join(self.work, path)
            data = None if written[path] is None else bytes.fromhex(written[path])
            if os.path.islink(place) or os.path.isdir(place) != (data is None):
                self._remove(path)
            os.makedirs(place if data is None else os.path.dirname(place), exist_ok=True)
            if data is not None:
                with open(place, "wb") as file:
                    file.write(data)
            self._known[path] = data

    def _is_shared(self, path: str) -> bool:
        if path != os.path.normpath(path) or (is_importable(path) and not os.path.isabs(path)):
            return False
        return any(f"{path}/".startswith(f"{root}/") for root in self.roots)

    def _remove(self, path: str) -> None:
        place = os.path.join(self.work, path)
        if os.path.isdir(place):
            import shutil  # it is seldom needed, and would slow every start

            shutil.rmtree(place, ignore_errors=True)
        with contextlib.suppress(OSError):
            os.remove(place)
        self._known.pop(path, None)

    def _scan(self) -> dict[str, bytes | None]:
        found: dict[str, bytes | None] = {}
        paths = list(self.roots)
        for path in paths:
            place = os.path.join(self.work, path)
            with contextlib.suppress(OSError):
                mode = os.lstat(place).st_mode
                if stat.S_ISDIR(mode):
                    found[path] = None
                    paths += filter(self._is_shared, (f"{path}/{n}" for n in os.listdir(place)))
                elif stat.S_ISREG(mode):
                    with open(place, "rb") as file:
                        found[path] = file.read()
        return found
