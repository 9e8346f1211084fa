"""What a tab talks to: a function from a request to a response, with or without a socket."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    fields: Mapping[str, str] = field(default_factory=dict)
    """Of the query, or of a posted form."""


@dataclass(frozen=True)
class Response:
    body: bytes = b""
    status: int = 200
    content_type: str = "text/html"
    location: str = ""
    """Where a 303 leads."""


Site = Callable[[Request], Response]
