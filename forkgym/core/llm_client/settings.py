"""The settings of a model's server, kept apart from the slow-to-import client."""

import os
import re
from typing import Any, Literal, Self

from pydantic import (
    Field,
    JsonValue,
    SerializerFunctionWrapHandler,
    model_serializer,
    model_validator,
)

from forkgym.core.redaction import without_secrets
from forkgym.core.settings import Settings

ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

_FURTHER_PRICES = ("cached_input_price", "cache_write_price", "reasoning_price")
_STORED_ONLY_IF_USED = (
    *_FURTHER_PRICES,
    *("backend", "reasoning_effort", "extra_body", "headers", "headers_env", "prompt_cache"),
)
_OWN_FIELDS = (
    "model messages input system instructions tools n stream background previous_response_id "
    "conversation seed stop stop_sequences temperature max_tokens max_completion_tokens "
    "max_output_tokens"
).split()
"""The fields of a request that forkgym fills in, or that would change the form of the reply."""


class ServerSettings(Settings):
    """How to call a server: its key, deadline, retries, rate limit, prices and further fields."""

    model: str | None = None
    """The name that the server gives the model, if it is not the model's own."""
    api_key_env: str | None = None
    """The environment variable that holds the key. The key itself is never stored.

    By default OpenAI's own host is sent `OPENAI_API_KEY`, as is the server at `OPENAI_BASE_URL` if
    no address is given. The same holds for Anthropic's variables. Any other server is sent no key.
    """
    timeout: float = Field(600.0, gt=0)
    """Seconds for one attempt."""
    retries: int = Field(3, ge=0)
    requests_per_minute: float | None = Field(None, gt=0)
    input_price: float | None = Field(None, ge=0)
    """The price of a million prompt tokens, in any currency."""
    output_price: float | None = Field(None, ge=0)
    """The price of a million generated tokens, in the same currency."""
    cached_input_price: float | None = Field(None, ge=0)
    """The price of a million prompt tokens that are read from a cache; by default `input_price`."""
    cache_write_price: float | None = Field(None, ge=0)
    """The price of a million prompt tokens that are newly cached; by default `input_price`."""
    reasoning_price: float | None = Field(None, ge=0)
    """The price of a million tokens of reasoning; by default `output_price`."""
    omit: tuple[str, ...] = ()
    """Fields that are not sent to a chat endpoint, since it rejects them."""
    reasoning_effort: ReasoningEffort | None = None
    """How much a chat endpoint's model should think. By default the provider decides."""
    extra_body: dict[str, JsonValue] = Field(default_factory=dict)
    """Further fields for each chat request, in the form of the backend's own API."""
    headers: dict[str, str] = Field(default_factory=dict)
    """Further HTTP headers. They are stored with the run."""
    headers_env: dict[str, str] = Field(default_factory=dict)
    """For each HTTP header whose value is a secret, the variable that holds that value."""
    prompt_cache: bool = True
    """Whether to ask for prompts to be cached, where an API caches only on request."""

    @model_serializer(mode="wrap")
    def _without_unused_options(self, dump: SerializerFunctionWrapHandler) -> Any:
        """Leave out the options that are at their defaults, so that they set no two runs apart."""
        values = dump(self)
        for name, field in type(self).model_fields.items():
            is_default = getattr(self, name) == field.get_default(call_default_factory=True)
            if is_default and name in _STORED_ONLY_IF_USED:
                values.pop(name, None)
        return values

    @model_validator(mode="after")
    def _has_both_prices_or_none(self) -> Self:
        if (self.input_price is None) != (self.output_price is None):
            raise ValueError("give both input_price and output_price")
        for name in _FURTHER_PRICES:
            if self.input_price is None and getattr(self, name) is not None:
                raise ValueError(f"{name} needs input_price and output_price too")
        return self

    @model_validator(mode="after")
    def _holds_no_key(self) -> Self:
        if self.api_key_env is not None and not _is_variable(self.api_key_env):
            raise ValueError(
                "api_key_env is the name of a variable, such as MY_KEY, and not the key"
            )
        for header, variable in self.headers_env.items():
            if not _is_variable(variable):
                raise ValueError(
                    f"headers_env.{header} is the name of a variable, such as MY_KEY, and not the "
                    "header's value"
                )
        for header, shown in without_secrets(self.headers, "headers").items():
            if shown != self.headers[header]:
                raise ValueError(
                    f"headers.{header} looks like a secret. Put it in a variable, and name that as "
                    f"in headers_env.{header}=MY_KEY"
                )
        return self

    @model_validator(mode="after")
    def _has_valid_headers(self) -> Self:
        names = [name.lower() for name in (*self.headers, *self.headers_env)]
        for name in names:
            if not re.fullmatch(r"[\w.-]+", name, re.ASCII):
                raise ValueError("a header's name has only letters, digits, dots and dashes")
            if names.count(name) > 1:
                raise ValueError(f"the header {name} is given twice")
        for name, value in self.headers.items():
            if not (value.isascii() and value.isprintable()) or value != value.strip():
                raise ValueError(f"headers.{name} must be printable ASCII, without outer spaces")
        return self

    @model_validator(mode="after")
    def _leaves_own_fields_alone(self) -> Self:
        for name in self.extra_body:
            if name in _OWN_FIELDS:
                raise ValueError(
                    f"extra_body cannot hold {name}, which forkgym decides from its other settings"
                )
        return self


def _is_variable(name: str) -> bool:
    return bool(re.fullmatch("[A-Z_][A-Z0-9_]*", name)) or name in os.environ
