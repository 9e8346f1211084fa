"""Index a user's passages, documents or pooled paragraphs, under a key made from their content."""

import hashlib
import logging
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from forkgym.core.errors import UsageError
from forkgym.core.messages import well_formed
from forkgym.core.task import digest
from forkgym.envs.builtin.search import index
from forkgym.envs.builtin.search.retriever import Passage, read_passage
from forkgym.envs.data.rows import Columns, File, is_hub, read_rows
from forkgym.envs.data.text import MAX_BYTES, read_lines, unzipped

log = logging.getLogger(__name__)

POOL = "pool-"
"""The start of the key of an index that pools the questions' paragraphs."""
_DOCUMENTS = (".txt", ".md", ".markdown", ".rst")
_TABLES = (".json", ".jsonl", ".ndjson", ".csv", ".tsv", ".parquet")
_PASSAGE_CHARS = 800
_LONGEST_ROW = 4000


def pooled(passages: Iterable[Passage]) -> str:
    """Index the questions' paragraphs, and return the index's key.

    The paragraphs are sorted, so that the order of the questions does not matter.
    """
    distinct = sorted(set(passages))
    key = POOL + _hash(distinct)
    index.build(key, lambda: distinct, len(distinct))
    return key


def indexed(sources: Sequence[File], columns: Columns) -> str:
    """Index a corpus of files, folders or `hf:` data sets, and return the index's key."""
    parts = [part for source in sources for part in _parts(source)]

    def passages() -> Iterator[Passage]:
        for source, title in parts:
            if title:
                yield from _document(Path(source), title)
            else:
                yield from _rows(source, columns)

    def content_hash(source: File) -> str:
        return _hash(_rows(source, columns)) if is_hub(source) else _file_hash(Path(source))

    hashes = [(content_hash(source), title) for source, title in parts]
    key = "corpus-" + digest(hashes, dict(columns))
    index.build(key, passages)
    return key


def _parts(source: File) -> list[tuple[File, str]]:
    """List a source's files, each with its title. A table of passages has an empty title."""
    if is_hub(source):
        return [(source, "")]
    top = Path(source).expanduser()
    if not top.is_dir():
        return [(top, well_formed(top.name) if _kind(top) in _DOCUMENTS else "")]
    names = sorted(path.relative_to(top) for path in top.rglob("*") if path.is_file())
    names = [name for name in names if not any(part.startswith(".") for part in name.parts)]
    if others := [name for name in names if _kind(name) not in _DOCUMENTS + _TABLES]:
        log.warning(
            "%d files of %s are not text and are left out, such as %s.", len(others), top, others[0]
        )
    return [
        (top / name, well_formed(name.as_posix()) if _kind(name) in _DOCUMENTS else "")
        for name in names
        if _kind(name) in _DOCUMENTS + _TABLES
    ]


def _kind(path: Path) -> str:
    """A file's suffix in lower case, ignoring `.gz`."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _rows(source: File, columns: Columns) -> Iterator[Passage]:
    for row in read_rows(source, columns):
        try:
            title, text = read_passage(row)
        except ValueError as error:
            cause = str(error).replace("columns.text", "env_args.corpus_columns.text")
            raise UsageError(f"{row.origin}: {cause}.") from None
        pieces = _cut(text) if len(text) > _LONGEST_ROW else [text]
        yield from (Passage(title, piece) for piece in pieces if piece)


def _document(path: Path, title: str) -> Iterator[Passage]:
    with unzipped(path) as file:
        text = "".join(read_lines(file, path, MAX_BYTES))
    if re.match(r'\{".*\}\n\{"', text):
        raise UsageError(f"{path} looks like JSON Lines, not a document. Name it .jsonl.")
    return (Passage(title, piece) for piece in _cut(text))


def _cut(text: str) -> Iterator[str]:
    """Cut a text into passages, at a paragraph's end if possible, else a sentence's or a word's."""
    shortest = _PASSAGE_CHARS // 4
    start = 0
    while len(text) - start > _PASSAGE_CHARS:
        window, end = text[start : start + _PASSAGE_CHARS], _PASSAGE_CHARS
        for pattern in (r"\n\s*\n", r"[.!?]\s", r"\s"):
            if ends := [m.end() for m in re.finditer(pattern, window) if m.end() > shortest]:
                end = ends[-1]
                break
        if piece := window[:end].strip():
            yield piece
        start += end
    if piece := text[start:].strip():
        yield piece


def _hash(passages: Iterable[Passage]) -> str:
    total = hashlib.sha256()
    for title, text in passages:
        total.update(f"{len(title)} {len(text)} {title}{text}".encode())
    return total.hexdigest()[:16]


def _file_hash(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise UsageError(f"Cannot read the corpus {path}: {error.strerror}.") from None
