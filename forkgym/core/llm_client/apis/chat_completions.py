"""OpenAI's chat completions, which most servers speak."""

from forkgym.core.llm_client.apis.base import IS_ERROR, PROVIDER_DATA, Api, Body

RETURNED_FIELDS = (
    "reasoning_content",
    "reasoning",
    "reasoning_details",
    "thinking_blocks",
    "extra_content",
    "provider_specific_fields",
)
"""The fields of a message or of a call in which providers and gateways put reasoning and its
signatures. Each is sent back as it came."""


class ChatCompletions(Api):
    """The API of the `openai` backend."""

    path = "/chat/completions"

    def _translate(self, body: Body) -> Body:
        sent = body | {"messages": [_message(message) for message in body["messages"]]}
        if self.is_makers_host and "max_tokens" in sent:
            sent["max_completion_tokens"] = sent.pop("max_tokens")
        if self.settings.reasoning_effort:
            sent["reasoning_effort"] = self.settings.reasoning_effort
        return sent

    def completion(self, reply: Body) -> Body:
        if not reply.get("choices"):
            return reply
        choice = reply["choices"][0]
        message = choice.get("message")
        if message is None:  # as when a filter has withheld it
            return reply
        calls = message.get("tool_calls") or ()
        data = None
        if any(_returned(part) for part in (message, *calls)):
            data = {"message": _returned(message), "calls": [_returned(call) for call in calls]}
        return reply | {"choices": [choice | {"message": message | {PROVIDER_DATA: data}}]}


def _returned(part: Body) -> Body:
    """The fields of a message or of a call that are sent back. An empty text is needed too."""
    return {name: part[name] for name in RETURNED_FIELDS if part.get(name) is not None}


def _message(message: Body) -> Body:
    """A message of a request, with the provider's fields back in their places."""
    sent = {key: value for key, value in message.items() if key not in (PROVIDER_DATA, IS_ERROR)}
    if data := message.get(PROVIDER_DATA):
        sent |= data["message"]
        calls = sent.get("tool_calls")
        # The numbers differ if the calls were found in the reply's text.
        if calls and len(calls) == len(data["calls"]):
            sent["tool_calls"] = [c | own for c, own in zip(calls, data["calls"], strict=True)]
    return sent
