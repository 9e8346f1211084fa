"""Pair each tool call with one result, as the Messages API and the Responses API demand.

A model can make a call that gets no result, as in an environment without tools. If the server then
refused the conversation, the model would have turned its own mistake into an error.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field

from forkgym.core.llm_client.apis.base import Body

NO_RESULT = "[no result]"


@dataclass
class Step:
    """A message of a conversation, with the results of its calls if it is a reply."""

    message: Body
    results: list[Body] = field(default_factory=list)
    """One tool message for each of `calls`, in their order."""

    @property
    def calls(self) -> list[Body]:
        return self.message.get("tool_calls") or []

    def new_ids(self, number: int) -> list[str]:
        """Ids for the calls of step `number`, where this provider did not make them.

        Their own ids may repeat in a conversation, or have characters that the API refuses.
        """
        return [f"call_{number}_{place}" for place in range(len(self.calls))]


def steps(messages: list[Body]) -> Iterator[Step]:
    """Yield a conversation's messages, with the results moved to the replies that called for them.

    A call without a result is given `NO_RESULT`. A result without a call becomes a user's message.
    """
    starts = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for start, end in zip([0, *starts], [*starts, len(messages)], strict=True):
        following = messages[start:end]
        if following and following[0]["role"] == "assistant":
            step = Step(following.pop(0))
            step.results = [_take_result(call["id"], following) for call in step.calls]
            yield step
        for message in following:
            if message["role"] == "tool":
                message = {"role": "user", "content": message["content"]}
            yield Step(message)


def _take_result(call_id: str, messages: list[Body]) -> Body:
    """Remove the first result of a call from `messages`, and return it."""
    for place, message in enumerate(messages):
        if message["role"] == "tool" and message.get("tool_call_id") == call_id:
            return messages.pop(place)
    return {"role": "tool", "content": NO_RESULT}
