"""Runs a workspace's hidden tests with pytest, and reports each one's result."""

import ast
import builtins
import importlib.machinery
import os
import sys
import types
from typing import Any

import pytest

from .plain import Channel
from .remote import Raised, Remote, Solution

_EQUALITIES = ("assertEqual", "assertAlmostEqual", "assertListEqual", "assertDictEqual")


class _Reporter:
    def __init__(self, channel: Channel) -> None:
        self.channel = channel
        self.collected = 0

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self.collected = len(session.items)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self.channel.send(test=report.nodeid, failure=report.longreprtext[-300:] or "failed")

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        # A skipped test is a failed one, since the code under test can ask for the skip.
        if not report.passed or report.when == "call":
            failure = None if report.passed else report.longreprtext[-300:] or "failed"
            self.channel.send(test=report.nodeid, failure=failure)


class _Importer:
    """Makes the workspace's modules stand for those in the solution's sandbox."""

    def __init__(self, solution: Solution, names: list[str]) -> None:
        self.solution, self.names = solution, names

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name.partition(".")[0] in self.names:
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
    """Passes both sides of the tests' equalities through `_discerning`."""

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
    """Refuses a value that is, or holds, one that claims to equal whatever it is shown."""
    parts, seen = [value], set()
    for part in parts:
        if id(part) in seen or type(part) in (int, float, str, bool, bytes):
            continue
        seen.add(id(part))
        if isinstance(part, dict | list | tuple | set | frozenset):
            parts += [*part, *part.values()] if isinstance(part, dict) else part
        try:
            pretends = (part == object()) is True
        except Exception:
            pretends = False
        assert not pretends, "a value that is equal to everything"
    return value


def main() -> None:
    channel = Channel()
    job = channel.receive()
    channel.send(ready=True)
    os.dup2(1, 2)
    # Only now, when pytest has been imported from where the agent cannot write.
    sys.path[:0] = [os.getcwd(), os.path.abspath("src")]
    if job["isolated"]:
        sys.meta_path.insert(0, _Importer(Solution(channel), job["modules"]))
    else:
        vars(builtins)["_discerning"] = _discerning
        for path in job["files"]:
            with open(path, "rb") as file:
                source = file.read()
            if b"ANY" not in source:  # `mock.ANY` is such a value on purpose
                with open(path, "w", encoding="utf-8") as rewritten:
                    rewritten.write(ast.unparse(_Guard().visit(ast.parse(source))))
    reporter = _Reporter(channel)
    options = ["-p", "no:cacheprovider", "--rootdir=.", "--tb=line", "--assert=plain"]
    status = pytest.main([*options, *(f"./{path}" for path in job["files"])], [reporter])
    channel.send(done=status == 0, collected=reporter.collected)
