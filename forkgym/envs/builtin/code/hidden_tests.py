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
    share: float
    """Of the tests, those that passed."""
    failure: str
    """The first; empty only if all is well."""
    collected: bool
    """pytest came as far as running a test."""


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
            is_star = isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
            if isolated and is_star and node.module not in sys.stdlib_module_names:  # type: ignore[attr-defined]
                raise ValueError(
                    f"hidden/{path}: an isolated test must name what it imports, not *"
                )


def _expected(hidden: Folder) -> set[tuple[str, str]]:
    """Each test's file and name. Read from the source, where the agent's code has no say."""
    expected = set()
    for path in filter(_is_test_file, hidden):
        expected |= {
            (path, test) for test in _tests(parse(hidden[path].data, f"hidden/{path}").body)
        }
    if not expected:
        raise ValueError("`hidden` holds no test: a function test_* in a file test_*.py")
    return expected


def _is_test_file(path: str) -> bool:
    name = posixpath.basename(path)
    return name.endswith("_test.py") or (name.startswith("test") and name.endswith(".py"))


def _tests(body: list[ast.stmt]) -> Iterator[str]:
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
    expected = _expected(hidden)
    job: dict[str, Any] = {"files": sorted({path for path, _ in expected}), "isolated": isolated}
    tests = await asyncio.to_thread(_with_tests, {} if isolated else work, original, hidden)
    if isolated:
        theirs = {name: file for name, file in original.items() if name not in tests}
        job |= {"modules": sorted(_modules(theirs)), "imports": sorted(_imports(tests))}
    else:
        job["known"] = [*original, *hidden]
    results: dict[str, str] = {}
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
                whole = report.get("done") is True and report.get("collected") == len(results)
                ending = "" if whole else str(report.get("ended") or report.get("said") or ending)
                break

    def key(name: str) -> tuple[str, str]:
        return name.partition("::")[0], name.partition("[")[0].rpartition("::")[2]

    passed = expected & {*map(key, results)} - {key(name) for name, why in results.items() if why}
    failures = [f"{name}: {why}" for name, why in results.items() if why]
    failures += [
        ending,
        *(f"{path}::{name} did not run" for path, name in sorted(expected - passed)),
    ]
    return Verdict(len(passed) / len(expected), next(filter(None, failures), ""), collected)


def _with_tests(work: Folder, original: Folder, hidden: Folder) -> Folder:
    """The agent's folder, with the task's own test code and settings in place of its versions."""
    folders = {above for path in hidden for above in parents(path)}
    test_folders = tuple(f"{f}/" for f in folders if posixpath.basename(f) in ("test", "tests"))

    def steers(path: str) -> bool:
        name = posixpath.basename(path)
        return name in _CONFIGURATION or _is_test_file(name) or f"{path}/".startswith(test_folders)

    kept = {path: file for path, file in work.items() if not steers(path)}
    return overlaid(kept, overlaid({p: f for p, f in original.items() if steers(p)}, hidden))


def _modules(folder: Folder) -> set[str]:
    """What can be imported from a folder, or from its `src`."""
    paths = (path.removeprefix("src/") for path in folder if path.endswith(".py"))
    return {path.partition("/")[0].removesuffix(".py") for path in paths}


def _imports(tests: Folder) -> set[str]:
    """Among them are the modules that the agent has to create."""
    names = set()
    for path, file in tests.items():
        try:
            nodes = ast.walk(parse(file.data, path)) if path.endswith(".py") else ()
        except ValueError:
            continue  # a test's data
        for node in nodes:
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    beside = {
        posixpath.basename(path).removesuffix(".py") for path in tests if path.endswith(".py")
    }
    return {name.partition(".")[0] for name in names} - beside
