"""Keep what a provider needs back with a reply, and give it to that provider alone."""

import dataclasses
import json
from typing import Any

from forkgym.core.messages import Message, ProviderData
from forkgym.core.task import digest


def with_provider_data(reply: Message, provider: str, data: Any) -> Message:
    """A copy of a reply that holds `data`, which is any JSON, for the provider with this id."""
    kept = ProviderData(provider, _what_it_says(reply), json.dumps(data, separators=(",", ":")))
    return dataclasses.replace(reply, provider_data=kept)


def provider_data_of(reply: Message, provider: str) -> Any:
    """The data that this provider gave with a reply, or None.

    It is also None if the reply has been edited since, because the data may hold the former text.
    """
    kept = reply.provider_data
    if kept is None or kept.provider != provider or kept.reply != _what_it_says(reply):
        return None
    return json.loads(kept.json)


def _what_it_says(reply: Message) -> str:
    """A hash of a reply's text and calls, which stays the same in any model's call syntax."""
    calls = [(call.name, call.arguments) for call in reply.tool_calls]
    return digest(reply.content.strip(), calls)
