"""BM25 over an index on disk, which is built once for any content."""

import functools
import os
import shutil
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from forkgym.core.cache import cache_folder
from forkgym.core.errors import UsageError, require
from forkgym.envs.builtin.search.retriever import Passage, Retriever, title_key

if TYPE_CHECKING:
    import tantivy

_FORMAT = "search-1"
"""The index format. Change it with the schema or the analyser, so that no old index is used."""
_TITLE_WEIGHT = 0.5
_MAX_TERMS = 64
_TIES = 16
"""How many extra hits a search fetches, to break ties for the last place."""
_MAX_PASSAGES_OF_TITLE = 10_000
_QUESTION_WORDS = """what which who whom whose when where why how do does did has have had
were from""".split()


class Index(Retriever):
    """A BM25 retriever over a tantivy index on disk.

    The index's files are memory-mapped, so all episodes and processes share one copy in memory.
    """

    def __init__(self, folder: Path) -> None:
        import tantivy

        self._index = tantivy.Index.open(str(folder))
        self._searcher = self._index.searcher()

    def search(self, query: str, count: int) -> list[Passage]:
        return _threads(os.getpid()).submit(self._search, query, count).result()

    def open(self, title: str) -> list[Passage]:
        return _threads(os.getpid()).submit(self._open, title).result()

    def _search(self, query: str, count: int) -> list[Passage]:
        from tantivy import Occur, Query

        # Use terms instead of tantivy's query language, so that no character acts as an operator.
        terms = list(dict.fromkeys(_analyser().analyze(query)))[:_MAX_TERMS]
        if not terms:  # a title may be made of stop words
            return self._open(query)[:count]
        schema = self._index.schema
        clauses = [Query.term_query(schema, "words", term, "freq") for term in terms]
        clauses += [
            Query.boost_query(Query.term_query(schema, "title", term, "freq"), _TITLE_WEIGHT)
            for term in terms
        ]
        union = Query.boolean_query([(Occur.Should, clause) for clause in clauses])
        hits = self._searcher.search(union, count + _TIES, count=False).hits
        scores = [round(score, 4) for score, _ in hits]
        lowest = scores[:count][-1] if hits else 0
        # Ties go to the earlier passage, however the index's segments were merged.
        ranked = sorted(
            (-score, *self._read(address))
            for score, (_, address) in zip(scores, hits, strict=True)
            if score >= lowest
        )
        return [passage for _, _, passage in ranked[:count]]

    def _open(self, title: str) -> list[Passage]:
        from tantivy import Query

        if not title_key(title):
            return []
        query = Query.term_query(self._index.schema, "key", title_key(title), "basic")
        hits = self._searcher.search(query, _MAX_PASSAGES_OF_TITLE, count=False).hits
        found = [passage for _, passage in sorted(self._read(address) for _, address in hits)]
        return [passage for passage in found if passage.title == title] or found

    def _read(self, address: "tantivy.DocAddress") -> tuple[int, Passage]:
        """A stored passage, with its position in the corpus."""
        stored: Any = self._searcher.doc(address)
        return stored["number"][0], Passage(stored["title"][0], stored["text"][0].decode())


@functools.cache
def _threads(pid: int) -> ThreadPoolExecutor:
    """The few threads that run all the searches of a process.

    A search leaves memory with its thread, and every episode has a separate thread, so searching
    in the episodes' threads would waste memory.
    """
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8))


def is_built(key: str) -> bool:
    return (_home() / key / "meta.json").exists()


def open_index(key: str) -> Index:
    return _open(_home() / key)


@functools.lru_cache(16)
def _open(folder: Path) -> Index:
    try:
        return Index(folder)
    except (ValueError, OSError) as error:
        raise UsageError(f"The index {folder} is damaged ({error}). Delete it.") from None


def build(key: str, passages: Callable[[], Iterable[Passage]], total: int | None = None) -> None:
    """Build the index with this key, unless it exists. `total` is only for the progress bar.

    The index's folder gets its name only when it is whole, so a killed build is never used.
    """
    import filelock

    if is_built(key):
        return
    partial = _home() / f"{key}.partial"
    try:
        _home().mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(_home() / f"{key}.lock"):
            if is_built(key):  # by another run, meanwhile
                return
            shutil.rmtree(partial, ignore_errors=True)
            partial.mkdir()
            try:
                _write(partial, passages(), total)
                shutil.rmtree(_home() / key, ignore_errors=True)
                partial.rename(_home() / key)
            finally:
                shutil.rmtree(partial, ignore_errors=True)
    except OSError as error:
        raise UsageError(
            f"Cannot build an index in {_home()}: {error}. Set $FORKGYM_CACHE."
        ) from None


def _write(folder: Path, passages: Iterable[Passage], total: int | None) -> None:
    import tantivy
    from rich import progress
    from rich.console import Console

    fields = tantivy.SchemaBuilder()
    fields.add_text_field("words", tokenizer_name="words", index_option="freq")
    fields.add_text_field("title", stored=True, tokenizer_name="words", index_option="freq")
    fields.add_text_field("key", tokenizer_name="raw", index_option="basic")
    fields.add_bytes_field("text", stored=True)
    fields.add_unsigned_field("number", stored=True)
    index = tantivy.Index(fields.build(), str(folder))
    index.register_tokenizer("words", _analyser())
    writer = index.writer(heap_size=256 << 20, num_threads=1)
    console = Console(stderr=True)
    columns = (
        "Indexing",
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeElapsedColumn(),
    )
    number = -1
    try:
        with progress.Progress(
            *columns, console=console, transient=True, disable=not console.is_terminal
        ) as bar:
            for number, (title, text) in enumerate(bar.track(passages, total)):
                document = tantivy.Document()
                document.add_text("words", f"{title}\n{text}")
                document.add_text("title", title)
                document.add_text("key", title_key(title))
                document.add_bytes("text", text.encode())
                document.add_unsigned("number", number)
                writer.add_document(document)
        if number < 0:
            raise UsageError("The corpus holds no passages with any text.")
        writer.commit()
    finally:
        writer.wait_merging_threads()


@functools.cache
def _analyser() -> "tantivy.TextAnalyzer":
    from tantivy import Filter, TextAnalyzerBuilder, Tokenizer

    builder = TextAnalyzerBuilder(Tokenizer.simple())
    for step in (
        Filter.remove_long(100),
        Filter.lowercase(),
        Filter.ascii_fold(),
        Filter.stopword("english"),
        Filter.custom_stopword(_QUESTION_WORDS),
        Filter.stemmer("english"),
    ):
        builder = builder.filter(step)
    return builder.build()


def _home() -> Path:
    require("search", "Searching", "tantivy")
    return cache_folder(_FORMAT)
