"""The chat backends, and the company whose API and SDK each of them uses."""

from dataclasses import dataclass
from typing import Literal
from urllib.parse import urlsplit

ChatBackend = Literal["openai", "anthropic", "responses"]


@dataclass(frozen=True)
class Maker:
    """A company that defines an API: its host, and the variables that its SDK is set up with."""

    name: str
    host: str
    key_variable: str
    url_variable: str

    def runs(self, url: str) -> bool:
        """Whether an address is the maker's own, or that of one of its regions, over HTTPS."""
        parts = urlsplit(url)
        host = parts.hostname or ""
        return parts.scheme == "https" and (host == self.host or host.endswith(f".{self.host}"))


OPENAI = Maker("OpenAI", "api.openai.com", "OPENAI_API_KEY", "OPENAI_BASE_URL")
ANTHROPIC = Maker("Anthropic", "api.anthropic.com", "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL")

CHAT_BACKENDS: dict[str, Maker] = {"openai": OPENAI, "anthropic": ANTHROPIC, "responses": OPENAI}
"""The backends that exchange messages instead of token ids, and so cannot train."""
