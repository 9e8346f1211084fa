"""Grade a workspace by tests that the agent never had."""

import ast
import sys
from collections.abc import Iterator
from contextlib import aclosing
from pathlib import PurePosixPath

from forkgym.envs.code.examination import examine
from forkgym.envs.code.statements import parse
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.files import Folder, overlaid

_CONFIGURATION = {
    *("conftest.py", "pyproject.toml", "setup.cfg", "tox.ini"),
    *("pytest.ini", ".pytest.ini", "pytest.toml", ".pytest.toml"),
}
_LIBRARIES = sys.stdlib_module_names | {"pytest", "_pytest", "pluggy", "iniconfig", "pygments"}


def expected_tests(hidden: Folder) -> set[tuple[str, str]]:
    """Each test's file and name. Read from the source, where the agent's code has no say."""
    expected = set()
    for path, file in hidden.items():
        name = PurePosixPath(path).name
        if name.endswith("_test.py") or (name.startswith("test") and name.endswith(".py")):
            expected |= {(path, test) for test in _tests(parse(file.data, f"hidden/{path}").body)}
    if not expected:
        raise ValueError("`hidden` holds no test: a function test_* in a file test_*.py")
    return expected


def _tests(body: list[ast.stmt]) -> Iterator[str]:
    for node in body:
        if isinstance(node, ast.ClassDef) and (node.bases or node.name.startswith("Test")):
            yield from _tests(node.body)
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            is_fixture = any("fixture" in ast.unparse(mark) for mark in node.decorator_list)
            if node.name.startswith("test") and not is_fixture:
                yield node.name


async def grade(
    sandbox: Sandbox, work: Folder, original: Folder, hidden: Folder, *, isolated: bool
) -> tuple[float, str]:
    """The share of the tests that pass, and the first failure: empty only if all is well."""
    expected = expected_tests(hidden)
    files = sorted({path for path, _ in expected})
    if isolated:
        job = {"modules": sorted((_modules(original) | _imports(hidden)) - _modules(hidden))}
        tests, solution = hidden, work
    else:
        job = {}
        tests, solution = overlaid(_cleaned(work, original, files), hidden), None
    results: dict[str, str] = {}
    ending = "the tests did not finish"
    reports = examine(
        sandbox, "suite", job | {"files": files, "isolated": isolated}, tests, solution
    )
    async with aclosing(reports):
        async for report in reports:
            if "test" in report:
                name = str(report["test"])
                results[name] = results.get(name) or str(report.get("failure") or "")
            elif "ended" in report or "done" in report:
                whole = report.get("done") is True and report.get("collected") == len(results)
                ending = "" if whole else str(report.get("ended", ending))
                break

    def key(name: str) -> tuple[str, str]:
        return name.partition("::")[0], name.partition("[")[0].rpartition("::")[2]

    passed = expected & {*map(key, results)} - {key(name) for name, why in results.items() if why}
    failures = [f"{name}: {why}" for name, why in results.items() if why]
    failures += (
        [ending]
        if ending
        else [f"{path}::{name} did not run" for path, name in sorted(expected - passed)]
    )
    return len(passed) / len(expected), failures[0] if failures else ""


def _modules(folder: Folder) -> set[str]:
    """What can be imported from a folder, or from its `src`."""
    paths = (path.removeprefix("src/") for path in folder if path.endswith(".py"))
    return {path.partition("/")[0].removesuffix(".py") for path in paths}


def _imports(hidden: Folder) -> set[str]:
    """What the tests import beyond the libraries: modules that the agent may have to create."""
    names = set()
    for path, file in hidden.items():
        for node in ast.walk(parse(file.data, path)) if path.endswith(".py") else ():
            if isinstance(node, ast.Import):
                names |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
                names.add(node.module)
    beside = {PurePosixPath(path).stem for path in hidden}
    return {name.partition(".")[0] for name in names} - _LIBRARIES - beside


def _cleaned(work: Folder, original: Folder, test_files: list[str]) -> Folder:
    """The agent's folder, with all that steers pytest put back as the task had it."""
    homes = {PurePosixPath(path).parent for path in test_files}
    test_folders = {
        f for home in homes for f in (home, *home.parents) if f.name in ("test", "tests")
    }
    roots = {PurePosixPath(), PurePosixPath("src"), *homes}

    def steers(name: str) -> bool:
        path = PurePosixPath(name)
        tops = (path.relative_to(root).parts[0] for root in roots if root in path.parents)
        shadows = any(top.partition(".")[0] in _LIBRARIES for top in tops)
        return (
            path.name in _CONFIGURATION
            or not test_folders.isdisjoint([path, *path.parents])
            or any(part.endswith((".pyc", ".dist-info", ".egg-info")) for part in path.parts)
            or (shadows and name not in original)
        )

    kept = {name: file for name, file in work.items() if not steers(name)}
    return overlaid(kept, {name: file for name, file in original.items() if steers(name)})
