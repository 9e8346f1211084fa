"""The hashes and versions of all the code behind some objects, files and names."""

import functools
import importlib.metadata
import inspect
import logging
import re
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from importlib.machinery import ModuleSpec, SourceFileLoader
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

import forkgym.envs
from forkgym.core import imports
from forkgym.core.task import digest
from forkgym.harness.runs import function_source
from forkgym.harness.runs.constants import set_from_outside
from forkgym.harness.runs.hashes import code_hash
from forkgym.harness.runs.live_objects import survey

log = logging.getLogger(__name__)

_ENVS = imports.FORKGYM / "envs"
_GRADER_FOLDERS = tuple(
    _ENVS / name for name in ("builtin", "adapters", "wrappers", "sandbox/guest")
)
_GRADER_PACKAGES = (
    "alfworld bfcl_eval gem math_verify miniwob reasoning_gym scienceworld textarena textworld"
).split()
"""The packages that play or grade for a built-in environment."""
_PLUMBING = {"__main__", "forkgym", "gymnasium", "openai", "pydantic", *sys.stdlib_module_names}
_first_seen: dict[tuple[Path, int], tuple[ModuleSpec | None, str]] = {}
"""The hash of each module's file when a run first used it, by the file and the id of the module's
spec, which a reload replaces."""


@dataclass
class Code:
    """Collects code, and then tells its hashes."""

    objects: dict[str, Any] = field(default_factory=dict)
    files: set[Path] = field(default_factory=set)
    modules: set[str] = field(default_factory=set)
    """Modules that settings name, or that define the objects. They may be installed ones."""

    def add_object(self, name: str, value: Any) -> None:
        """Add a class, a function or any other object."""
        self.objects[name] = value
        while isinstance(value, functools.partial):
            value = value.func
        if inspect.isroutine(value):
            self.modules.add(getattr(value, "__module__", None) or "builtins")
        elif callable(value):
            kind = value if isinstance(value, type) else type(value)
            self.modules.update(base.__module__ for base in kind.__mro__)

    def add_reference(self, text: str) -> bool:
        """Add what `FILE.py:Name` or `module:Name` names. Returns whether the text is either."""
        source, _, name = text.rpartition(":")
        if source.endswith(".py") and re.fullmatch(r"[\w/.-]+", name):
            self.files.add(Path(source))
            return True
        if re.fullmatch(r"\w+(\.\w+)*", source) and re.fullmatch(r"\w+|[\w/.-]+-v\d+", name):
            self.modules.add(source)
            return True
        return False

    def add_module_to_run(self, name: str) -> None:
        """Add what `python -m NAME` runs, which may lie in the working folder."""
        self.modules.add(name)
        self.files.update(filter(imports.is_own, imports.files_of(f"{name}.__main__", Path.cwd())))

    def tables(self) -> dict[str, dict[str, str]]:
        """Three tables, each of hashes or versions by name.

        `code` has the user's own files and definitions, and the installed packages that define an
        object. `graders` has the built-in environments and wrappers, and `libraries` the rest.
        """
        files = imports.with_imports([*self.files, *self._own_files(self.modules)])
        found = survey(self.objects)
        files |= imports.with_imports([*found.files, *self._own_files(found.modules)])
        hashes: defaultdict[str, set[str]] = defaultdict(set)
        for file in files:
            hashes[_label(file)].add(code_hash(file))
        for file, module in imports.loaded_from(files):
            if difference := _difference_from_file(module, file):
                log.warning(
                    "Warning: %s differs from the version that Python imported earlier, which is "
                    "the one that runs. To run the file as it is, reload it or restart Python.",
                    file,
                )
                hashes[_label(file)].add(difference)
            if changed := set_from_outside(module, files):
                hashes[_label(file)].add(digest(survey(changed).hashes))
        code = {name: digest(sorted(each)) for name, each in hashes.items()}
        code |= {name: digest(each) for name, each in found.hashes.items()}
        code |= self._installed()

        used = self.modules | found.modules
        for file in files:
            used |= imports.imported_names(file)
        libraries = _versions(used)
        return {
            "code": dict(sorted(code.items())),
            "graders": _graders(used | _named_built_ins(files)),
            "libraries": {name: libraries[name] for name in libraries if name not in code},
        }

    def file_hashes(self) -> dict[str, str]:
        """The hashes of the user's own files, and the versions of the defining packages."""
        hashes: defaultdict[str, set[str]] = defaultdict(set)
        for file in imports.with_imports([*self.files, *self._own_files(self.modules)]):
            hashes[_label(file)].add(code_hash(file))
        return {name: digest(sorted(each)) for name, each in hashes.items()} | self._installed()

    @staticmethod
    def _own_files(modules: Iterable[str]) -> Iterator[Path]:
        for name in modules:
            if name not in ("__main__", "__mp_main__"):
                yield from filter(imports.is_own, imports.files_of(name))

    def _installed(self) -> dict[str, str]:
        """The versions of the packages that define the objects, and the defining files' hashes.

        The files count too, since an install from a repository can change and keep its version.
        """
        found = _versions(self.modules)
        for name in self.modules:
            if name.partition(".")[0] in found and (files := [*imports.files_of(name)]):
                found[f"{name} (module)"] = code_hash(files[-1])
        return found


