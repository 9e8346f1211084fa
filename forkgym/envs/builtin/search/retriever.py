"""What the search tools ask for passages, and the client for Search-R1's servers."""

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


class Passage(NamedTuple):
    title: str
    text: str


class Retriever(abc.ABC):
    """Episodes call it from their own threads. An exception makes the episode an error."""

    @abc.abstractmethod
    def search(self, query: str, count: int) -> list[Passage]:
        """The best passages, best first."""

    def open(self, title: str) -> list[Passage]:
        """The passages with this title; by default, those that a search for it finds."""
        found = self.search(title, _CANDIDATES)
        return [passage for passage in found if title_key(passage.title) == title_key(title)]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self  # forks share it


class HttpRetriever(Retriever):
    """A server with Search-R1's `POST /retrieve`."""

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
            allowed_methods=None,  # this POST changes nothing
            status_forcelist=(429, 500, 502, 503, 504),
            backoff_factor=0.5,
            respect_retry_after_header=False,  # which has no upper bound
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
    """From a title and a text, or from `contents` whose first line is the title."""
    if isinstance(row, str):
        return Passage("", fields.as_text(row, "text").strip())
    row = row if isinstance(row, Task) else Task(row)
    title = fields.text(row, "title").strip()
    if not (
        text := fields.text(
            row, "text", "paragraph_text", "passage_text", "passage", "content", "body"
        )
    ):
        if not any(name in row for name in ("contents", "text", "paragraph_text")):
            raise fields.missing(row, "text")
        head, _, rest = (text := fields.text(row, "contents")).partition("\n")
        if rest and (not title or title_key(head) == title_key(title)):
            title, text = title or re.sub(r'^"(.*)"$', r"\1", head.strip()), rest
    return Passage(title or fields.text(row, "id", "_id", "docid"), text.strip())


def title_key(title: str) -> str:
    """Titles that differ only in case, spacing or surrounding quotes are the same."""
    words = unicodedata.normalize("NFKC", title).casefold().replace("_", " ").split()
    return " ".join(words).strip("\"'")[:1000]
