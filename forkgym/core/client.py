"""An OpenAI-compatible server, with its failures sorted into forkgym's kinds."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import openai

from forkgym.core.errors import ContextError, PolicyError, UsageError, describe
from forkgym.core.server import Server

_TOO_LONG = re.compile(
    r"context[ _](length|size|window)|maximum model length|max_model_len|prompt is too long", re.I
)


class Client:
    """The `openai` package retries rate limits, server errors and timeouts, with backoff."""

    def __init__(self, base_url: str | None, settings: Server) -> None:
        self.settings = settings
        self._key = os.environ.get(settings.api_key_env, "").strip()
        if base_url and not urlsplit(base_url).path.strip("/"):
            base_url = base_url.rstrip("/") + "/v1"
        self._api = openai.AsyncOpenAI(
            base_url=base_url,
            api_key=self._key or "none",
            timeout=settings.timeout,
            max_retries=settings.retries,
        )
        self.url = str(self._api.base_url).rstrip("/")

    async def models(self) -> list[dict[str, Any]]:
        """What it serves, or nothing if it does not say. Also shows that it is alive."""
        brisk = self._api.with_options(timeout=min(self.settings.timeout, 20), max_retries=1)
        try:
            listing: Any = await brisk.get("/models", cast_to=object)
        except openai.APIConnectionError as error:
            raise UsageError(
                f"Cannot reach a server at {self.url}: {error.message} Is it running?"
            ) from None
        except openai.AuthenticationError as error:
            raise self._sorted(error) from None
        except (openai.APIError, ValueError):
            return []
        models = listing.get("data") if isinstance(listing, dict) else None
        return [model for model in models or () if isinstance(model, dict) and "id" in model]

    async def post(self, path: str, body: dict[str, Any]) -> Any:
        try:
            return await self._api.post(path, body=body, cast_to=object)
        except (openai.APIError, ValueError) as error:
            raise self._sorted(error) from None

    async def choice(self, path: str, body: dict[str, Any]) -> tuple[Any, Any]:
        """A finished generation and its usage. vLLM reports an aborted one as a success."""
        for _ in range(self.settings.retries + 1):
            reply = await self.post(path, body)
            with self.reading():
                choice = reply["choices"][0]
                if (finish := choice.get("finish_reason")) not in ("abort", "error"):
                    return choice, reply.get("usage") or {}
        raise PolicyError(f"{self.url} ended the generation with {finish!r}.")

    @contextmanager
    def reading(self) -> Iterator[None]:
        try:
            yield
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise PolicyError(f"{self.url} gave a malformed reply ({describe(error)}).") from None

    async def close(self) -> None:
        await self._api.close()

    def _sorted(self, error: Exception) -> Exception:
        if not isinstance(error, openai.APIStatusError):
            return PolicyError(f"The call to {self.url} failed: {error}")
        said = str(error.body.get("message", error.body) if isinstance(error.body, dict) else error)
        if self._key:
            said = said.replace(self._key, "[key]")
        text = f"{self.url} answered {error.status_code}: {said:.400}"
        if error.status_code == 401:
            return UsageError(f"{text} Put its key in ${self.settings.api_key_env}.")
        if error.status_code in (404, 405):
            return UsageError(text)
        if error.status_code in (400, 413, 422) and _TOO_LONG.search(said):
            return ContextError(text)
        if "--enable-auto-tool-choice" in said:
            return UsageError(f"{text}. Or have calls written as text: --set chat.syntax=python")
        return PolicyError(text)
