"""Import a user's object from `file.py:Name` or `package.module:Name`."""

import importlib
import importlib.util
import sys
import traceback
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType
from typing import Any

from forkgym.core.errors import ForkgymError, UsageError, describe, suggest
from forkgym.core.task import digest

importing: ContextVar[str | None] = ContextVar("importing", default=None)
"""The user's module that is being imported, if any."""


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


def _import_file(path: Path) -> ModuleType:
    path = path.resolve()
    if not path.is_file():
        raise UsageError(f"There is no file {path}.")
    name = f"{path.stem}_{digest(str(path), path.read_bytes())}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # for the modules beside it
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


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
