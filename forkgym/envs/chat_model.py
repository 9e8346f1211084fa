"""A chat model that serves an environment, as its user or its judge."""

from collections.abc import Sequence
from typing import Any

from pydantic import Field, model_validator

from forkgym.core.errors import ContextError, EnvError, PolicyError
from forkgym.core.llm_client.makers import ChatBackend
from forkgym.core.llm_client.settings import ServerSettings
from forkgym.core.messages import Message, well_formed
from forkgym.core.sampling import DEFAULT_MAX_TOKENS
from forkgym.core.settings import check_url
from forkgym.envs import resource_pool


class ConversationTooLong(EnvError):
    """The conversation leaves the environment's model too little of its context for a reply."""


class ChatModel(ServerSettings):
    """A model at any chat endpoint. Its failure is the episode's error, and never a score."""

    model: str = Field(min_length=1)
    backend: ChatBackend = "openai"
    """The API that the server speaks."""
    base_url: str | None = None
    temperature: float = Field(0, ge=0)
    """With the `anthropic` backend it is 1 by default, since that API has no other."""
    max_tokens: int = Field(DEFAULT_MAX_TOKENS, ge=1)

    @model_validator(mode="before")
    @classmethod
    def _anthropics_temperature(cls, values: Any) -> Any:
        if isinstance(values, dict) and values.get("backend") == "anthropic":
            return {"temperature": 1} | values
        return values

    @model_validator(mode="after")
    def _has_no_secret(self) -> "ChatModel":
        if self.base_url is not None:
            check_url(self.base_url, "base_url", "v1")
        return self

    async def reply(self, messages: Sequence[Message], seed: int) -> str:
        """Ask the model, and return its text without the reasoning. A failure is an `EnvError`."""
        from forkgym.core.llm_client.chat import ChatEndpoint
        from forkgym.core.llm_client.client import Client

        body = {
            "model": self.model,
            "messages": [{"role": m.role, "content": well_formed(m.content)} for m in messages],
            "temperature": self.temperature,
            "max_tokens": self.max_tokens,
            "seed": seed,
        }
        endpoint = resource_pool.take(self)
        if endpoint is None:
            endpoint = ChatEndpoint(Client(self.base_url, self, self.backend))
        failed = f"The environment's model {self.model} failed"
        try:
            answer = await endpoint.reply(body)
            if answer.ending == "context":
                raise ContextError("its context ran out during its reply.")
            if answer.ending == "turn_tokens":
                raise PolicyError(f"its reply was cut off. Its max_tokens is {self.max_tokens}.")
            if answer.ending == "filtered":
                raise PolicyError("its server withheld the reply.")
            with endpoint.client.reading():
                content = answer.choice["message"]["content"]  # text, or a list of parts
                reply = Message.from_dict({"role": "assistant", "content": content})
                # Only what follows the reasoning. A later tag may be a quotation of the agent.
                text = reply.content.rpartition("</think>")[2]
                return "" if text.lstrip().startswith("<think>") else text
        except ContextError as error:
            raise ConversationTooLong(f"{failed}: {error}") from None
        except PolicyError as error:
            raise EnvError(f"{failed}: {error}") from None
        finally:
            resource_pool.keep(self, endpoint, endpoint.client.close)
