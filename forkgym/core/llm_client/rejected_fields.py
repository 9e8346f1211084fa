"""Sampling fields that a chat endpoint rejects. One is left out only where that changes nothing."""

import logging
import re
from typing import Any

from forkgym.core.errors import UsageError

log = logging.getLogger(__name__)

_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
_FIELDS = (*_NEUTRAL, "seed", "stop", "max_tokens", "chat_template_kwargs")
_REJECTS = re.compile(
    r"unsupported|not support|unknown|unrecogni[sz]ed|unexpected|not (permitted|allowed)|extra"
    r"|cannot both",
    re.I,
)
_RENAMED = "max_completion_tokens"
_told: set[str] = set()


class Quirks:
    """Learns which request fields an endpoint rejects, and adapts later requests to it."""

    def __init__(self, omit: tuple[str, ...]) -> None:
        self._omitted = set(omit)
        self._renames = False

    def fitted(self, body: dict[str, Any]) -> dict[str, Any]:
        """A copy of a request's body with the rejected fields left out or renamed."""
        kept = {key: value for key, value in body.items() if key not in self._omitted}
        if self._renames and "max_tokens" in kept:
            kept[_RENAMED] = kept.pop("max_tokens")
        return kept

    def learn(self, sent: dict[str, Any], complaint: str) -> bool:
        """Adapt to the server's complaint, and return whether to send the request again.

        Raises `UsageError` if leaving out the rejected field would change the sampling.
        """
        named = [key for key in _FIELDS if key in sent and re.search(rf"\b{key}\b", complaint)]
        if not named or not _REJECTS.search(complaint):
            return False
        if "max_tokens" in named and _RENAMED in complaint:
            self._renames = True
            return True
        harmless = [key for key in named if key == "seed" or sent[key] == _NEUTRAL.get(key)]
        if not harmless:
            raise UsageError(
                f"{complaint.rstrip('.')}. Change {named[0]}, or accept the endpoint's own with "
                f'its setting `omit`, as in server.omit=["{named[0]}"].'
            )
        self._omitted.update(harmless)
        note = f"{sent.get('model')} rejects {' and '.join(harmless)}."
        if note not in _told:
            _told.add(note)
            log.warning("%s It is asked without.", note)
        return True
