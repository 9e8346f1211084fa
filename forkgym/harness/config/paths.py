"""Make the paths in a config absolute, so that it means the same from any folder."""

import os
import re
import shlex
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from forkgym.algos.parts import PARTS
from forkgym.core.errors import UsageError
from forkgym.core.protocols import OWN_TEACHERS
from forkgym.core.settings import is_numbered
from forkgym.envs.data.rows import is_hub
from forkgym.envs.data.splits import role_of
from forkgym.harness.config.values import OBJECT, Values, shapers_by_label

Anchor = Callable[[Any, Path], Any]
"""Makes the paths in one setting's value absolute, given the folder that they are relative to.

The value has not been validated yet, so one of the wrong type passes through unchanged.
"""


def with_absolute_paths(values: Values, home: Path) -> Values:
    """The settings, with each path that `_PATHS` declares taken from the folder `home`."""
    anchored: Values = _table(_PATHS)(values, home)
    return anchored


def _path(value: Any, home: Path) -> Any:
    """Anchor a file or a folder, which need not exist yet."""
    if not isinstance(value, str) or not value:
        return value
    if value.startswith(OBJECT) or is_hub(value):
        return value
    return os.path.abspath(home / os.path.expanduser(value))


def _code(value: Any, home: Path) -> Any:
    """Anchor the file in `FILE.py:Name`. Any other name stays as it is."""
    if not isinstance(value, str):
        return value
    file, _, name = value.rpartition(":")
    return f"{_path(file, home)}:{name}" if file.endswith(".py") else value


def _model(value: Any, home: Path) -> Any:
    """Anchor a model's folder. If there is no such folder, the value is an id on the hub."""
    if not isinstance(value, str):
        return value
    folder = _path(value, home)
    return folder if os.path.isdir(folder) else value


def _teacher(value: Any, home: Path) -> Any:
    """Anchor a teacher's folder. `self` and `start` stay words, and `./self` is a folder."""
    return value if value in OWN_TEACHERS else _model(value, home)


def _existing_or_code(value: Any, home: Path) -> Any:
    """Anchor an environment's argument, or a list of them: an existing path, or `FILE.py:Name`."""
    if isinstance(value, list):
        return [_existing_or_code(item, home) for item in value]
    value = _as_text(value)
    if not isinstance(value, str):
        return value
    path = _path(value, home)
    return path if os.path.exists(path) else _code(value, home)


def _task_source(value: Any, home: Path) -> Any:
    """Anchor an environment's `data`: one source, or a table with a file for each split."""
    if isinstance(value, dict):
        return _table(dict.fromkeys(filter(role_of, value), _existing_or_code))(value, home)
    return _existing_or_code(value, home)


def _word_or_path(value: Any, home: Path) -> Any:
    """Like `_existing_or_code`, but a word such as `script` stays one beside a folder so named."""
    if isinstance(value, str) and not re.search("[./]", value):
        return value
    return _existing_or_code(value, home)


def _root_folders(value: Any, home: Path) -> Any:
    """Anchor each value of a table of images that begins with a dot. The others are names."""
    if not isinstance(value, dict):
        return value
    return {key: _path(to, home) if str(to).startswith(".") else to for key, to in value.items()}


def _agent(value: Any, home: Path) -> Any:
    """Anchor an agent: a function's name, or a command, which becomes a list of words."""
    if isinstance(value, str):
        if value.startswith(OBJECT) or re.fullmatch(r"(.+\.py|[\w.]+):\w+", value):
            return _code(value, home)
        try:
            value = shlex.split(value)
        except ValueError as error:
            raise UsageError(f"agent is no command line: {error}.") from None
    if isinstance(value, list | tuple):
        return [_command_word(_as_text(word), home) for word in value]
    return value


def _command_word(word: Any, home: Path) -> Any:
    """Anchor a word of a command if it names a file and has a dot or a slash."""
    if not re.search("[./]", str(word)):
        return word
    path = _path(word, home)
    return path if os.path.isfile(str(path)) else word


def _demonstrations(value: Any, home: Path) -> Any:
    """Anchor one or more files or run folders. The word `oracle` stays as it is."""
    if not value:
        return value
    sources = value if isinstance(value, list | tuple) else [value]
    return [each if each == "oracle" else _path(_as_text(each), home) for each in sources]


def _guide_source(value: Any, home: Path) -> Any:
    """Anchor a file or a run folder. The words that name other guides stay as they are."""
    return value if value in ("auto", "oracle", "none") else _path(_as_text(value), home)


def _part(value: Any, home: Path) -> Any:
    """Anchor a part's section. A bare name is short for a section with only that name."""
    section = {"name": value} if isinstance(value, str) else value
    return _table({"name": _code})(section, home)


def _shaping(value: Any, home: Path) -> Any:
    """Anchor each shaper's section, after bringing the setting into its full form."""
    sections = shapers_by_label(value or {})
    return {label: _table({"name": _code})(own, home) for label, own in sections.items()}


def _settings(value: Any, home: Path) -> Any:
    """Anchor a table that has top-level keys, such as a member of a mix."""
    return _table(_PATHS)(value, home)


def _table(anchors: Mapping[str, Anchor]) -> Anchor:
    """Make the anchor for a table, from an anchor for each key that holds paths."""

    def anchor(value: Any, home: Path) -> Any:
        if not isinstance(value, dict):
            return value
        return {
            key: anchors[key](item, home) if key in anchors else item for key, item in value.items()
        }

    return anchor


def _list_of(item_anchor: Anchor) -> Anchor:
    """Make the anchor for a list, from the anchor for its items."""

    def anchor(value: Any, home: Path) -> Any:
        if is_numbered(value):  # single entries, as from `--set mix.0.data=FILE`
            return {number: item_anchor(item, home) for number, item in value.items()}
        return [item_anchor(item, home) for item in value] if isinstance(value, list) else value

    return anchor


def _as_text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


_ENV_ARGUMENTS: dict[str, Anchor] = {
    "data": _task_source,
    "images": _root_folders,
    **dict.fromkeys(("chromium", "corpus", "folder"), _existing_or_code),
    **dict.fromkeys(("judge", "retriever", "sandbox", "scorer", "user"), _word_or_path),
    **dict.fromkeys(("python", "task", "taskset"), _word_or_path),
}
_PATHS: dict[str, Anchor] = {
    "data": _path,
    "eval_data": _path,
    "out": _path,
    "env": _code,
    "env_args": _table(_ENV_ARGUMENTS),
    "wrappers": _list_of(_table({"name": _code, "user": _code})),
    "agent": _agent,
    "model": _model,
    "teacher": _teacher,
    "demonstrations": _demonstrations,
    "guide": _table({"source": _guide_source}),
    "search": _table({"critic": _code}),
    "chat": _table({"template": _path, "syntax": _code}),
    "vllm": _table({"weight_sync": _code}),
    "shaping": _shaping,
    **dict.fromkeys(PARTS, _part),
    "warm_start": _settings,
    "mix": _list_of(_settings),
    "envs": _list_of(_settings),
    "models": _list_of(_settings),
}
"""Which settings hold paths, and of what kind. A new such setting gets a line here."""
