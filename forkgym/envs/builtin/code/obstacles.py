"""Find what test code does that needs the agent's code in its own process."""

import ast
import importlib.util
import posixpath
from collections.abc import Collection, Iterator

from forkgym.envs.builtin.code.layout import top_module
from forkgym.envs.sandbox.guest.surroundings import PATCHABLE

# What an isolated test cannot do, and the libraries' names that show it. A name covers those below.
_CAUSES = {
    "start a program": "subprocess os.system os.popen multiprocessing pexpect pty",
    "run code concurrently": "threading concurrent asyncio anyio trio pytest.mark.asyncio",
    "run the agent's files or results as code": (
        "eval exec runpy doctest pickle joblib importlib.reload importlib.machinery "
        "importlib.util.spec_from_file_location"
    ),
    "look inside the agent's functions and classes": (
        "inspect.getsource inspect.signature inspect.getmembers inspect.getfullargspec "
        "inspect.isclass inspect.isfunction inspect.ismethod inspect.isabstract "
        "inspect.isgeneratorfunction typing.get_type_hints dataclasses.asdict dataclasses.astuple "
        "dataclasses.fields dataclasses.is_dataclass dataclasses.replace"
    ),
    "watch the agent's logs, warnings or memory": (
        "caplog recwarn self.assertLogs self.assertNoLogs self.assertWarns self.assertWarnsRegex "
        "pytest.warns pytest.deprecated_call warnings.catch_warnings tracemalloc"
    ),
    "replace a library that the agent's code uses": "freezegun responses requests_mock pyfakefs",
    "compare pandas' objects": "pandas.testing",
}
_CAUSE_BY_NAME = {name: cause for cause, names in _CAUSES.items() for name in names.split()}
_REACHES_THE_AGENT = {
    *("sys.stdout", "sys.stderr", "os.environ"),
    *(f"{module}.{name}" for module, names in PATCHABLE.items() for name in names),
}
"""The libraries' attributes that an isolated test may patch."""


def obstacles(
    tree: ast.Module, agents_files: Collection[str], test_modules: Collection[str]
) -> Iterator[tuple[int, str]]:
    """Yield the line of each thing that an isolated test cannot do, and words for it.

    Args:
        tree: A file of test code.
        agents_files: The paths of the Python files that the agent starts with or is to write.
        test_modules: The names of the modules that belong to the tests.
    """
    imported = _imported_names(tree)
    known_modules = set(map(top_module, agents_files))

    def is_agents(name: str) -> bool:
        module = name.partition(".")[0]
        if not module or module in known_modules:  # a relative import has no first part
            return not set(name.split(".")[:-1]).intersection(test_modules)
        return module not in test_modules and not _is_installed(module)

    def full_name(node: ast.expr) -> str:
        first, dot, rest = ast.unparse(node).partition(".")
        return imported.get(first, first) + dot + rest

    def is_imported(node: ast.expr) -> bool:
        return ast.unparse(node).partition(".")[0] in imported

    def patched_name(call: ast.Call) -> str:
        """The full name of what a call patches, or nothing if it is no patch of a module's."""
        if not (
            call.args and full_name(call.func).endswith((".patch", "patch.object", ".setattr"))
        ):
            return ""
        target, *rest = call.args
        if isinstance(target, ast.Constant):
            return str(target.value)
        if rest and isinstance(rest[0], ast.Constant) and is_imported(target):
            return f"{full_name(target)}.{rest[0].value!s}"
        return ""

    # The agent's module may have a function `eval`, and a test a variable `responses`.
    has_star = "*" in imported
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute):
            name = full_name(node)
            is_given = name.startswith("self.") or name in ("caplog", "recwarn")
            is_builtin = name in ("eval", "exec") and not has_star
            is_libraries = is_imported(node) and name.partition(".")[0] not in known_modules
            if (is_given or is_builtin or is_libraries) and (cause := _cause(name)):
                yield node.lineno, f"{cause} ({name})"
        elif isinstance(node, ast.AsyncFunctionDef):
            yield node.lineno, "run code concurrently (async def)"
        elif isinstance(node, ast.ClassDef):
            for base in node.bases:
                if is_imported(base) and is_agents(full_name(base)):
                    yield node.lineno, f"extend one of the agent's classes ({full_name(base)})"
        elif isinstance(node, ast.Call) and (name := patched_name(node)):
            module = name.partition(".")[0]
            is_library = module not in known_modules and _is_installed(module)
            if is_library and name not in _REACHES_THE_AGENT:
                yield node.lineno, f"patch a library for the agent's code ({name})"
        if isinstance(node, ast.expr) and (path := _opened_path(node, agents_files)):
            yield node.lineno, f"read the agent's source ({path})"


def _cause(name: str) -> str:
    parts = name.split(".")
    enclosing = (".".join(parts[:count]) for count in range(1, len(parts) + 1))
    return next((_CAUSE_BY_NAME[each] for each in enclosing if each in _CAUSE_BY_NAME), "")


def _imported_names(tree: ast.Module) -> dict[str, str]:
    """Map each name that the code binds by an import to the full name of what it stands for."""
    names = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                names[alias.asname or top] = alias.name if alias.asname else top
        elif isinstance(node, ast.ImportFrom):
            module = "." * node.level + (node.module or "")
            names |= {alias.asname or alias.name: f"{module}.{alias.name}" for alias in node.names}
    return names


def _is_installed(module: str) -> bool:
    """Whether a top-level module is a library's. A mere folder in the current one is not."""
    try:
        spec = importlib.util.find_spec(module) if module.isidentifier() else None
    except ValueError:  # it is loaded, but has no spec
        return True
    return spec is not None and spec.origin is not None


def _opened_path(node: ast.expr, agents_files: Collection[str]) -> str:
    """The file of the agent's that an expression opens or makes a path to, if any."""
    if isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("open", "Path", "join")):
        parts = node.args
    elif isinstance(node, ast.BinOp):
        parts = [node.right]
    else:
        return ""
    texts = (str(part.value) for part in parts if isinstance(part, ast.Constant))
    for name in (posixpath.basename(text) for text in texts if text.endswith(".py")):
        is_temporary = "tmp" in ast.unparse(node) or "temp" in ast.unparse(node)
        if name in map(posixpath.basename, agents_files) and not is_temporary:
            return name
    return ""
