"""Rewrite test code, so that it treats the solution's proxies as it would the real objects."""

import ast
import symtable
from collections.abc import Iterator


class ForProxies(ast.NodeTransformer):
    """A rewrite that calls `_settle` after each statement, and `_type` in place of `type`."""

    def visit_Assert(self, node: ast.stmt) -> list[ast.stmt]:
        self.generic_visit(node)
        return [node, _statement("_settle()", node)]

    visit_Assign = visit_AugAssign = visit_AnnAssign = visit_Delete = visit_Assert
    visit_With = visit_Try = visit_Assert

    def visit_Expr(self, node: ast.Expr) -> ast.stmt:
        if not isinstance(node.value, ast.Constant):  # a docstring must stay one
            self.generic_visit(node)
            node.value = _call("_settle", node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.expr:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id == "type" and len(node.args) == 1:
            return _call("_type", node.args[0])
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.expr:
        self.generic_visit(node)
        if node.attr == "__class__" and isinstance(node.ctx, ast.Load):
            return _call("_type", node.value)
        return node


class ForProxiedModules(ForProxies):
    """A rewrite that also has `from module import *` fetch the names that the file lacks.

    The solution must not choose the names, or it could replace `sorted` or the tests themselves.
    """

    def __init__(self, source: str) -> None:
        table = symtable.symtable(source, "<test>", "exec")
        bound = {s.get_name() for s in table.get_symbols() if s.is_assigned() or s.is_imported()}
        self._lacking = sorted(set(_globals_used(table)) - bound)

    def visit_ImportFrom(self, node: ast.ImportFrom) -> list[ast.stmt]:
        if node.names[0].name != "*":
            return [node]
        module = "." * node.level + (node.module or "")
        return [node, _statement(f"_import_lacking({module!r}, {self._lacking!r})", node)]


def _globals_used(table: symtable.SymbolTable) -> Iterator[str]:
    for symbol in table.get_symbols():
        if symbol.is_global() and symbol.is_referenced():
            yield symbol.get_name()
    for child in table.get_children():
        yield from _globals_used(child)


def _statement(source: str, beside: ast.stmt) -> ast.stmt:
    return ast.copy_location(ast.parse(source).body[0], beside)


def _call(name: str, argument: ast.expr) -> ast.expr:
    function = ast.copy_location(ast.Name(name, ast.Load()), argument)
    return ast.copy_location(ast.Call(function, [argument], []), argument)
