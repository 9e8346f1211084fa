"""What a function in memory is made of: its source or bytecode, and the names that it uses."""

import ast
import dis
import functools
import linecache
from collections.abc import Iterator
from pathlib import Path
from types import CodeType

from forkgym.core import imports
from forkgym.core.task import digest

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
_MUTATORS = "add append appendleft clear discard extend insert pop remove setdefault update".split()


def definition_of(code: CodeType) -> Definition | None:
    """The syntax tree of a function, or None if Python has not kept its source."""
    found = []
    for node in _definitions("".join(linecache.getlines(code.co_filename))):
        first_line = min(each.lineno for each in (node, *getattr(node, "decorator_list", ())))
        if (getattr(node, "name", "<lambda>"), first_line) == (code.co_name, code.co_firstlineno):
            found.append(node)
    return found[0] if len(found) == 1 else None


@functools.lru_cache(64)
def _definitions(source: str) -> list[Definition]:
    try:
        return [node for node in ast.walk(ast.parse(source)) if isinstance(node, Definition)]
    except (SyntaxError, ValueError):
        return []


def bytecode_hash(code: CodeType) -> str:
    """A hash of what a function does, which does not depend on its place in a file."""
    constants = []
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            constants.append(bytecode_hash(constant))
        elif isinstance(constant, frozenset):  # whose order differs between processes
            constants.append(repr(sorted(map(repr, constant))))
        else:
            constants.append(repr(constant))
    names = (code.co_name, code.co_names, code.co_varnames, code.co_freevars)
    return digest(code.co_code, code.co_exceptiontable, names, constants)


def is_in_file(code: CodeType, file: Path) -> bool:
    """Whether a file, as it is now, compiles to this function among others."""
    return bytecode_hash(code) in _compiled(imports.read(file))


@functools.lru_cache(256)
def _compiled(source: bytes) -> set[str]:
    try:
        module = compile(source, "<source>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return set()
    return {bytecode_hash(code) for code in nested(module)}


def nested(code: CodeType) -> Iterator[CodeType]:
    """Yield a function's code, and that of all the functions inside it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested(constant)


def globals_read(code: CodeType) -> set[str]:
    """The names of the global variables that a function reads."""
    return {step.argval for step in _steps(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}


def modules_imported(code: CodeType) -> Iterator[str]:
    """Yield the dotted names that a function imports."""
    module = ""
    for step in _steps(code):
        if step.opname == "IMPORT_NAME":
            module = step.argval
            yield module
        elif step.opname == "IMPORT_FROM":
            yield f"{module}.{step.argval}"


def _steps(code: CodeType) -> Iterator[dis.Instruction]:
    for each in nested(code):
        yield from dis.get_instructions(each)


def names_changed(definition: Definition, code: CodeType) -> set[str]:
    """The variables outside a function that it changes, such as `cache` or `self.calls`."""
    names: set[str] = set()
    for node in ast.walk(definition):
        match node:
            case ast.Global() | ast.Nonlocal():
                names.update(node.names)
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                names.add(_container(node))
            case ast.AugAssign(target=ast.Attribute() as target):
                names.add(ast.unparse(target))
            case ast.Call(func=ast.Attribute() as method) if method.attr in _MUTATORS:
                names.add(_container(method.value))
    for each in nested(code):
        names -= {*each.co_varnames, *each.co_cellvars}
    return names


def _container(node: ast.expr) -> str:
    while isinstance(node, ast.Subscript):
        node = node.value
    return ast.unparse(node)


def keys_read(definition: Definition, name: str, *, of_dict: bool) -> list[object] | None:
    """The keys or attributes that a function reads of a variable, or None if it uses all of it."""
    uses = 0
    keys: list[object] = []
    for node in ast.walk(definition):
        match node:
            case ast.Name() if node.id == name:
                uses += 1
            case ast.Subscript(ast.Name(used), ast.Constant(key)) if used == name and of_dict:
                keys.append(key)
            case ast.Attribute(ast.Name(used), attribute) if used == name and not of_dict:
                keys.append(attribute)
    return keys if len(keys) == uses else None
