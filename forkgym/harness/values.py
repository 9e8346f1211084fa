"""Settings as plain values: read from a file or from flags, and merged, before any check."""

import os
import re
import shlex
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from forkgym.algos.parts import NAMES, PARTS
from forkgym.core.errors import UsageError
from forkgym.envs.data.rows import is_hub
from forkgym.envs.data.text import decode_text

Values = dict[str, Any]
File = str | os.PathLike[str]

OBJECT = "<python> "
"""Marks a setting that was a Python object, which a config file can only describe."""
NONE = "<none>"
"""Stands for None, which TOML lacks."""
_FILE_ARGUMENTS = {"chromium", "corpus", "data", "folder", "retriever", "sandbox", "scorer", "user"}


def read_config(file: File) -> Values:
    """A TOML file's settings, with its paths made relative to the file."""
    path = Path(file).expanduser()
    try:
        values = tomllib.loads(decode_text(path.read_bytes(), path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    values.pop("record", None)
    return _anchored(with_nones(values), path.parent)


def parse_assignments(assignments: Iterable[str]) -> Values:
    """`section.key=value` pairs. A value is read as TOML if it can be, and else is text."""
    values: Values = {}
    for assignment in assignments:
        key, equals, text = assignment.partition("=")
        if not equals or not all(names := key.strip().split(".")):
            raise UsageError(f"--set takes KEY=VALUE, as in learner.lr=1e-4, not {assignment!r}.")
        try:
            (value,) = tomllib.loads(f"value = {text}").values()
        except (ValueError, RecursionError):
            # As text, "False" would count as true in a template or an environment.
            value = {"true": True, "false": False}.get(text.strip().lower(), text)
        for name in reversed(names):
            value = {name: value}
        if "shaping" in value:  # so that a name adds to those before it
            value = {"shaping": _by_label(value["shaping"])}
        values = merged(values, with_nones(value))
    return values


def with_nones(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: with_nones(item) for key, item in value.items()}
    if isinstance(value, list):
        return [with_nones(item) for item in value]
    return None if value == NONE else value


def gathered(stored: Values, given: Mapping[str, Any]) -> tuple[Values, Values]:
    plain: Values = {}
    objects: Values = {}
    for key, value in given.items():
        if isinstance(value, os.PathLike):
            plain[key] = os.fspath(value)
        elif key in PARTS and callable(value):
            value = value() if isinstance(value, type) else value
            objects[key], plain[key] = value, {"name": object_name(value)}
        elif key == "shaping" and value is not None:
            plain[key] = _by_label(value)
            for label, own in plain[key].items():
                if is_shaper(own := own() if isinstance(own, type) else own):
                    objects[f"{key}.{label}"], plain[key][label] = own, {"name": object_name(own)}
        elif isinstance(value, BaseModel):
            plain[key] = value.model_dump(exclude_unset=True)
        elif (key == "agent" and callable(value)) or (
            key in ("env", "model", "data", "eval_data") and not isinstance(value, str | None)
        ):
            objects[key], plain[key] = value, object_name(value)
        elif value is not None:
            plain[key] = value
    unset = {key for key, value in plain.items() if isinstance(value, str) and value == NONE}
    stored, plain = ({k: v for k, v in each.items() if k not in unset} for each in (stored, plain))
    values = merged(stored, _anchored(plain, Path()))
    shapers = {f"shaping.{label}": own for label, own in values.get("shaping", {}).items()}
    for key, value in (values | shapers).items():
        is_part = key in PARTS or key in shapers
        name = value.get("name") if is_part and isinstance(value, dict) else value
        if isinstance(name, str) and name.startswith(OBJECT) and key not in objects:
            raise UsageError(f"{key} was the Python object {name[len(OBJECT) :]}. Give it again.")
    return values, objects


def is_shaper(value: object) -> bool:
    return callable(value) or hasattr(value, "pay") or hasattr(value, "mix")


def _by_label(shaping: Any) -> Values:
    """A name, an object, a table with a `name`, or a list of those, is short for their tables."""
    if isinstance(shaping, Mapping) and not isinstance(shaping.get("name"), str):
        # As an empty table, `true` keeps the settings that it is merged with.
        return {label: {} if own is True else own for label, own in shaping.items()}
    found = {}
    for each in shaping if isinstance(shaping, list | tuple) else [shaping]:
        name = each.get("name") if isinstance(each, Mapping) else each
        if is_shaper(each):
            kind = each if hasattr(each, "__name__") else type(each)
            name = NAMES.get(kind, kind.__name__)
        if not isinstance(name, str):
            raise UsageError(f"shaping takes the names of shapers, or their tables, not {each!r}.")
        if (label := name.rpartition(":")[2]) in found:
            raise UsageError(f"The shaper {label!r} is given twice.")
        found[label] = ({"name": each} if ":" in each else {}) if isinstance(each, str) else each
    return found


def object_name(value: Any) -> str:
    """What a config file holds in place of a Python object."""
    return f"{OBJECT}{getattr(value, '__qualname__', type(value).__qualname__)}"


def merged(under: Mapping[str, Any], over: Mapping[str, Any]) -> Values:
    result = dict(under)
    for key, value in over.items():
        below = result.get(key)
        if isinstance(value, Mapping) and isinstance(below, Mapping):
            other_part = (
                key in PARTS
                and "name" in below
                and value.get("name", below["name"]) != below["name"]
            )
            value = value if other_part else merged(below, value)
        result[key] = value
    return result


def leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from leaves(value, f"{prefix}{key}.")
        elif isinstance(value, list) and value and all(isinstance(v, Mapping) for v in value):
            yield from leaves({str(n): item for n, item in enumerate(value)}, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _names_function(agent: str) -> bool:
    return agent.startswith(OBJECT) or bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", agent))


def _anchored(values: Values, home: Path) -> Values:
    """Paths become absolute, so that a stored config means the same from any folder."""

    def path(value: Any) -> Any:
        if not isinstance(value, str) or not value or value.startswith(OBJECT) or is_hub(value):
            return value
        return os.path.abspath(home / os.path.expanduser(value))

    def source(value: Any) -> Any:
        file, colon, name = value.rpartition(":") if isinstance(value, str) else ("", "", "")
        return f"{path(file)}:{name}" if colon and file.endswith(".py") else value

    def existing(value: Any) -> Any:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        if isinstance(value, list):
            return [existing(item) for item in value]
        return (
            path(value) if isinstance(value, str) and os.path.exists(path(value)) else source(value)
        )

    values = values | {
        key: path(values[key]) for key in values.keys() & {"data", "eval_data", "out"}
    }
    if "env" in values:
        values["env"] = source(values["env"])
    if isinstance(agent := values.get("agent"), str) and not _names_function(agent):
        try:
            agent = shlex.split(agent)
        except ValueError as error:
            raise UsageError(f"agent is no command line: {error}.") from None
    if isinstance(agent, list | tuple):
        words = [os.fspath(word) if isinstance(word, os.PathLike) else word for word in agent]
        # A bare word stays one, even if a file bears its name.
        values["agent"] = [
            path(w) if re.search("[./]", str(w)) and os.path.isfile(str(path(w))) else w
            for w in words
        ]
    elif agent:
        values["agent"] = source(agent)
    if isinstance(arguments := values.get("env_args"), dict):
        values["env_args"] = arguments | {
            key: existing(arguments[key]) for key in arguments.keys() & _FILE_ARGUMENTS
        }
    for key in ("mix", "envs", "models"):
        if isinstance(tables := values.get(key), list):
            values[key] = [_anchored(t, home) if isinstance(t, dict) else t for t in tables]
    if isinstance(wrappers := values.get("wrappers"), list):
        values["wrappers"] = [
            each | {key: source(each[key]) for key in each.keys() & {"name", "user"}}
            if isinstance(each, dict)
            else each
            for each in wrappers
        ]
    for key in ("model", "teacher"):
        if isinstance(model := values.get(key), str) and os.path.isdir(path(model)):
            values[key] = path(model)
    if shown := values.get("demonstrations"):
        shown = shown if isinstance(shown, list | tuple) else [shown]
        shown = [os.fspath(each) if isinstance(each, os.PathLike) else each for each in shown]
        values["demonstrations"] = [each if each == "oracle" else path(each) for each in shown]
    if isinstance(warm_start := values.get("warm_start"), dict):
        values["warm_start"] = _anchored(warm_start, home)
    if "shaping" in values:
        values["shaping"] = {
            label: own | {"name": source(own["name"])}
            if isinstance(own, dict) and "name" in own
            else own
            for label, own in _by_label(values["shaping"] or {}).items()
        }
    if isinstance(chat := values.get("chat"), dict) and "template" in chat:
        values["chat"] = chat | {"template": path(chat["template"])}
    for key in values.keys() & PARTS.keys():
        part = {"name": values[key]} if isinstance(values[key], str) else values[key]
        if isinstance(part, dict) and "name" in part:
            values[key] = part | {"name": source(part["name"])}
    return values
