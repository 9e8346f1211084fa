"""Cut a problem's test code into single tests, and find the names that it needs."""

import ast
import builtins
import itertools
import sys
import typing
import warnings
from collections.abc import Collection, Iterable, Iterator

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
    body = [*_as_main(parse(source, "the test code").body)]
    called = {_callee(node) for top in body for node in ast.walk(top)}
    checks = {node.name for node in body if isinstance(node, ast.FunctionDef) and _may_fail(node)}
    steps: list[ast.stmt] = []
    for node in body:
        if (
            isinstance(node, ast.ImportFrom)
            and node.names[0].name == "*"
            and node.module != "typing"
        ):
            raise ValueError("the test code must name what it imports, not *")
        if not isinstance(node, _DEFINITIONS) or node.name in called:
            steps.append(node)
        elif node.name == "check" and isinstance(node, ast.FunctionDef):
            if not entry_point:
                raise ValueError("the tests are in check(candidate), so give entry_point")
            steps += _check_body(node, entry_point, checks)
        elif (
            node.name.lower().startswith("test")
            or "TestCase" in ast.unparse(node).partition("\n")[0]
        ):
            if not isinstance(node, ast.FunctionDef) or node.args.args or node.decorator_list:
                raise ValueError(f"{node.name} needs pytest or unittest. Use asserts, or Workspace")
            steps += [node, *ast.parse(f"{node.name}()").body]
        else:
            steps.append(node)
    ends = [index + 1 for index, node in enumerate(steps) if _asserts(node, checks)]
    if not ends:
        raise ValueError("the test code asserts nothing")
    # What only prepares the first test is not shown with it.
    start = next(i for i, node in enumerate(steps) if i + 1 == ends[0] or _uses(node, entry_point))
    bounds = [start, *ends[:-1], len(steps)]
    return _source(steps[:start]), [_source(steps[a:b]) for a, b in itertools.pairwise(bounds)]


def _as_main(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        is_main = isinstance(node, ast.If) and "'__main__'" in ast.unparse(node.test)
        yield from node.body if is_main else [node]  # type: ignore[attr-defined]


def _check_body(check: ast.FunctionDef, entry_point: str, checks: set[str]) -> list[ast.stmt]:
    leaves = any(isinstance(node, ast.Return | ast.Nonlocal) for node in ast.walk(check))
    if leaves or len(check.args.args) != 1 or not any(_asserts(n, checks) for n in check.body):
        checks.add("check")
        return [check, *ast.parse(f"check({entry_point})").body]
    for node in ast.walk(check):
        if isinstance(node, ast.Name) and node.id == check.args.args[0].arg:
            node.id = entry_point
    return [node for node in check.body if not _is_filler(node)]


def _callee(node: ast.AST) -> str:
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "id", None) or getattr(function, "attr", ""))


def _uses(node: ast.stmt, name: str) -> bool:
    parts = () if isinstance(node, _DEFINITIONS) else ast.walk(node)
    return any(isinstance(part, ast.Name) and part.id == name for part in parts)


def _is_filler(node: ast.AST) -> bool:
    """Such as `assert True`, or a docstring."""
    value = node.test if isinstance(node, ast.Assert) else getattr(node, "value", None)
    is_true = isinstance(value, ast.Constant) and bool(value.value)
    return is_true and isinstance(node, ast.Assert | ast.Expr)


def _may_fail(node: ast.stmt, checks: Collection[str] = ()) -> bool:
    return any(
        (isinstance(part, ast.Assert | ast.Raise) and not _is_filler(part))
        or _callee(part).startswith("assert")
        or _callee(part) in checks
        for part in ast.walk(node)
    )


def _asserts(node: ast.stmt, checks: Collection[str]) -> bool:
    return not isinstance(node, _DEFINITIONS) and _may_fail(node, checks)


def _source(nodes: Iterable[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, nodes))


def needs(tests: str, reference: str) -> tuple[list[str], list[str]]:
    """The names that the tests take from the solution, and the modules they use unimported."""
    tree = parse(tests, "the test code")
    used = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    bound = set(_bound(tree))
    bound |= set(typing.__all__) if "*" in bound else set()
    free = [name for name in dict.fromkeys(used) if name not in bound]
    try:
        own = {n.name for n in parse(reference, "").body if isinstance(n, _DEFINITIONS)}
    except ValueError:
        own = set()
    dotted = {getattr(n.value, "id", "") for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
    modules = [name for name in free if name in (dotted & sys.stdlib_module_names) - own]
    names = [name for name in free if name in own or not hasattr(builtins, name)]
    return [name for name in names if name not in modules], modules


def defined(source: str) -> set[str]:
    """The functions and classes that it defines or imports at its top level."""
    body = parse(source, "the test code").body
    imported = (a for n in body if isinstance(n, ast.Import | ast.ImportFrom) for a in n.names)
    return {n.name for n in body if isinstance(n, _DEFINITIONS)} | {
        a.asname or a.name for a in imported
    }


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