def _label(file: Path) -> str:
    """A file's name without its folder, since the folder may move."""
    return f"{file.parent.name}/{file.name}" if file.stem == "__init__" else file.name


def _difference_from_file(module: ModuleType, file: Path) -> str | None:
    """A hash of how an imported module differs from its file, as after an edit without a reload."""
    now = code_hash(file)
    _, at_first = _first_seen.setdefault((file, id(module.__spec__)), (module.__spec__, now))
    other: dict[str, FunctionType] = {}
    # Another loader, such as pytest's, may rewrite the functions.
    if type(getattr(module, "__loader__", None)) is SourceFileLoader:
        other = {name: each for name, each in _functions(module) if _is_unlike_its_file(each)}
    if at_first == now and not other:
        return None
    return digest(at_first, survey(other).hashes)


def _functions(module: ModuleType) -> Iterator[tuple[str, FunctionType]]:
    """Yield a module's functions and its classes' methods, without their decorators."""
    values = dict(vars(module))
    for name, kind in vars(module).copy().items():
        if isinstance(kind, type) and kind.__module__ == module.__name__:
            values |= {f"{name}.{key}": member for key, member in vars(kind).items()}
    for name, value in values.items():
        function = value.__func__ if isinstance(value, staticmethod | classmethod) else value
        if isinstance(function, FunctionType):
            function = inspect.unwrap(function)
        if isinstance(function, FunctionType):
            yield name, function


def _is_unlike_its_file(function: FunctionType) -> bool:
    if function.__globals__.get("__name__") == "__main__":  # a notebook has put it in the module
        return True
    file = function.__globals__.get("__file__")
    # A dataclass's methods are generated, and name no file.
    if file != function.__code__.co_filename or not imports.is_own(Path(file)):
        return False
    return not function_source.is_in_file(function.__code__, Path(file))


def _versions(modules: Iterable[str]) -> dict[str, str]:
    """The version of each installed package among these modules, by its top-level name."""
    found = {}
    for top in sorted({name.partition(".")[0] for name in modules} - _PLUMBING - {""}):
        if not (spec := imports.spec_of(top)):
            continue
        places = [spec.origin] if spec.origin else [*(spec.submodule_search_locations or ())]
        if places and not imports.is_own(Path(places[0])) and (version := _version(top)):
            found[top] = version
    return found


def _version(top: str) -> str:
    try:
        return importlib.metadata.version(top)
    except importlib.metadata.PackageNotFoundError:  # its distribution has another name
        names = sorted(set(_distributions().get(top, ())))
        return " ".join(map(importlib.metadata.version, names))


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()


def _named_built_ins(files: Iterable[Path]) -> set[str]:
    """The modules of what the user's files take from `forkgym.envs`, such as `Rubric`."""
    names: set[str] = set()
    for file in files:
        if file.suffix == ".py":
            text = " ".join(
                [imports.read(file).decode(errors="replace"), *imports.imported_names(file)]
            )
            names.update(re.findall(r"\benvs\.(\w+)", text))
    return {getattr(forkgym.envs, name).__module__ for name in names & {*forkgym.envs.__all__}}


def _graders(modules: set[str]) -> dict[str, str]:
    """The hashes of forkgym's own graders among these modules, and their packages' versions."""

    def is_grader(file: Path) -> bool:
        return any(map(file.resolve().is_relative_to, _GRADER_FOLDERS))

    own = (name for name in modules if name.startswith("forkgym.envs."))
    first = (file for name in own for file in imports.files_of(name) if is_grader(file))
    files = imports.with_imports(first, is_grader)
    found = {}
    # By the folder, since some files are run in another process or a browser, and never imported.
    for folder in sorted({file.parent for file in files}):
        members = [*folder.glob("*.py"), *folder.glob("*.js"), *folder.glob("*/*.html")]
        found[folder.relative_to(imports.FORKGYM).as_posix()] = digest(
            sorted(map(code_hash, members))
        )
    text = b"".join(map(imports.read, files)).decode()
    packages = {name for name in _GRADER_PACKAGES if f'"{name}"' in text}
    packages |= {name.partition(".")[0] for name in modules} & {*_GRADER_PACKAGES}
    return found | _versions(packages)


@functools.cache
def forkgym_hash() -> str:
    """A hash of the parts of forkgym that play episodes."""
    folders = (imports.FORKGYM / name for name in ("core", "agents", "envs", "harness/rollout"))
    return digest([imports.read(file) for each in folders for file in sorted(each.rglob("*.py"))])
