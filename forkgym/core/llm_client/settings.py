"""The settings of an OpenAI-compatible server, kept apart from the slow-to-import client."""

import os
import re
from typing import Self

from pydantic import Field, model_validator

from forkgym.core.settings import Settings


class ServerSettings(Settings):
    """How to call a server: its key, deadline, retries, rate limit and prices."""

    model: str | None = None
    """The name that the server gives the model, if it is not the model's own."""
    api_key_env: str | None = None
    """The environment variable that holds the key. The key itself is never stored.

    By default OpenAI's own host is sent `OPENAI_API_KEY`, as is the server at `OPENAI_BASE_URL` if
    no address is given. Any other server is sent no key.
    """
    timeout: float = Field(600.0, gt=0)
    """Seconds for one attempt."""
    retries: int = Field(3, ge=0)
    requests_per_minute: float | None = Field(None, gt=0)
    input_price: float | None = Field(None, ge=0)
    """The price of a million prompt tokens, in any currency."""
    output_price: float | None = Field(None, ge=0)
    """The price of a million generated tokens, in the same currency."""
    omit: tuple[str, ...] = ()
    """Fields that are not sent to a chat endpoint, since it rejects them."""

    @model_validator(mode="after")
    def _has_both_prices_or_none(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("give both input_price and output_price")
        return self

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        name = self.api_key_env
        if name is not None and not (re.fullmatch("[A-Z_][A-Z0-9_]*", name) or name in os.environ):
            raise ValueError(
                "api_key_env is the name of a variable, such as MY_KEY, and not the key"
            )
        return self
