"""`Retriever`, which finds passages for the search tools, and a client for Search-R1's servers."""

import abc
import functools
import re
import unicodedata
from typing import TYPE_CHECKING, Any, NamedTuple, Self
from urllib.parse import urlsplit

from forkgym.core.errors import EnvError, UsageError, describe, require
from forkgym.core.settings import check_url
from forkgym.core.task import Task
from forkgym.envs.data import fields

if TYPE_CHECKING:
    import urllib3

_CANDIDATES = 50
"""How many search results the default `Retriever.open` looks through for a title."""


class Passage(NamedTuple):
    """A piece of a corpus. The pieces of one document share its title.

    Example:
        Passage("Night Ferry", "A film directed by Orlov.")
    """

    title: str
    text: str


class Retriever(abc.ABC):
    """The source of passages for `Search` and `MultiAnswer`. A subclass writes `search`.

    Episodes share one retriever and call it from separate threads. An exception from it makes the
    episode an error.

    Example:
        class Notes(Retriever):
            def search(self, query: str, count: int) -> list[Passage]:
                return [Passage(title, text) for title, text in NOTES if query in text][:count]

        env = Search(data="questions.jsonl", retriever=Notes())
    """

    @abc.abstractmethod
    def search(self, query: str, count: int) -> list[Passage]:
        """Find the passages that best match a query.

        Args:
            query: The words that the model searches for.
            count: The most passages to return.

        Returns:
            The passages, best first.
        """

    def open(self, title: str) -> list[Passage]:
        """Find the passages of one document. By default, pick them from a search for its title.

        Args:
            title: The document's title.

        Returns:
            The passages with this title, or an empty list if there are none.
        """
        found = self.search(title, _CANDIDATES)
        return [passage for passage in found if title_key(passage.title) == title_key(title)]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # forks share it


class HttpRetriever(Retriever):
    """A retriever that asks a server with Search-R1's `POST /retrieve`.

    If the server still fails after the retries, or its reply is malformed, `search` raises
    `EnvError`.

    Args:
        url: The server's address. `/retrieve` is added if it has no path.
        timeout: The seconds to wait for the server on each try.
        retries: How often to try again after a failed request or a status of 429, 500, 502, 503
            or 504.

    Raises:
        UsageError: If `url` is not an HTTP(S) address without credentials or a query, or the
            `[search]` extra is not installed.

    Example:
        retriever = HttpRetriever("http://localhost:8000/retrieve", timeout=10)
        env = Search(data="questions.jsonl", retriever=retriever)
    """

    def __init__(self, url: str, *, timeout: float = 30, retries: int = 3) -> None:
        require("search", "An HTTP retriever", "urllib3")
        try:
            check_url(url, "A retriever's URL", "retrieve")
        except ValueError as error:
            raise UsageError(f"{error}.") from None
        self.url = url if urlsplit(url).path.strip("/") else url.rstrip("/") + "/retrieve"
        self.timeout, self.retries = timeout, retries

    def search(self, query: str, count: int) -> list[Passage]:
        import urllib3

        retry = urllib3.Retry(
            self.retries,
            redirect=False,
            allowed_methods=None,  # retry POST too, since this one changes nothing
            status_forcelist=(429, 500, 502, 503, 504),
            backoff_factor=0.5,
            respect_retry_after_header=False,  # the header's wait has no upper bound
        )
        body = {"queries": [query], "topk": count, "return_scores": True}
        try:
            reply = _pool().request(
                "POST", self.url, json=body, timeout=self.timeout, retries=retry, redirect=False
            )
        except urllib3.exceptions.HTTPError as error:
            cause = getattr(error, "reason", error)
            raise EnvError(f"The retriever at {self.url} failed: {cause}") from None
        if reply.status != 200:
            raise EnvError(f"The retriever at {self.url} answered {reply.status}.")
        try:
            (hits,) = reply.json()["result"]
            found = (hit.get("document", hit) for hit in hits[:count])
            return [read_passage({"contents": d} if isinstance(d, str) else d) for d in found]
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise EnvError(f"{self.url} gave a malformed reply ({describe(error)}).") from None


@functools.cache
def _pool() -> "urllib3.PoolManager":
    import urllib3

    return urllib3.PoolManager(maxsize=64)


def read_passage(row: Any) -> Passage:
    """Read a passage from a title and a text, or from `contents` whose first line is the title."""
    if isinstance(row, str):
        return Passage("", fields.as_text(row, "text").strip())
    row = row if isinstance(row, Task) else Task(row)
    title = fields.text(row, "title").strip()
    text = fields.text(row, "text", "paragraph_text", "passage_text", "passage", "content", "body")
    if not text:
        if not any(name in row for name in ("contents", "text", "paragraph_text")):
            raise fields.missing(row, "text")
        text = fields.text(row, "contents")
        head, _, rest = text.partition("\n")
        if rest and not title:
            title = re.sub(r'^"(.*)"$', r"\1", head.strip())
            text = rest
        elif rest and title_key(head) == title_key(title):
            text = rest
    return Passage(title or fields.text(row, "id", "_id", "docid"), text.strip())


def title_key(title: str) -> str:
    """Normalise a title, so that case, spacing and surrounding quotes make no difference."""
    words = unicodedata.normalize("NFKC", title).casefold().replace("_", " ").split()
    return " ".join(words).strip("\"'")[:1000]
