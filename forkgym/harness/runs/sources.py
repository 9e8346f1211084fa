"""The code, files and models that a run's scores come from, and how two runs differ in them.

`config.toml` holds them under `[record.sources]`, whose tables docs/formats.md describes.
"""

import contextlib
import os
import re
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from types import FunctionType
from typing import Any

import gymnasium

from forkgym.core import imports
from forkgym.core.llm_client.makers import CHAT_BACKENDS
from forkgym.core.model_folders import base_of
from forkgym.core.task import digest
from forkgym.envs.registry import registered
from forkgym.envs.wrappers.named import WRAPPERS
from forkgym.harness.config.schema import RunConfig, TrainConfig
from forkgym.harness.config.values import OBJECT
from forkgym.harness.runs.code_hashes import Code, forkgym_hash
from forkgym.harness.runs.hashes import REVISION, content_hash, model_identity
from forkgym.harness.runs.live_objects import SCALARS

Record = Mapping[str, Any]
"""The `[record]` table of a run's config."""
_NAMES_AN_INPUT = re.compile(r"expected|gold|reference|answer|label|truth|correct")
_NAMES_AN_OUTPUT = re.compile(
    r"(^|[._])(out|outputs?|logs?|cache|save|te?mp|scratch|work|transcript|trace)(dir|file|path|[._]|$)"
)
_SCRIPTS = (".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".jar")
_DIGITS_PER_FILE = 16


def describe(config: RunConfig, makers: Sequence[Any], parts: Mapping[str, Any]) -> dict[str, Any]:
    """The `sources` of a run.

    `makers` are the environments or the agent, as they were given and as classes. `parts` are those
    of a training run's algorithm.
    """
    code, files = _environment(config, makers)
    tables = code.tables() | {
        "files": files,
        "models": _models(config),
        "algorithm": _algorithm(parts),
    }
    return {"forkgym": forkgym_hash(), **{name: table for name, table in tables.items() if table}}


def of_episodes(config: RunConfig, makers: Sequence[Any]) -> tuple[dict[str, str], dict[str, str]]:
    """The hashes of the code and of the other files that episodes are played with.

    Unlike those of `describe`, they leave out live objects, which each process has in its own way.
    """
    code, files = _environment(config, makers)
    code.add_reference(config.chat.syntax)
    if isinstance(config, TrainConfig) and os.path.isabs(guide := config.guide.source):
        trees = Path(guide) / "trees.jsonl" if os.path.isdir(guide) else Path(guide)
        files["guide.source"] = content_hash(trees)
    return {"forkgym's code": forkgym_hash(), **code.file_hashes()}, files


def _environment(config: RunConfig, makers: Sequence[Any]) -> tuple[Code, dict[str, str]]:
    """The code of the environments or the agent, and the hashes of the files given to them."""
    code = Code()
    files = {}
    for key, value in _arguments(config, makers):
        if not isinstance(value, SCALARS):
            code.add_object(key, value)
        elif isinstance(value, str) and code.add_reference(value):
            continue
        elif path := _input_path(key, value, config):
            files[key] = content_hash(path)
    for words in _commands(config):
        _add_programs(code, words)
    if isinstance(config.agent, tuple):
        code.files.update(Path(w) for w in config.agent[1:] or config.agent if os.path.isfile(w))
    return code, files


def of_learner(config: RunConfig, parts: Mapping[str, Any]) -> dict[str, str]:
    """The hashes of the models and the code that a gradient comes from, by a name for a message."""
    models = {f"the {name}": value for name, value in _models(config).items()}
    engine = [imports.read(file) for file in sorted((imports.FORKGYM / "engine").glob("*.py"))]
    return {"forkgym's learner": digest(engine), **models, **_algorithm(parts)}


def _arguments(config: RunConfig, makers: Sequence[Any]) -> Iterator[tuple[str, Any]]:
    """Yield all that the environments are made from, each with a name."""
    for number, maker in enumerate(makers):
        if not isinstance(maker, str) or ":" in maker:  # an id is no path
            yield f"env.{number}", maker
        for id, spec in gymnasium.registry.items():
            if (isinstance(maker, str) and maker == id) or (
                id in registered and registered[id] is maker
            ):
                yield from _registration(spec, config)
    for key, value in _leaves("", _environment_settings(config)):
        if re.fullmatch(r"(mix\.\d+\.)?wrappers\.\d+\.name", key):
            yield key, WRAPPERS.get(value, value)
        elif "command" not in key.split("."):
            yield key, value


def _registration(
    spec: gymnasium.envs.registration.EnvSpec, config: RunConfig
) -> Iterator[tuple[str, Any]]:
    """Yield what an id was registered with, unless that stands in a file which the config names."""
    if ".py:" in config.env:
        return
    if spec.id not in registered:
        yield f"{spec.id} (entry point)", spec.entry_point
    if spec.kwargs or spec.max_episode_steps:
        yield f"{spec.id} (arguments)", [spec.kwargs, spec.max_episode_steps]


def _environment_settings(config: RunConfig) -> dict[str, Any]:
    mix = [{"env_args": member.env_args, "wrappers": member.wrappers} for member in config.mix]
    return {"env_args": config.env_args, "wrappers": config.wrappers, "mix": mix}


def _leaves(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the values in nested tables and lists, with dotted keys. A `command` stays whole."""
    items: Iterable[tuple[object, Any]]
    if isinstance(value, dict):
        items = value.items()
    elif isinstance(value, list | tuple) and not key.endswith(".command"):
        items = enumerate(value)
    else:
        yield key, value
        return
    for name, item in items:
        yield from _leaves(f"{key}.{name}".lstrip("."), item)


def _input_path(key: str, value: object, config: RunConfig) -> Path | None:
    """The file or folder that an argument names, unless the run may be writing to it."""
    if not isinstance(value, str | Path):
        return None
    if _NAMES_AN_OUTPUT.search(key) and not _NAMES_AN_INPUT.search(key):
        return None
    text = os.path.expanduser(value)
    if not (os.path.isfile(text) or os.path.isdir(text)):
        return None
    path = Path(text).resolve()
    written_to = (Path.cwd(), Path(config.out or ".").resolve())
    return None if any(each.is_relative_to(path) for each in written_to) else path


def _commands(config: RunConfig) -> Iterator[list[str]]:
    """Yield the words of the agent's command, and of each server's."""
    if isinstance(config.agent, tuple):
        yield list(config.agent)
    for key, value in _leaves("", _environment_settings(config)):
        if key.endswith(".command") and isinstance(value, str):
            with contextlib.suppress(ValueError):
                yield shlex.split(value)
        elif key.endswith(".command") and isinstance(value, list | tuple):
            yield [str(word) for word in value]


def _add_programs(code: Code, words: list[str]) -> None:
    """Add a command's scripts and modules. Its other files may be ones that its tools write to."""
    for before, word in zip(["", *words], words, strict=False):
        if word.endswith(_SCRIPTS) and os.path.isfile(word):
            code.files.add(Path(word))
        elif before == "-m":
            code.add_module_to_run(word)


def _models(config: RunConfig) -> dict[str, str]:
    found: dict[str, str | None] = {}
    names = {"teacher": getattr(config, "teacher_model", None)}
    if maker := CHAT_BACKENDS.get(config.backend):
        if not config.base_url:
            found[maker.url_variable] = digest(os.environ.get(maker.url_variable))
    elif config.model != "oracle" and not config.model.startswith(OBJECT):
        names["model"] = config.model
    for key, name in names.items():
        if name is None:
            continue
        found[key] = model_identity(name)
        if base_of(name) != name:
            found[f"base {key}"] = model_identity(base_of(name))
    syntax = Code()
    if syntax.add_reference(config.chat.syntax):
        found["call syntax"] = digest(syntax.tables()["code"])
    return {key: value for key, value in found.items() if value}


def _algorithm(parts: Mapping[str, Any]) -> dict[str, str]:
    code = Code()
    for name, part in parts.items():
        # Only the class of an instance, whose attributes change as it learns.
        code.add_object(name, part if isinstance(part, FunctionType) else type(part))
    return code.tables()["code"]


@dataclass
class Changes:
    """How the sources of two runs differ, in phrases for a message."""

    environment: list[str] = field(default_factory=list)
    """In the user's own environment or agent, or in its files."""
    graders: list[str] = field(default_factory=list)
    """In forkgym's graders. Also where a run has not recorded enough to tell."""
    models: list[str] = field(default_factory=list)
    algorithm: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """In the rest of forkgym and in libraries, which seldom changes a score."""


def changes(before: Record, now: Record, *, may_differ: str = "(?!)") -> Changes:
    """Compare two runs' sources, apart from the files whose settings match `may_differ`."""
    if "sources" not in before or "sources" not in now:
        return _changes_without_sources(before, now)

    def differing(table: str, *, only_shared: bool = False) -> list[str]:
        first, second = before["sources"].get(table, {}), now["sources"].get(table, {})
        names = first.keys() & second.keys() if only_shared else first.keys() | second.keys()
        return sorted(name for name in names if first.get(name) != second.get(name))

    found = Changes()
    if names := differing("code"):
        found.environment.append(f"the environment's code differs ({_listed(names)})")
    # A file that only one of them has was made by the other, and so is no input.
    for key in differing("files", only_shared=True):
        if not re.fullmatch(may_differ, key):
            found.environment.append(f"the content of {key} differs")
    if names := differing("graders"):
        found.graders.append(f"the built-in grading code differs ({_listed(names)})")
    for name in differing("models", only_shared=True):
        found.models.append(_model_change(name, before["sources"]["models"][name]))
    if names := differing("algorithm"):
        found.algorithm.append(f"the algorithm's code differs ({_listed(names)})")
    names = differing("libraries", only_shared=True)
    if before["sources"].get("forkgym") != now["sources"].get("forkgym"):
        names.insert(0, "forkgym")
    if names:
        found.notes.append(f"the version of {_listed(names)} differs")
    return found


def _changes_without_sources(before: Record, now: Record) -> Changes:
    """Compare with a run of the first release, which has only `env_hash`.

    That joins the hashes of the files which define the user's classes. It vouches for a score only
    if those files are all the sources that there are.
    """
    if before.get("env_hash") != now.get("env_hash"):
        return Changes(environment=["the environment's file differs"])
    sources = before.get("sources") or now.get("sources")
    if sources is None:
        return Changes(notes=["neither run records all of the code that graded it"])
    hashed_files = len(now.get("env_hash", "")) // _DIGITS_PER_FILE
    if "graders" in sources or "files" in sources or len(sources.get("code", ())) > hashed_files:
        return Changes(graders=["an earlier forkgym did not record all of the grading code"])
    return Changes(notes=["the version of forkgym differs"])


def _model_change(name: str, before: str) -> str:
    if before.startswith(REVISION):
        return (
            f"the {name} was the hub's {before} (to go on with that, name its folder "
            f"snapshots/{before.removeprefix(REVISION)} in the Hugging Face cache)"
        )
    others = {
        "OPENAI_BASE_URL": "the server in $OPENAI_BASE_URL differs",
        "ANTHROPIC_BASE_URL": "the server in $ANTHROPIC_BASE_URL differs",
        "call syntax": "the call syntax's file differs",
    }
    return others.get(name, f"the {name}'s files differ")


def _listed(names: list[str]) -> str:
    return ", ".join(names[:5]) + (", ..." if len(names) > 5 else "")
