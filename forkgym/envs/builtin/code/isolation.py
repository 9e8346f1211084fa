"""Prepare a workspace's tests to run apart from the agent's code, or refuse them."""

import ast
import contextlib
import posixpath
import re
import stat
from typing import Any

from forkgym.envs.builtin.code.layout import Project, is_test_file, top_module
from forkgym.envs.builtin.code.obstacles import obstacles
from forkgym.envs.builtin.code.statements import defined_by, parse
from forkgym.envs.sandbox.files import File, Folder, overlaid, parents
from forkgym.envs.sandbox.guest.shared_files import is_importable

OPT_OUT = (
    "Change the test, or set `isolated = false` in the task's task.toml or row, which lets the "
    "agent's code read the tests and tamper with pytest"
)
_CLASS_NAME = re.compile(r"\b[A-Z][A-Za-z0-9]*[a-z][A-Za-z0-9]*\b")


def check_isolable(project: Project) -> None:
    """Raise a `ValueError` if the tests' source shows that they cannot run isolated."""
    tests = project.with_tests({})
    code = _test_code(project, tests)
    agents_files = [path for path in project.solved if path.endswith(".py") and path not in tests]
    for path, tree in code.items():
        for line, cause in obstacles(tree, agents_files, _test_modules(tests)):
            raise ValueError(f"{path}, line {line}: an isolated test cannot {cause}. {OPT_OUT}")


def tests_folder(project: Project, work: Folder) -> Folder:
    """The files in the tests' sandbox: the task's test code, and the agent's files but its code."""
    data = {
        path: file
        for path, file in work.items()
        # A link could lead to a hidden file with the expected result.
        if not (is_importable(path) or stat.S_ISLNK(file.mode))
    }
    tests = project.with_tests(data)
    # Tests inside a package need its marker for their relative imports.
    markers = {f"{folder}/__init__.py" for path in project.hidden for folder in parents(path)}
    packages = {path: File(b"") for path in markers.intersection(project.solved)}
    return overlaid(tests, packages | {path: tests[path] for path in packages if path in tests})


def instructions(project: Project) -> dict[str, Any]:
    """What the tests' sandbox must know of the agent's code. None of it depends on the agent."""
    tests = project.with_tests({})
    code = _test_code(project, tests)
    solved = project.solved
    paths = [path for path in solved if path.endswith(".py") and path not in tests]
    source = "\n".join(solved[path].text for path in paths)
    functions, classes = defined_by("def", source), defined_by("class", source)
    # A class that the agent is to write shows only in how the tests spell its name.
    spelt_as_classes = {name for path in code for name in _CLASS_NAME.findall(tests[path].text)}
    imported = {name.partition(".")[0] for tree in code.values() for name in _imports(tree)}
    return {
        "test_code": sorted(code),
        "modules": sorted(set(map(top_module, paths))),
        "imports": sorted(imported - _test_modules(tests)),
        "defined": sorted(functions | classes),
        "classes": sorted(classes),
        "new_classes": sorted(spelt_as_classes - functions),
    }


def _test_code(project: Project, tests: Folder) -> dict[str, ast.Module]:
    """Parse the files that pytest will run: hidden tests, `conftest.py`, and what they import."""
    paths = [path for path in project.hidden if is_test_file(path)]
    paths += [path for path in tests if posixpath.basename(path) == "conftest.py"]
    code = {}
    for path in paths:
        with contextlib.suppress(ValueError):  # pytest will say what is wrong with the file
            code[path] = parse(tests[path].data, path)
            imported = _imports(code[path], thorough=True)
            names = {part for name in imported for part in name.split(".") if part}
            paths += [each for each in tests if _module_name(each) in names and each not in paths]
    return code


def _module_name(path: str) -> str:
    """The last part of the name under which a file is imported, or nothing if it is no module."""
    if not path.endswith(".py"):
        return ""
    return posixpath.basename(path.removesuffix(".py").removesuffix("/__init__"))


def _test_modules(tests: Folder) -> set[str]:
    return set(map(_module_name, tests))


def _imports(tree: ast.Module, *, thorough: bool = False) -> set[str]:
    """The modules that code imports. `thorough` adds relative ones, and names taken from them."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            if node.module and (thorough or not node.level):
                names.add(node.module)
            if thorough:
                names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names |= {str(each.value) for each in node.args[:1] if isinstance(each, ast.Constant)}
    return names - {""}
