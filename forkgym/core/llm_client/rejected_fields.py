"""Fields that a chat endpoint rejects. One is left out only where that changes nothing."""

import re
from collections.abc import Collection, Sequence

from forkgym.core.errors import UsageError
from forkgym.core.llm_client.apis.base import Body
from forkgym.core.llm_client.apis.chat_completions import RETURNED_FIELDS
from forkgym.core.llm_client.notices import warn_once

_NEUTRAL = {
    "temperature": 1,
    "top_p": 1,
    "top_k": 0,
    "min_p": 0,
    "repetition_penalty": 1,
    "include": ["reasoning.encrypted_content"],  # rejected for a model that does not reason
}
_FIELDS = (*_NEUTRAL, "seed", "stop", "stop_sequences", "max_tokens", "chat_template_kwargs")
_EFFORT_FIELDS = ("reasoning_effort", "reasoning", "thinking", "output_config")
"""Where the three APIs take `reasoning_effort`."""
_REJECTS = re.compile(
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed)|extra"
    r"|cannot both|deprecated",
    re.I,
)
_RENAMED = "max_completion_tokens"


class Quirks:
    """Learns which request fields an endpoint rejects, and adapts later requests to it."""

    def __init__(self, omit: Sequence[str], chosen: Sequence[str]) -> None:
        """`omit` are the fields that the user wants left out, and `chosen` those they added."""
        self._omitted = set(omit)
        self._omitted_in_messages = self._omitted & set(RETURNED_FIELDS)
        self._fields = [*dict.fromkeys([*_FIELDS, *_EFFORT_FIELDS, *chosen])]
        self._renames = False

    def fitted(self, body: Body) -> Body:
        """A copy of a request's body with the rejected fields left out or renamed."""
        kept = {key: value for key, value in body.items() if key not in self._omitted}
        if self._renames and "max_tokens" in kept:
            kept[_RENAMED] = kept.pop("max_tokens")
        if self._omitted_in_messages and "messages" in kept:
            return without_in_messages(kept, self._omitted_in_messages)
        return kept

    def learn(self, sent: Body, complaint: str) -> bool:
        """Adapt to the server's complaint, and return whether to send the request again.

        Raises `UsageError` if leaving out the rejected field would change the sampling.
        """
        named = [key for key in self._fields if key in sent and _names(complaint, key)]
        if not named or not _REJECTS.search(complaint):
            return False
        if "max_tokens" in named and _RENAMED in complaint:
            self._renames = True
            return True
        harmless = [key for key in named if key == "seed" or _is_neutral(key, sent[key])]
        if not harmless:
            raise UsageError(
                f"{complaint.rstrip('.')}. Change {named[0]}, or accept the endpoint's own with "
                f'its setting `omit`, as in server.omit=["{named[0]}"].'
            )
        self._omitted.update(harmless)
        warn_once(f"{sent.get('model')} rejects {' and '.join(harmless)}. It is asked without.")
        return True

    def omit_in_messages(self, fields: Sequence[str], model: str) -> None:
        """Send these fields of earlier replies back no more."""
        self._omitted_in_messages.update(fields)
        warn_once(f"{model} does not take its {' and '.join(fields)} back. It is asked without.")


def refused_reasoning(sent: Body, complaint: str) -> list[str]:
    """The fields that a request gave back with earlier replies, and that a complaint rejects."""
    given = {key for message in sent.get("messages", ()) for key in message}
    if not _REJECTS.search(complaint):
        given.discard("reasoning")  # a plain word, which a complaint about length may have too
    return [key for key in RETURNED_FIELDS if key in given and _names(complaint, key)]


def without_in_messages(body: Body, fields: Collection[str]) -> Body:
    """A copy of a request whose messages lack these fields."""
    messages = [{k: v for k, v in each.items() if k not in fields} for each in body["messages"]]
    return body | {"messages": messages}


def _names(complaint: str, field: str) -> bool:
    return bool(re.search(rf"\b{re.escape(field)}\b", complaint))


def _is_neutral(field: str, value: object) -> bool:
    return field in _NEUTRAL and value == _NEUTRAL[field]
