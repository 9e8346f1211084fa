"""Cut a problem's test code into single tests, and find the names that it needs."""

import ast
import builtins
import itertools
import re
import sys
import typing
import warnings
from collections.abc import Collection, Iterable, Iterator

_IS_MAIN = re.compile("__name__ == '__main__'|'__main__' == __name__")
_IS_NOT_MAIN = re.compile("__name__ != '__main__'|'__main__' != __name__")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def parse(source: str | bytes, what: str) -> ast.Module:
    """Parse Python without warnings. If it is not valid, raise a `ValueError` that names `what`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as "\d" in a regular expression
            return ast.parse(source)
    except (SyntaxError, RecursionError) as error:
        raise ValueError(f"{what} is not valid Python: {error}") from None


def cut(source: str, entry_point: str) -> tuple[str, list[str]]:
    """Split test code into its set-up and its tests. A test ends with a statement that asserts.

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
        elif _is_framework_test(node):
            if not isinstance(node, ast.FunctionDef) or node.args.args or node.decorator_list:
                raise ValueError(f"{node.name} needs pytest or unittest. Use asserts, or Workspace")
            steps += [node, *ast.parse(f"{node.name}()").body]
        else:
            steps.append(node)
    ends = [index + 1 for index, node in enumerate(steps) if _asserts(node, checks)]
    if not ends:
        raise ValueError("the test code asserts nothing")
    # The set-up ends at the first use of the entry point, or else at the first assertion, so that
    # what only prepares the first test is not shown with it.
    first_assertion = ends[0] - 1
    uses = (index for index in range(first_assertion) if _uses(steps[index], entry_point))
    start = next(uses, first_assertion)
    bounds = [start, *ends[:-1], len(steps)]
    return _source(steps[:start]), [_source(steps[a:b]) for a, b in itertools.pairwise(bounds)]


def _is_framework_test(node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> bool:
    """Whether a definition looks like a test for pytest or unittest."""
    if node.name.lower().startswith("test"):
        return True
    first_line = ast.unparse(node).partition("\n")[0]
    return "TestCase" in first_line


def _as_main(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the statements, with the body of `if __name__ == "__main__"` at the top level."""
    for node in body:
        if isinstance(node, ast.If) and _IS_MAIN.search(ast.unparse(node.test)):
            yield from node.body
        elif isinstance(node, ast.If) and _IS_NOT_MAIN.fullmatch(ast.unparse(node.test)):
            yield from node.orelse
        else:
            yield node


def _check_body(check: ast.FunctionDef, entry_point: str, checks: set[str]) -> list[ast.stmt]:
    """Turn the body of `check(candidate)` into top-level statements about the entry point.

    If that is not possible, the function stays whole, is called once, and is added to `checks`.
    """
    needs_function = any(isinstance(node, ast.Return | ast.Nonlocal) for node in ast.walk(check))
    has_assertion = any(_asserts(node, checks) for node in check.body)
    if needs_function or len(check.args.args) != 1 or not has_assertion:
        checks.add("check")
        return [check, *ast.parse(f"check({entry_point})").body]
    candidate = check.args.args[0].arg
    for node in ast.walk(check):
        if isinstance(node, ast.Name) and node.id == candidate:
            node.id = entry_point
    return [node for node in check.body if not _is_filler(node)]


def _callee(node: ast.AST) -> str:
    """The name of the function or method that a node calls, or an empty text."""
    function = node.func if isinstance(node, ast.Call) else None
    return str(getattr(function, "id", None) or getattr(function, "attr", ""))


def _uses(node: ast.stmt, name: str) -> bool:
    """Whether a statement, other than a definition, mentions this name."""
    if isinstance(node, _DEFINITIONS):
        return False
    return any(isinstance(part, ast.Name) and part.id == name for part in ast.walk(node))


def _is_filler(node: ast.AST) -> bool:
    """Whether a node is a statement with no effect, such as `assert True` or a docstring."""
    if not isinstance(node, ast.Assert | ast.Expr):
        return False
    value = node.test if isinstance(node, ast.Assert) else node.value
    return isinstance(value, ast.Constant) and bool(value.value)


def _may_fail(node: ast.stmt, checks: Collection[str] = ()) -> bool:
    """Whether a statement holds an assert, a raise, or a call of `assert*` or one of `checks`."""
    return any(
        (isinstance(part, ast.Assert | ast.Raise) and not _is_filler(part))
        or _callee(part).startswith("assert")
        or _callee(part) in checks
        for part in ast.walk(node)
    )


def _asserts(node: ast.stmt, checks: Collection[str]) -> bool:
    """Whether running a statement checks something, which a definition alone does not."""
    return not isinstance(node, _DEFINITIONS) and _may_fail(node, checks)


def _source(nodes: Iterable[ast.stmt]) -> str:
    return "\n".join(map(ast.unparse, nodes))


def needs(tests: str, reference: str) -> tuple[list[str], list[str]]:
    """The names that the tests take from the solution, and the modules they use unimported."""
    tree = parse(tests, "the test code")
    used = [n.id for n in ast.walk(tree) if isinstance(n, ast.Name) and isinstance(n.ctx, ast.Load)]
    bound = set(_bound(tree))
    if "*" in bound:  # `cut` allows a star import only from typing
        bound |= set(typing.__all__)
    free = [name for name in dict.fromkeys(used) if name not in bound]
    try:
        in_reference = {n.name for n in parse(reference, "").body if isinstance(n, _DEFINITIONS)}
    except ValueError:
        in_reference = set()
    dotted = {getattr(n.value, "id", "") for n in ast.walk(tree) if isinstance(n, ast.Attribute)}
    standard_modules = (dotted & sys.stdlib_module_names) - in_reference
    modules = [name for name in free if name in standard_modules]
    names = [name for name in free if name in in_reference or not hasattr(builtins, name)]
    return [name for name in names if name not in modules], modules


def defined(source: str) -> set[str]:
    """The names of the functions, classes and imports at the top level of some test code."""
    names: set[str] = set()
    for node in parse(source, "the test code").body:
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.Import | ast.ImportFrom):
            names.update(alias.asname or alias.name for alias in node.names)
    return names


def defined_by(keyword: str, source: str) -> set[str]:
    """The names that follow `class` or `def` at the top level of code, even if it is not valid."""
    return set(re.findall(rf"^{keyword} +(\w+)", source, re.MULTILINE))


def _bound(tree: ast.Module) -> Iterator[str]:
    """Yield the names that the code binds, in any scope."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            yield node.id
        elif isinstance(node, ast.alias):
            yield node.asname or node.name.partition(".")[0]
        elif isinstance(node, ast.arg):
            yield node.arg
        elif isinstance(node, (*_DEFINITIONS, ast.ExceptHandler)) and node.name:
            yield node.name
