"""Grade a workspace by tests that the agent never had."""

import ast
import asyncio
import posixpath
import sys
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any, NamedTuple

from forkgym.envs.builtin.code.examination import examine
from forkgym.envs.builtin.code.statements import parse
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.files import Folder, overlaid, parents

_CONFIGURATION = {
    *("conftest.py", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
}
_EXCUSES = ("skip", "skipif", "skipIf", "skipUnless", "xfail", "expectedFailure", "importorskip")


class Verdict(NamedTuple):
    """The result of running a task's hidden tests."""

    share: float
    """The share of the tests that passed."""
    failure: str
    """The first failure. It is empty only if every test passed and the run ended well."""
    collected: bool
    """Whether pytest came as far as running a test."""


def check_tests(hidden: Folder, isolated: bool) -> None:
    """Refuse tests that no solution could pass."""
    for path in sorted({path for path, _ in _expected(hidden)}):
        for node in ast.walk(parse(hidden[path].data, path)):
            if (
                isinstance(node, ast.Attribute)
                and node.attr in _EXCUSES
                and ast.unparse(node).startswith(("pytest.", "unittest.", "mark."))
            ):
                raise ValueError(
                    f"hidden/{path}, line {node.lineno}: every hidden test must run and pass, so "
                    f"remove the {node.attr}, or the test"
                )
            if isolated and _imports_all_of_project_module(node):
                raise ValueError(
                    f"hidden/{path}: an isolated test must name what it imports, not *"
                )


def _imports_all_of_project_module(node: ast.AST) -> bool:
    """Whether a node is `from module import *`, for a module outside the standard library."""
    if not isinstance(node, ast.ImportFrom):
        return False
    return node.names[0].name == "*" and node.module not in sys.stdlib_module_names


def _expected(hidden: Folder) -> set[tuple[str, str]]:
    """List each test's file and name from the source, which the agent's code cannot affect."""
    expected = set()
    for path in filter(_is_test_file, hidden):
        module = parse(hidden[path].data, f"hidden/{path}")
        expected |= {(path, test) for test in _tests(module.body)}
    if not expected:
        raise ValueError("`hidden` holds no test: a function test_* in a file test_*.py")
    return expected


def _is_test_file(path: str) -> bool:
    name = posixpath.basename(path)
    return name.endswith("_test.py") or (name.startswith("test") and name.endswith(".py"))


def _tests(body: list[ast.stmt]) -> Iterator[str]:
    """Yield the names of the test functions, including the methods of test classes."""
    for node in body:
        if isinstance(node, ast.ClassDef):
            if node.name.startswith("Test") or any("Test" in ast.unparse(b) for b in node.bases):
                yield from _tests(node.body)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            is_fixture = any("fixture" in ast.unparse(mark) for mark in node.decorator_list)
            if node.name.startswith("test") and not is_fixture:
                yield node.name


async def grade(
    sandbox: Sandbox, work: Folder, original: Folder, hidden: Folder, *, isolated: bool
) -> Verdict:
    """Run the hidden tests on the agent's folder.

    Args:
        sandbox: The sandbox to run them in.
        work: The folder as the agent left it.
        original: The folder that the agent started with.
        hidden: The hidden tests, and the files that they need.
        isolated: Whether the agent's code runs in a second sandbox, apart from pytest.
    """
    expected = _expected(hidden)
    job: dict[str, Any] = {"files": sorted({path for path, _ in expected}), "isolated": isolated}
    tests = await asyncio.to_thread(_with_tests, {} if isolated else work, original, hidden)
    if isolated:
        non_tests = {name: file for name, file in original.items() if name not in tests}
        job |= {"modules": sorted(_modules(non_tests)), "imports": sorted(_imports(tests))}
    else:
        job["known"] = [*original, *hidden]
    results: dict[str, str] = {}  # each test's first failure, or "" if it passed
    ending, collected = "the tests did not finish", False
    async with aclosing(
        examine(sandbox, "suite", job, tests, work if isolated else None)
    ) as reports:
        async for report in reports:
            if "test" in report:
                name = str(report["test"])
                results[name] = results.get(name) or str(report.get("failure") or "")
                collected |= "::" in name
            elif "ended" in report or "done" in report:
                if report.get("done") is True and report.get("collected") == len(results):
                    ending = ""
                else:
                    ending = str(report.get("ended") or report.get("said") or ending)
                break

    ran = {_file_and_name(name) for name in results}
    failed = {_file_and_name(name) for name, why in results.items() if why}
    passed = expected & (ran - failed)
    failures = [f"{name}: {why}" for name, why in results.items() if why]
    if ending:
        failures.append(ending)
    failures += [f"{path}::{name} did not run" for path, name in sorted(expected - passed)]
    first_failure = failures[0] if failures else ""
    return Verdict(len(passed) / len(expected), first_failure, collected)


def _file_and_name(test_id: str) -> tuple[str, str]:
    """The file and the function in a pytest id, such as `file.py::Class::function[case]`."""
    file = test_id.partition("::")[0]
    without_case = test_id.partition("[")[0]
    return file, without_case.rpartition("::")[2]


def _with_tests(work: Folder, original: Folder, hidden: Folder) -> Folder:
    """The agent's folder, with the task's own test code and settings in place of its versions."""
    folders = {above for path in hidden for above in parents(path)}
    test_folders = tuple(f"{f}/" for f in folders if posixpath.basename(f) in ("test", "tests"))

    def affects_tests(path: str) -> bool:
        name = posixpath.basename(path)
        return name in _CONFIGURATION or _is_test_file(name) or f"{path}/".startswith(test_folders)

    kept = {path: file for path, file in work.items() if not affects_tests(path)}
    restored = {path: file for path, file in original.items() if affects_tests(path)}
    return overlaid(kept, overlaid(restored, hidden))


def _modules(folder: Folder) -> set[str]:
    """The top-level modules that can be imported from a folder, or from its `src`."""
    paths = (path.removeprefix("src/") for path in folder if path.endswith(".py"))
    return {path.partition("/")[0].removesuffix(".py") for path in paths}


def _imports(tests: Folder) -> set[str]:
    """The modules that the tests import and do not hold, including any the agent must create."""
    names = set()
    for path, file in tests.items():
        if not path.endswith(".py"):
            continue
        try:
            nodes = ast.walk(parse(file.data, path))
        except ValueError:
            continue  # a file that is not valid Python may be a test's data
        for node in nodes:
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    beside = {
        posixpath.basename(path).removesuffix(".py") for path in tests if path.endswith(".py")
    }
    return {name.partition(".")[0] for name in names} - beside
