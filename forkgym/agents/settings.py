"""How messages reach a model."""

from typing import Any, Literal

from pydantic import Field

from forkgym.core.settings import Settings


class Chat(Settings):
    syntax: Literal["auto", "hermes", "xml", "json", "python"] = "auto"
    """How calls are written. `auto` follows the chat template, or a chat endpoint's own calls."""
    history: Literal["append", "rerender"] = "append"
    """`append` keeps every sampled token in the context. `rerender` asks the template each turn,
    which may drop earlier reasoning; where it changes the past, a new training sample starts."""
    template: str | None = None
    """A Jinja file to use instead of the model's chat template."""
    template_args: dict[str, Any] = Field(default_factory=dict)
    """Variables for the template, such as `enable_thinking`."""


class Server(Settings):
    model: str | None = None
    """The name that the server gives the model, if it is not the model's own."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key. The key itself is never stored."""
    timeout: float = Field(600.0, gt=0)
    """Seconds for one attempt."""
    retries: int = Field(3, ge=0)
