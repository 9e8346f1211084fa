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
_NOT_SENT = (PROVIDER_DATA, IS_ERROR)


class ChatCompletions(Api):
    """The API of the `openai` backend."""

    path = "/chat/completions"

    def _translate(self, body: Body) -> Body:
        sent = body | {"messages": _messages(body["messages"])}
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
            data = {"message": _returned(message), "calls": [_with_id(call) for call in calls]}
        return reply | {"choices": [choice | {"message": message | {PROVIDER_DATA: data}}]}


def _returned(part: Body) -> Body:
    """The fields of a message or of a call that are sent back. An empty text is needed too."""
    return {name: part[name] for name in RETURNED_FIELDS if part.get(name) is not None}


def _with_id(call: Body) -> Body:
    """A signature may refer to its call's id, which a guide's reply loses on becoming tokens."""
    return _returned(call) | ({"id": str(call["id"])} if call.get("id") else {})


def _messages(messages: list[Body]) -> list[Body]:
    """The messages of a request, with the provider's fields back in their places."""
    sent = []
    own_ids: dict[str, str] = {}  # the provider's id for each call of the latest reply
    for given in messages:
        message = {key: value for key, value in given.items() if key not in _NOT_SENT}
        if message["role"] == "assistant":
            own_ids = {}
        if data := given.get(PROVIDER_DATA):
            message |= data["message"]
            calls = message.get("tool_calls")
            # The numbers differ if the calls were found in the reply's text.
            if calls and len(calls) == len(data["calls"]):
                pairs = [*zip(calls, data["calls"], strict=True)]
                message["tool_calls"] = [call | own for call, own in pairs]
                own_ids = {call["id"]: own["id"] for call, own in pairs if "id" in own}
        elif message.get("tool_call_id") in own_ids:
            message["tool_call_id"] = own_ids[message["tool_call_id"]]
        sent.append(message)
    return sent
