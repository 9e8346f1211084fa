"""`Site`, which a tab talks to: a function from request to response, with or without a socket."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Request:
    method: str
    path: str
    fields: Mapping[str, str] = field(default_factory=dict)
    """The fields of the query string, or of a posted form."""


@dataclass(frozen=True)
class Response:
    body: bytes = b""
    status: int = 200
    content_type: str = "text/html"
    location: str = ""
    """The address that a redirect (status 303) leads to."""


Site = Callable[[Request], Response]
