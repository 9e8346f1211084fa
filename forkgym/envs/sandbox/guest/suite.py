"""Runs a workspace's hidden tests with pytest, and reports each one's result."""

import ast
import builtins
import contextlib
import importlib.util
import io
import os
import shutil
import sys
from typing import Any

import pytest

from .importing import Importer
from .plain import Channel
from .remote import Solution
from .rewriting import ForProxiedModules

_EQUALITIES = ("assertEqual", "assertAlmostEqual", "assertListEqual", "assertDictEqual")


class _Reporter:
    """A pytest plugin that sends each test's result to forkgym."""

    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.collected = 0

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.collected = len(session.items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.channel.exchange(test=report.nodeid, failure=_failure_text(report))

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A skipped test is a failed one, since the code under test can ask for the skip.
        if not report.passed or report.when == "call":
            failure = None if report.passed else _failure_text(report)
            self.channel.exchange(test=report.nodeid, failure=failure)


def _failure_text(report: pytest.CollectReport | pytest.TestReport) -> str:
    return report.longreprtext[-300:] or "failed"


class _Guard(ast.NodeTransformer):
    """A rewrite that passes both sides of the tests' equalities through `_discerning`."""

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if all(isinstance(operator, ast.Eq | ast.In) for operator in node.ops):
            node.left, *node.comparators = map(self._wrapped, [node.left, *node.comparators])
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        if getattr(node.func, "attr", "") in _EQUALITIES:
            node.args = [a if isinstance(a, ast.Starred) else self._wrapped(a) for a in node.args]
        return node

    def _wrapped(self, node: ast.expr) -> ast.expr:
        return ast.Call(ast.Name("_discerning", ast.Load()), [node], [])


def _discerning(value: Any) -> Any:
    """Return the value, but fail the test if it is or holds an object that equals everything."""
    parts, seen = [value], set()
    for part in parts:
        if id(part) in seen or type(part) in (int, float, str, bool, bytes):
            continue
        seen.add(id(part))
        if isinstance(part, dict | list | tuple | set | frozenset):
            parts += [*part, *part.values()] if isinstance(part, dict) else part
        try:
            pretends = bool(part == object())
        except Exception:
            pretends = False
        assert not pretends, "a value that is equal to everything"
    return value


def _is_library(name: str) -> bool:
    """Whether a name is a library's. This works only before the workspace is on `sys.path`."""
    return name in sys.modules or (name.isidentifier() and bool(importlib.util.find_spec(name)))


def _remove_shadows(test_files: list[str], known: list[str]) -> None:
    """Delete what the agent added that would be imported in place of a library, or as a plugin."""
    roots = {"", "src"}
    for root in map(os.path.dirname, test_files):
        while root and os.path.exists(f"{root}/__init__.py"):
            root = os.path.dirname(root)
        roots.add(root)
    for root in filter(lambda root: os.path.isdir(root or "."), roots):
        for name in os.listdir(root or "."):
            path = os.path.join(root, name)
            is_metadata = name.lower().endswith(("-info", ".egg"))
            suspect = is_metadata or _is_library(name.partition(".")[0])
            if suspect and not any(f"{each}/".startswith(f"{path}/") for each in known):
                if os.path.isdir(path) and not os.path.islink(path):
                    shutil.rmtree(path)
                else:
                    os.remove(path)


def _read(path: str) -> ast.Module:
    with open(path, "rb") as file:
        return ast.parse(file.read())


def _write(path: str, tree: ast.Module) -> None:
    with open(path, "w", encoding="utf-8") as file:
        file.write(ast.unparse(tree))


def _prepare_together(job: dict[str, Any]) -> None:
    """Guard the tests as far as is possible with the agent's code in their process."""
    vars(builtins).update(_discerning=_discerning)
    _remove_shadows(job["files"], job["known"])
    for path in job["files"]:
        tree = _read(path)
        names = {getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(tree)}
        if "ANY" not in names:  # `mock.ANY` equals everything on purpose
            _write(path, _Guard().visit(tree))


def _prepare_isolated(job: dict[str, Any], solution: Solution) -> list[str]:
    """Turn the tests' use of the agent's code into requests, and return options for pytest."""
    modules = job["modules"] + [name for name in job["imports"] if not _is_library(name)]
    importer = Importer(solution, modules, job["defined"])
    sys.meta_path.insert(0, importer)
    vars(builtins).update(_settle=solution.settle, _type=solution.type_of)
    vars(builtins).update(_import_lacking=importer.import_lacking)
    for path in job["test_code"]:
        tree = _read(path)
        _write(path, ForProxiedModules(ast.unparse(tree)).visit(tree))

    # pytest names `tmp_path` after the test's case, which may hold the expected value.
    make_folder = pytest.TempPathFactory.mktemp

    def make_nameless_folder(factory: Any, basename: str, numbered: bool = True) -> Any:
        return make_folder(factory, "test" if basename.startswith("test") else basename, numbered)

    pytest.TempPathFactory.mktemp = make_nameless_folder  # type: ignore[method-assign, assignment]
    # The shared folder is read at every call, so it should hold only the current test's files.
    folder = os.path.join(solution.surroundings.temporary, "pytest")
    return [f"--basetemp={folder}", "-o", "tmp_path_retention_policy=failed"]


def main() -> None:
    channel = Channel()
    job = channel.exchange(ready=True)
    os.dup2(1, 2)
    options = ["-p", "no:cacheprovider", "--rootdir=.", "--tb=line", "--assert=plain"]
    solution = Solution(channel, job["classes"], job["new_classes"]) if job["isolated"] else None
    if solution:
        options += _prepare_isolated(job, solution)
    else:
        _prepare_together(job)
    # The workspace joins the path only after pytest was imported from where the agent cannot write.
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    reporter = _Reporter(channel)
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = pytest.main([*options, *(f"./{path}" for path in job["files"])], [reporter])
    if solution:
        channel.exchange(obstacle=solution.obstacle, refused=solution.operators.refused)
    channel.exchange(done=status == 0, collected=reporter.collected, said=said.getvalue()[-400:])
