"""Runs a workspace's hidden tests with pytest, and reports each one's result."""

import ast
import builtins
import contextlib
import importlib.machinery
import importlib.util
import io
import os
import shutil
import sys
import types
from typing import Any

import pytest

from .plain import Channel
from .remote import Raised, Remote, Settling, Solution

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


class _Importer:
    """An import hook that replaces the workspace's modules by proxies to the solution's sandbox."""

    def __init__(self, solution: Solution, names: list[str]) -> None:
        self.solution, self.names = solution, names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        place = name.replace(".", "/")
        in_test_package = any(part in ("test", "tests") for part in name.split("."))
        is_tests = os.path.isfile(f"{place}.py") or in_test_package
        if name.partition(".")[0] in self.names and not is_tests:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: types.ModuleType) -> None:
        remote = self.solution.ask("import", module.__name__)
        if not isinstance(remote, Remote):
            raise Raised(f"{module.__name__} is not a module")
        vars(module)["__getattr__"] = remote.__getattr__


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


def _rewrite(path: str, change: ast.NodeTransformer) -> None:
    with open(path, "rb") as file:
        tree = ast.parse(file.read())
    names = {getattr(node, "id", None) or getattr(node, "attr", None) for node in ast.walk(tree)}
    if isinstance(change, _Guard) and "ANY" in names:  # `mock.ANY` equals everything on purpose
        return
    with open(path, "w", encoding="utf-8") as rewritten:
        rewritten.write(ast.unparse(change.visit(tree)))


def main() -> None:
    channel = Channel()
    job = channel.exchange(ready=True)
    os.dup2(1, 2)
    solution = Solution(channel)
    vars(builtins).update(_discerning=_discerning, _settle=solution.settle)
    if job["isolated"]:
        modules = job["modules"] + [name for name in job["imports"] if not _is_library(name)]
        sys.meta_path.insert(0, _Importer(solution, modules))
    else:
        _remove_shadows(job["files"], job["known"])
    for path in job["files"]:
        _rewrite(path, Settling() if job["isolated"] else _Guard())
    # The workspace joins the path only after pytest was imported from where the agent cannot write.
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    reporter = _Reporter(channel)
    options = ["-p", "no:cacheprovider", "--rootdir=.", "--tb=line", "--assert=plain"]
    with contextlib.redirect_stderr(io.StringIO()) as said:
        status = pytest.main([*options, *(f"./{path}" for path in job["files"])], [reporter])
    channel.exchange(done=status == 0, collected=reporter.collected, said=said.getvalue()[-400:])
