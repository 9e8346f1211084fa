"""Hashes of source code, of files and folders, and of models."""

import ast
import contextlib
import functools
import hashlib
import inspect
import os
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from forkgym.core import imports
from forkgym.core.cache import cache_folder
from forkgym.core.model_folders import adapter_config
from forkgym.core.task import digest

REVISION = "revision "
"""Begins the identity of a model from the hub."""
_CACHED_FROM_BYTES = 2**24
_OF_A_MODEL = re.compile(
    r"(?!optimizer|critic|training_args|adapter_config)"
    r"(.*\.(safetensors|bin|jinja|model)|.*config\.json|.*token.*\.json|vocab\..*|merges\.txt)"
)


def code_hash(file: Path) -> str:
    """A hash of a file. Python's comments and formatting do not count, and its docstrings do."""
    return _source_hash(imports.read(file)) if file.suffix == ".py" else content_hash(file)


@functools.lru_cache(1024)
def _source_hash(source: bytes) -> str:
    try:
        return syntax_hash(ast.parse(source))
    except (SyntaxError, ValueError):  # it may be for another version of Python
        return digest(source)


def syntax_hash(tree: ast.AST) -> str:
    """A hash of a syntax tree.

    It leaves out empty fields, since each version of Python adds some, and the indentation of
    docstrings, which does not reach a prompt.
    """
    words: list[object] = []
    docstrings = {node.value for node in ast.walk(tree) if isinstance(node, ast.Expr)}
    for node in ast.walk(tree):
        words.append(type(node).__name__)
        if isinstance(node, ast.Constant) and node in docstrings:
            words.append(inspect.cleandoc(str(node.value)))
            continue
        for name, value in ast.iter_fields(node):
            if value is not None and value != []:
                items = value if isinstance(value, list) else [value]
                words.append([name, *(isinstance(x, ast.AST) or repr(x) for x in items)])
    return digest(words)


def content_hash(path: Path) -> str:
    """A hash of every byte of a file, or of a folder's files and their names."""
    if not path.is_dir():
        return _files_hash([path])
    files = sorted(_files_in(path))
    return digest([file.relative_to(path).as_posix() for file in files], _files_hash(files))


def _files_in(folder: Path) -> Iterator[Path]:
    """Yield the files below a folder, apart from hidden ones, bytecode and runs."""
    for top, folders, names in os.walk(folder):
        if ".lock" in names and ("config.toml" in names or "summary.json" in names):
            folders.clear()
            continue
        folders[:] = [name for name in folders if not name.startswith((".", "__pycache__"))]
        files = (Path(top, name) for name in names if not name.startswith("."))
        yield from filter(os.path.isfile, files)


def _files_hash(files: Sequence[Path]) -> str:
    """A hash of these files' bytes. That of many bytes is cached until one of the files changes."""
    stats = {str(file.absolute()): file.stat() for file in files if os.path.isfile(file)}
    if sum(stat.st_size for stat in stats.values()) < _CACHED_FROM_BYTES:
        return digest(*map(_file_hash, files))
    # A copy can keep a file's time of modification, but not its time of change.
    stamps = [(name, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for name, s in stats.items()]
    note = cache_folder("hashes") / digest(stamps)
    if known := imports.read(note):
        return known.decode()
    with ThreadPoolExecutor() as threads:
        found = digest(*threads.map(_file_hash, files))
    with contextlib.suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(found)
    return found


def _file_hash(path: Path) -> str | None:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:  # whatever needs the file will say why
        return None


def model_identity(name: str) -> str | None:
    """A hash of a model folder's weights, configs and tokenizer, or a hub model's revision.

    Returns None if the hub does not say, and none of its revisions is cached.
    """
    folder = Path(name) if os.path.isdir(name) else _snapshot(name)
    if folder is None:
        return None
    if folder.parent.name == "snapshots" and re.fullmatch("[0-9a-f]{40}", folder.name):
        return REVISION + folder.name
    files = sorted(file for file in folder.iterdir() if _OF_A_MODEL.fullmatch(file.name))
    adapter = adapter_config(name)
    adapter.pop("base_model_name_or_path", None)  # the base may move, and has its own identity
    return digest(_files_hash(files), adapter)


def _snapshot(name: str) -> Path | None:
    """The folder in the hub's cache from which transformers is about to load this model."""
    try:
        import huggingface_hub

        return Path(huggingface_hub.hf_hub_download(name, "config.json")).parent
    except Exception:  # the hub's errors share no base class, and loading the model reports them
        return None
