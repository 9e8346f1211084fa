"""Runs one cell of Python. The variables last between cells in a file of the working folder."""

import ast
import contextlib
import decimal
import functools
import importlib
import io
import os
import pickle
import random
import sys
import traceback
import types
from typing import Any

import cloudpickle

from .frames import SAVED

_STATE = os.path.abspath(".variables")
_MODULE = types.ModuleType("__main__")
_NAMES = vars(_MODULE)
_DATA = {
    int,
    float,
    bool,
    str,
    bytes,
    tuple,
    list,
    dict,
    set,
    frozenset,
    types.ModuleType,
    type(None),
}
_CACHED = type(functools.cache(int))


class _Saver(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        # Functions must go on seeing the live variables, and not a copy made at this save.
        self.globals_ref[id(_NAMES)] = _NAMES

    def persistent_id(self, value: object) -> tuple[str, str] | None:
        """Save a library's object, such as the generator behind `randint`, by name only."""
        return ("__main__", "__dict__") if value is _NAMES else _owners().get(id(value))

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, io.IOBase) and not isinstance(value, io.StringIO | io.BytesIO):
            raise pickle.PicklingError  # cloudpickle would turn it into something else
        if isinstance(value, _CACHED) and value.__module__ == "__main__":
            return functools.lru_cache(**value.cache_parameters()), (value.__wrapped__,)
        return super().reducer_override(value)


class _Loader(pickle.Unpickler):
    def persistent_load(self, key: Any) -> Any:
        return getattr(importlib.import_module(key[0]), key[1])


@functools.cache
def _owners() -> dict[int, tuple[str, str]]:
    """Map the id of each object that a library owns to its module and attribute name."""
    names = (name for name in sys.modules if not name.startswith(("__main__", "_guest", "sys")))
    # The code's own modules are run afresh on import, so their objects must be saved.
    home = os.path.dirname(_STATE) + "/"
    names = (n for n in names if not str(getattr(sys.modules[n], "__file__", "")).startswith(home))
    return {
        id(value): (name, key)
        for name in sorted(names, key=len, reverse=True)  # the shortest name wins
        for key, value in list(getattr(sys.modules[name], "__dict__", {}).items())
        if type(value) not in _DATA and type(value).__module__ != "__main__"
        if not (isinstance(value, type | types.FunctionType) and value.__module__ == "__main__")
    }


def _dumps(value: object) -> bytes:
    _Saver(file := io.BytesIO()).dump(value)
    _Loader(io.BytesIO(file.getvalue())).load()  # a bad value would lose all at the next load
    return file.getvalue()


def _save() -> None:
    """Write the variables and the interpreter's settings, without what cannot be pickled."""
    values = {name: value for name, value in _NAMES.items() if not name.startswith("__")}
    modules = {v.__name__ for v in values.values() if isinstance(v, types.ModuleType)}
    settings = {
        "modules": [name for name in sys.modules if name.rpartition(".")[0] in modules],
        "random": random.getstate(),
        "decimal": decimal.getcontext(),
        "recursion": sys.getrecursionlimit(),
        "digits": sys.get_int_max_str_digits(),
        "mpmath": "mpmath" in sys.modules and sys.modules["mpmath"].mp.prec,
        "numpy": "numpy.random" in sys.modules and sys.modules["numpy.random"].get_state(),
    }
    try:
        data = _dumps((settings, values))
    except Exception:
        for name, value in list(values.items()):
            try:
                _dumps(value)
            except Exception:
                del values[name]
                if not getattr(value, "closed", False):
                    print(
                        f"[{name} is a {type(value).__name__}, which is not kept for later calls]"
                    )
        data = _dumps((settings, values))
    with open(_STATE, "wb") as file:
        file.write(data)


def _restore() -> None:
    with open(_STATE, "rb") as file:
        settings, values = _Loader(file).load()
    _NAMES.update(values)
    for name in settings["modules"]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)
    random.setstate(settings["random"])
    decimal.setcontext(settings["decimal"])
    sys.setrecursionlimit(settings["recursion"])
    sys.set_int_max_str_digits(settings["digits"])
    if settings["mpmath"]:
        importlib.import_module("mpmath").mp.prec = settings["mpmath"]
    if settings["numpy"]:
        importlib.import_module("numpy.random").set_state(settings["numpy"])


def _run(source: str) -> None:
    """Run a cell, and print the value of a final expression, as a notebook does."""
    tree = ast.parse(source, "<code>")
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<code>", "exec"), _NAMES)
    if isinstance(last, ast.Expr):
        value = eval(compile(ast.Expression(last.value), "<code>", "eval"), _NAMES)
        if value is not None:
            print(repr(value))


def main() -> None:
    seed, _, source = sys.stdin.read().partition("\n")
    print(flush=True)  # tells forkgym that whatever follows is the code's doing
    os.dup2(1, 2)
    sys.stderr = sys.stdout
    sys.modules["__main__"] = _MODULE
    sys.path.append(os.getcwd())
    random.seed(seed)
    if "numpy" in source or "scipy" in source:
        with contextlib.suppress(ImportError):
            importlib.import_module("numpy.random").seed(int(seed) % 2**32)
    if os.path.exists(_STATE):
        try:
            _restore()
        except Exception as error:
            print(f"[the earlier variables were lost: {error!r}]")
    process = os.getpid()
    try:
        _run(source)
    except SystemExit:
        pass
    except BaseException as error:
        lines = [
            f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == "<code>"
        ]
        said = "".join(traceback.format_exception_only(error)).strip()
        print(said + (f" (line {lines[0]})" if lines else ""))
    status = 1
    try:
        if os.getpid() == process:
            _save()
            status = SAVED
    except Exception as error:
        print(f"[the variables could not be saved: {error!r}]")
    with contextlib.suppress(Exception):
        sys.stdout.flush()
    os._exit(status)  # without waiting for threads that the code left
