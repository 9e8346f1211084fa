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
