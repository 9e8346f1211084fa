"""Grade a workspace by tests that the agent never had."""

import ast
import asyncio
from collections.abc import Iterator
from contextlib import aclosing
from typing import Any, NamedTuple

from forkgym.envs.builtin.code import isolation
from forkgym.envs.builtin.code.examination import examine
from forkgym.envs.builtin.code.layout import Project, is_test_file
from forkgym.envs.builtin.code.statements import parse
from forkgym.envs.sandbox.base import Sandbox
from forkgym.envs.sandbox.files import Folder

_EXCUSES = ("skip", "skipif", "skipIf", "skipUnless", "xfail", "expectedFailure", "importorskip")


class Verdict(NamedTuple):
    """The result of running a task's hidden tests."""

    share: float
    """The share of the tests that passed."""
    failure: str
    """The first failure. It is empty only if every test passed and the run ended well."""
    collected: bool
    """Whether pytest came as far as running a test."""
    failed: dict[str, str]
    """Why each test that did not pass failed, by `file::function`."""
    obstacle: str
    """What a test tried to do that no isolated test can, if anything."""
    refused: str
    """The last operator that isolation did not leave to the agent's object, if any."""


def check_tests(hidden: Folder) -> None:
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


def _expected(hidden: Folder) -> set[tuple[str, str]]:
    """List each test's file and name from the source, which the agent's code cannot affect."""
    expected = set()
    for path in filter(is_test_file, hidden):
        module = parse(hidden[path].data, f"hidden/{path}")
        expected |= {(path, test) for test in _tests(module.body)}
    if not expected:
        raise ValueError("`hidden` holds no test: a function test_* in a file test_*.py")
    return expected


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


async def grade(sandbox: Sandbox, project: Project, work: Folder, *, isolated: bool) -> Verdict:
    """Run the hidden tests on the agent's folder.

    Args:
        sandbox: The sandbox to run them in.
        project: The task's folders.
        work: The folder as the agent left it.
        isolated: Whether the agent's code runs in a second sandbox, apart from pytest.
    """
    expected = _expected(project.hidden)
    job: dict[str, Any] = {"files": sorted({path for path, _ in expected}), "isolated": isolated}
    if isolated:
        tests = await asyncio.to_thread(isolation.tests_folder, project, work)
        job |= await asyncio.to_thread(isolation.instructions, project)
    else:
        tests = await asyncio.to_thread(project.with_tests, work)
        job["known"] = [*project.files, *project.hidden]
    obstacle = refused = ""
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
            elif "obstacle" in report and isolated:
                obstacle, refused = report["obstacle"], report["refused"]
            elif "ended" in report or "done" in report:
                if report.get("done") is True and report.get("collected") == len(results):
                    ending = ""
                else:
                    ending = str(report.get("ended") or report.get("said") or ending)
                break

    ran = {_file_and_name(name) for name in results}
    reasons = {_file_and_name(name): why for name, why in results.items() if why}
    not_passed = sorted(expected - (ran - reasons.keys()))
    failed = {"::".join(test): reasons.get(test, "it did not run") for test in not_passed}
    failures = [f"{name}: {why}" for name, why in results.items() if why]
    if ending:
        failures.append(ending)
    failures += [f"{name} did not run" for name in failed]
    first_failure = failures[0] if failures else ""
    share = (len(expected) - len(failed)) / len(expected)
    return Verdict(share, first_failure, collected, failed, obstacle, refused)


async def confirmed(sandbox: Sandbox, project: Project, work: Folder, isolated: Verdict) -> Verdict:
    """Keep only those passes of an isolated run that also pass in one process.

    Values are copied between the sandboxes, which would mend a bug such as `[[0] * n] * n`.
    """
    together = await grade(sandbox, project, work, isolated=False)
    failed = together.failed | isolated.failed
    share = 1 - len(failed) / len(_expected(project.hidden))
    failure = isolated.failure or together.failure
    return isolated._replace(share=share, failure=failure, failed=failed)


def _file_and_name(test_id: str) -> tuple[str, str]:
    """The file and the function in a pytest id, such as `file.py::Class::function[case]`."""
    file = test_id.partition("::")[0]
    without_case = test_id.partition("[")[0]
    return file, without_case.rpartition("::")[2]
