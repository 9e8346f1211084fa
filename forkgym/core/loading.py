"""Import a user's object from `file.py:Name` or `package.module:Name`."""

import contextlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from forkgym.core import imports
from forkgym.core.errors import ForkgymError, UsageError, describe, suggest
from forkgym.core.task import digest

importing: ContextVar[str | None] = ContextVar("importing", default=None)
"""The user's module that is being imported, if any."""
_module_names: dict[Path, str] = {}
"""For each file that was imported by its path, its name in `sys.modules`."""
_contents: dict[Path, bytes] = {}
"""Those files and the user's modules that they import, as they were at that time."""
_runs_in_progress: list[object] = []


def load_object(reference: str) -> Any:
    """Import and return the object that `file.py:Name` or `package.module:Name` names."""
    source, _, name = reference.rpartition(":")
    module = load_module(source)
    if not hasattr(module, name):
        defined = [
            key
            for key, value in vars(module).items()
            if getattr(value, "__module__", None) == module.__name__
        ]
        raise UsageError(f"{source} defines no {name!r}. {suggest(name, defined)}")
    return getattr(module, name)


def load_module(source: str) -> ModuleType:
    """Import a `.py` file or a dotted module name. A failure becomes a `UsageError`."""
    token = importing.set(source)
    try:
        is_file = source.endswith(".py")
        return _import_file(Path(source)) if is_file else importlib.import_module(source)
    except ForkgymError:
        raise
    except Exception as error:
        raise UsageError(f"Importing {source} failed: {located(error)}") from error
    finally:
        importing.reset(token)


@contextlib.contextmanager
def edits_ignored() -> Iterator[None]:
    """Keep the files that are imported as they are, for the length of a run.

    Each episode's environment may load its scorer anew, so an edit would otherwise mix two graders.
    """
    _runs_in_progress.append(object())
    try:
        yield
    finally:
        _runs_in_progress.pop()


def _import_file(path: Path) -> ModuleType:
    """Import a file, and again if it or a module of the user's that it imports has been edited."""
    path = path.resolve()
    if not _runs_in_progress:
        _forget_edited()
    if _module_names.get(path) in sys.modules:
        return sys.modules[_module_names[path]]
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # for the modules beside it
    for file in imports.with_imports([path]):
        if file.parent == path.parent and file != path:
            _refuse_if_hidden(file)
        _contents.setdefault(file, imports.read(file))
    name = _module_names[path] = f"{path.stem}_{digest(str(path), path.read_bytes())}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None and spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    return module


def _forget_edited() -> None:
    """Drop the edited modules, and those that import them, so that Python reads them again."""
    edited = {file for file, content in _contents.copy().items() if imports.read(file) != content}
    if not edited:
        return
    outdated = {file for file in _contents.copy() if edited & imports.with_imports([file])}
    for _, module in imports.loaded_from(outdated):
        sys.modules.pop(module.__name__, None)
        package, _, attribute = module.__name__.rpartition(".")
        if package in sys.modules:  # or `from package import module` would find the old one
            vars(sys.modules[package]).pop(attribute, None)
    for file in edited:
        _contents.pop(file, None)
        # Python would take its bytecode as current if the size and the second are the same.
        with contextlib.suppress(OSError):
            Path(importlib.util.cache_from_source(file)).unlink()
    importlib.invalidate_caches()


def _refuse_if_hidden(file: Path) -> None:
    """Refuse a module whose name would import another file's neighbour, such as its grader."""
    spec = imports.spec_of(file.stem)
    if not (spec and spec.has_location and spec.origin):
        return
    other = Path(spec.origin).resolve()
    is_a_neighbour = any(other.parent == path.parent for path in _module_names.copy())
    if is_a_neighbour and imports.read(other) != imports.read(file):
        raise UsageError(
            f"{file} has the same name as {other}, which Python would import in its place. "
            "Rename one of them, or use them in separate commands."
        )


def located(error: BaseException) -> str:
    """Describe an exception with the line of the user's code that raised it, and no traceback."""
    libraries = (str(Path(__file__).parents[1]), str(Path(traceback.__file__).parent), "<")
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith(libraries) and "site-packages" not in frame.filename
    ]
    where = f" ({Path(frames[-1].filename).name}, line {frames[-1].lineno})" if frames else ""
    return describe(error) + where
