"""What a release promises, one fact a line. `python -m tests.promised` adds what is new."""

import dataclasses
import importlib
import inspect
import re
from pathlib import Path

import typer
from pydantic import BaseModel

from forkgym.algos.parts import NAMES, PARTS, SHAPERS
from forkgym.algos.recipes import RECIPES
from forkgym.envs.registry import registered
from forkgym.envs.wrappers.named import WRAPPERS
from forkgym.harness.cli.main import app
from forkgym.harness.config.schema import EvalConfig, Member, TrainConfig

HOME = Path(__file__).parent
ROOT = HOME.parents[1]
PACKAGES = ("forkgym", "forkgym.core", "forkgym.envs", "forkgym.agents", "forkgym.algos")


def api():
    """Only the public names that the manual and its examples show are promised."""
    pages = [ROOT / "README.md", *ROOT.glob("docs/**/*.md"), *ROOT.glob("examples/**/*.py")]
    shown = {word for page in pages for word in re.findall(r"\w+", page.read_text())}
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in shown.intersection(module.__all__):
            yield from _object(f"{package}.{name}", getattr(module, name))


def flags():
    for name, command in typer.main.get_command(app).commands.items():
        for each in command.params:
            is_flag = each.opts[0].startswith("-")
            word = " ".join(each.opts) if is_flag else f"argument {each.metavar}"
            yield f"{name} {word}: {'required' if each.required else each.default}"


def settings():
    for name, model in {"train": TrainConfig, "eval": EvalConfig, "mix": Member}.items():
        yield from _fields(name, model)
    for kind, known in (PARTS | {"shaping": SHAPERS}).items():
        for name, model in known.items():
            yield f"{kind} {name}"
            # Stored configs hold these keys. A method's defaults are not promised.
            yield from (f"{kind} {name}.{key}" for key in model.model_fields)
    for name, recipe in RECIPES.items():
        parts = [NAMES[type(part)] for kind, part in recipe.items() if kind != "shaping"]
        yield f"algo {name}: {' '.join(parts + recipe['shaping'])}"
    yield from (f"wrapper {name}: {kind.__name__}" for name, kind in WRAPPERS.items())
    ours = (id for id in registered if id.startswith("forkgym/"))
    yield from (f"env {id}: {registered[id].__name__}" for id in ours)


def _fields(prefix, model):
    for name, field in model.model_fields.items():
        if inspect.isclass(field.annotation) and issubclass(field.annotation, BaseModel):
            yield from _fields(f"{prefix}.{name}", field.annotation)
        else:
            default = field.get_default(call_default_factory=True)
            yield f"{prefix}.{name}: {'required' if field.is_required() else _shown(default)}"


def _object(name, value):
    yield name
    if not inspect.isclass(value):
        yield from _parameters(name, value)
        return
    if issubclass(value, BaseModel):
        yield from () if value in NAMES else _fields(name, value)  # a part's are settings
        return
    if inspect.isfunction(value.__init__) and not getattr(value, "_is_protocol", False):
        yield from _parameters(name, value.__init__)
    if issubclass(value, Exception):
        yield from (f"{name} is a {base.__name__}" for base in value.__mro__[1:-3])
    if name.startswith("forkgym.envs.") and hasattr(value, "step"):
        return  # a built-in environment is promised by its arguments, and by being an `Env`
    fields = {f.name for f in dataclasses.fields(value)} if dataclasses.is_dataclass(value) else ()
    for member, own in vars(value).items():
        if not member.startswith("_") or member == "__call__":
            if callable(own := getattr(own, "__func__", own)):
                yield from _object(f"{name}.{member}", own)
            elif member not in fields:
                yield f"{name}.{member}"


def _parameters(name, function):
    """A new one without a default changes the line of those that are required."""
    given = [
        p for p in inspect.signature(function).parameters.values() if p.name not in ("self", "cls")
    ]
    for place, p in enumerate(given):
        where = f"at {place}" if p.kind <= p.POSITIONAL_OR_KEYWORD else p.kind.description
        yield f"{name}({p.name}) {where}" + f" = {_shown(p.default)}" * (p.default is not p.empty)
    fixed = (p for p in given if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD))
    yield f"{name} requires ({', '.join(p.name for p in fixed if p.default is p.empty)})"


def _shown(value):
    return re.sub(" at 0x\\w+", "", repr(value))[:60].strip()


def pinned(describe):
    return set((HOME / f"{describe.__name__}.txt").read_text().splitlines())


DESCRIPTIONS = (api, flags, settings)
