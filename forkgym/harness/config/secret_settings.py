"""Take in the secrets among a user's settings, and ask for those that a stored run left out."""

from forkgym.core.errors import UsageError
from forkgym.core.redaction import HIDDEN, remember_secrets, without_secrets
from forkgym.harness.config.values import Values, flatten


def accept_secrets(values: Values) -> None:
    """Remember the secrets in these settings, so that no message repeats them.

    Raises `UsageError` if a setting still has the placeholder that a stored run holds for a secret.
    """
    remember_secrets(values)
    requests = [_request(key, value) for key, value in flatten(values) if _is_left_out(value)]
    if requests:
        raise UsageError(f"Keys are not stored with a run. {' '.join(requests)}")


def _is_left_out(value: object) -> bool:
    if isinstance(value, dict):
        return any(map(_is_left_out, value.values()))
    if isinstance(value, list | tuple):
        return any(map(_is_left_out, value))
    if not isinstance(value, str) or HIDDEN not in value:
        return False
    return f"</{HIDDEN[1:]}" not in value  # with a closing tag, it is markup in a prompt


def _request(key: str, value: object) -> str:
    if value == HIDDEN:
        return f"Give --set {key}=VALUE."
    shown = without_secrets(value)
    return f"Give --set {key}=VALUE, where VALUE is {shown!r} with the key for {HIDDEN}."
