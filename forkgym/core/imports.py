"""Find the files that a Python file imports, without running any of them."""

import ast
import contextlib
import functools
import importlib.util
import inspect
import os
import sys
import sysconfig
from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

FORKGYM = Path(__file__).resolve().parents[1]
_STANDARD_LIBRARY = Path(sysconfig.get_path("stdlib")).resolve()


def is_own(file: Path) -> bool:
    """Whether a file is the user's, and not Python's, forkgym's or an installed package's.

    The files of an editable install are the user's, since they change without a new version.
    """
    if "site-packages" in file.parts or "dist-packages" in file.parts:
        return False
    return not any(map(file.resolve().is_relative_to, (FORKGYM, _STANDARD_LIBRARY)))


def with_imports(files: Iterable[Path], follow: Callable[[Path], bool] = is_own) -> set[Path]:
    """These files, and those that they import directly or through others, if `follow` accepts them.

    Imports inside functions count too, as does `import_module` with a literal name.
    """
    found: set[Path] = set()
    waiting = [file.resolve() for file in files]
    while waiting:
        file = waiting.pop()
        if file in found:
            continue
        found.add(file)
        for name in imported_names(file):
            waiting += [each.resolve() for each in files_of(name, file.parent) if follow(each)]
    return found


def imported_names(file: Path) -> frozenset[str]:
    """The dotted names that a file imports. `from .a import b` gives `.a.b`."""
    return _imported_names(read(file)) if file.suffix == ".py" else frozenset()


@functools.lru_cache(1024)
def _imported_names(source: bytes) -> frozenset[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):  # importing it will say why
        return frozenset()
    names: set[str] = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = "." * node.level + (f"{node.module}." if node.module else "")
            names.update(package + alias.name for alias in node.names)
        elif isinstance(node, ast.Call) and (name := _imported_by_call(node)):
            names.add(name)
    return frozenset(names)


def _imported_by_call(call: ast.Call) -> str | None:
    function = getattr(call.func, "attr", None) or getattr(call.func, "id", None)
    if function not in ("import_module", "__import__") or not call.args:
        return None
    name = call.args[0]
    return name.value if isinstance(name, ast.Constant) and isinstance(name.value, str) else None


def files_of(name: str, folder: Path | None = None) -> Iterator[Path]:
    """Yield the files that importing a dotted name runs, for a program that lies in `folder`."""
    parts = name.lstrip(".").split(".")
    if folder and name.startswith("."):
        levels = len(name) - len(name.lstrip("."))
        package = folder.joinpath(*[".."] * (levels - 1)).resolve()
        yield from _files_below(package.parent, [package.name, *parts])
        return
    if parts[0] in sys.stdlib_module_names:
        return
    if folder:  # a script that another process runs finds its neighbours first
        yield from _files_below(folder, parts)
    if spec := spec_of(parts[0]):
        if spec.has_location and spec.origin:
            yield Path(spec.origin)
        for location in spec.submodule_search_locations or ():
            yield from _files_below(Path(location), parts[1:])


def spec_of(name: str) -> ModuleSpec | None:
    """Where Python finds a top-level module, or None if it finds none."""
    try:
        return importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None


def _files_below(folder: Path, parts: Sequence[str]) -> Iterator[Path]:
    for part in parts:
        if os.path.isfile(folder / part / "__init__.py"):
            yield folder / part / "__init__.py"
        elif os.path.isfile(folder / f"{part}.py"):
            yield folder / f"{part}.py"
            return
        folder /= part


def loaded_from(files: Set[Path]) -> Iterator[tuple[Path, ModuleType]]:
    """Yield the imported modules that were read from these files, each after its file."""
    names = {file.name for file in files}
    for name, module in sys.modules.copy().items():
        # Statically, since some packages import more when they are asked for an attribute.
        file = inspect.getattr_static(module, "__file__", None)
        if name in ("__main__", "__mp_main__") or not isinstance(file, str):
            continue
        if os.path.basename(file) in names and Path(file).resolve() in files:
            yield Path(file).resolve(), module


def read(file: Path) -> bytes:
    """A file's content, which is empty if it cannot be read."""
    with contextlib.suppress(OSError):
        return file.read_bytes()
    return b""
