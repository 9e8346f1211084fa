"""What the client needs to know about a chat API.

The rest of forkgym writes each request, and reads each reply, in the form of OpenAI's chat
completions. That form has two more keys here, which no server is sent under these names:

- `PROVIDER_DATA`, in a reply's message, holds what the provider needs back with that message. It
  returns in the same message of later requests.
- `IS_ERROR`, in a tool's message, says that the call failed.
"""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from forkgym.core.llm_client.settings import ServerSettings

Body = dict[str, Any]
"""A JSON object: a request, a reply, or a part of one."""

PROVIDER_DATA = "provider_data"
IS_ERROR = "is_error"


class Api(ABC):
    """Translates the requests for one chat API, and its replies."""

    path: ClassVar[str]
    """Where requests go, below the SDK's base URL."""
    models_path: ClassVar[str] = "/models"

    def __init__(self, settings: ServerSettings, *, is_makers_host: bool) -> None:
        """`is_makers_host` says that the server is run by the company that defines the API."""
        self.settings = settings
        self.is_makers_host = is_makers_host

    @property
    def least_budget(self) -> int:
        """The smallest budget of tokens that the API takes. A smaller one is raised to it."""
        return 1

    def request(self, body: Body) -> Body:
        """The JSON to send for a chat completion request, with the user's `extra_body` in it."""
        return _merged(self._translate(body), self.settings.extra_body)

    @abstractmethod
    def _translate(self, body: Body) -> Body:
        """A chat completion request in this API's form. `body` must not be changed."""

    @abstractmethod
    def completion(self, reply: Body) -> Body:
        """This API's reply as a chat completion, with `choices` and `usage`, or with an `error`."""


def _merged(under: Body, over: Body) -> Body:
    """Merge two JSON objects at every depth, with `over` winning."""
    merged = dict(under)
    for key, value in over.items():
        if isinstance(value, dict) and isinstance(under.get(key), dict):
            value = _merged(under[key], value)
        merged[key] = value
    return merged
