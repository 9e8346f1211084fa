"""Cut a problem's test code into single tests, and find the names that it needs."""

import ast
import builtins
import sys
import warnings
from collections.abc import Iterable, Iterator

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(source: str | bytes, what: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # such as "\d" in a regular expression
            return ast.parse(source)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"{what} is not valid Python: {error}") from None


def cut(source: str, entry_point: str) -> tuple[str, list[str]]:
    """The set-up, and the tests. A test ends with a statement that asserts something.

    The body of HumanEval's `check(candidate)` counts as top-level code.
    """
    setup: list[ast.stmt] = []
    steps: list[ast.stmt] = []
    body = parse(source, "the test code").body
    called = {*map(_called, body)}
    checks = {n.name for n in body if isinstance(n, ast.FunctionDef) and any(map(_asserts, n.body))}
    for node in body:
        name = node.name if isinstance(node, ast.FunctionDef) else ""
        if isinstance(node, ast.ClassDef) and "TestCase" in ast.unparse(node).partition("\n")[0]:
            raise ValueError("Code does not run unittest classes. Use asserts, or Workspace")
        if name == "check" and name not in called and entry_point:
            assert isinstance(node, ast.FunctionDef)
            steps += _check_body(node, entry_point)
        elif name.startswith("test") and name not in called and not node.args.args:  # type: ignore[attr-defined]
            steps += [node, _asserting(f"{name}()")]
        elif _called(node) in {"check", *checks}:
            steps.append(_asserting(ast.unparse(node)))
        else:
            (steps if steps or _asserts(node) else setup).append(node)
    tests: list[list[ast.stmt]] = [[]]
    for node in steps:
        tests[-1].append(node)
        if _asserts(node):
            tests.append([])
    if rest := tests.pop():
        if not tests:
            raise ValueError("the test code asserts nothing")
        tests[-1] += rest
    return _source(setup), [_source(test) for test in tests]


def _called(node: ast.stmt) -> str | None:
    """The function that the statement only calls."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        return getattr(node.value.func, "id", None)
    return None


def _check_body(check: ast.FunctionDef, entry_point: str) -> list[ast.stmt]:
    simple = len(check.args.args) == 1 and any(map(_asserts, check.body))
    if not simple or any(isinstance(n, ast.Return | ast.Nonlocal) for n in ast.walk(check)):
        return [check, _asserting(f"check({entry_point})")]
    for node in ast.walk(check):
        if isinstance(node, ast.Name) and node.id == check.args.args[0].arg:
            node.id = entry_point
    return [node for node in check.body if not _is_filler(node)]


def _asserting(call: str) -> ast.stmt:
    """A call of a function that holds the assertions."""
    return ast.parse(f"assert {call} is not False").body[0]


def _is_filler(node: ast.stmt) -> bool:
    value = node.test if isinstance(node, ast.Assert) else getattr(node, "value", None)
    return isinstance(node, ast.Assert | ast.Expr) and isinstance(value, ast.Constant)


def _asserts(node: ast.stmt) -> bool:
    return not isinstance(node, _DEFINITIONS) and any(
        isinstance(part, ast.Assert) and not isinstance(part.test, ast.Constant)
        for part in ast.walk(node)
    )


def _source(nodes: Iterable[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, nodes))


def needs(tests: str, reference: str) -> tuple[list[str], list[str]]:
    """The names that the tests take from the solution, and the modules they use unimported."""
    tree = parse(tests, "the test code")
    used = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    free = [name for name in dict.fromkeys(used) if name not in set(_bound(tree))]
    try:
        own = {n.name for n in parse(reference, "").body if isinstance(n, _DEFINITIONS)}
    except ValueError:
        own = set()
    dotted = {getattr(n.value, "id", "") for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
    modules = [name for name in free if name in (dotted & sys.stdlib_module_names) - own]
    names = [name for name in free if name in own or not hasattr(builtins, name)]
    return [name for name in names if name not in modules], modules


def _bound(tree: ast.Module) -> Iterator[str]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)) and node.name:
            yield node.name
