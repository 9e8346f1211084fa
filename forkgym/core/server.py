"""How to talk to an OpenAI-compatible server. Apart from the client, which is slow to import."""

from pydantic import Field

from forkgym.core.settings import Settings


class Server(Settings):
    model: str | None = None
    """The name that the server gives the model, if it is not the model's own."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the key. The key itself is never stored."""
    timeout: float = Field(600.0, gt=0)
    """Seconds for one attempt."""
    retries: int = Field(3, ge=0)
