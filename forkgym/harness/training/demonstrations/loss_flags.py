"""The fields by which other trainers say what to learn. Each is honoured or refused."""

from collections.abc import Mapping
from typing import Any

from forkgym.core.task import Task

_WEIGHTS = ("weight", "loss_weight", "loss_scale")
MESSAGE_FLAGS = (*_WEIGHTS, "loss", "loss_mask", "step_loss_mask", "train", "training", "trainable")
"""The keys that mark a message as one to learn, or not."""
_FOR_ANY_ROLE = ("weight", "train", "training", "trainable")
"""The flags with which some trainers also learn a user's or a tool's message."""
_MESSAGE_MASKS = ("mask", "masked", "train_detail", "training_detail")

_VERDICTS = ("label", "kto_tag")
_MAYBE_AGAINST = ("-1", "-1.0", "rejected", "undesirable", "bad", "incorrect", "wrong")
"""Labels that may condemn a reply, or may be the very class that it is to name."""
_ROW_WEIGHTS = (*_WEIGHTS, "sample_weight")
_ROW_MASKS = ("loss_mask", "completion_mask", "assistant_masks", "weights", "message_weights")
ROW_FLAGS = (*_VERDICTS, *_ROW_WEIGHTS, *_ROW_MASKS, "mask")


def is_wanted_row(row: Task) -> bool:
    """Whether no false label and no weight of 0 leaves a row out.

    Raises:
        ValueError: If the row has any other weight than 0 or 1, or a mask.
    """
    for key in _ROW_MASKS:
        if row.get(key) not in (None, "", []):
            raise ValueError(f"a row's `{key}` is not supported. Give messages a weight of 0 or 1")
    # NeMo's `mask` names the role that is not learnt.
    if str(row.get("mask") or "user").lower() not in ("user", "human"):
        raise ValueError("a row's `mask` is not supported. Give messages a weight of 0 or 1")
    for key in _VERDICTS:
        if str(row.get(key)).strip().lower() in _MAYBE_AGAINST:
            raise ValueError(
                f"a row's `{key}` is {row[key]!r}. Give false to leave the row out, or rename it"
            )
    weights = [_flag(row, key, "a row") for key in _ROW_WEIGHTS]
    verdicts = [_as_bool(row.get(key)) for key in _VERDICTS]
    return False not in weights + verdicts


def is_to_be_learnt(message: Mapping[str, Any]) -> bool:
    """Whether a message is a reply that none of its flags leaves out of the loss.

    Raises:
        ValueError: If a flag asks for anything other than learning a whole reply, or none of it.
    """
    for key in _MESSAGE_MASKS:
        if message.get(key) not in (None, []):
            raise ValueError(f"a message's `{key}` is not supported. Give it a weight of 0 or 1")
    flags = {key: _flag(message, key, "a message") for key in MESSAGE_FLAGS}
    is_learnt = message["role"] == "assistant" and False not in flags.values()
    for key in _FOR_ANY_ROLE:
        if flags[key] and message["role"] != "assistant":
            raise ValueError(f"only replies are learnt, so a {message['role']}'s `{key}` must be 0")
    for part in message["content"] if isinstance(message.get("content"), list) else ():
        for key in MESSAGE_FLAGS:
            if _flag(part, key, "a part") not in (None, is_learnt):
                raise ValueError(f"a message is learnt whole or not at all, but a part has `{key}`")
    return is_learnt


def _flag(holder: Mapping[str, Any], key: str, owner: str) -> bool | None:
    """The value of a flag, or None if it is not set."""
    value = holder.get(key)
    flag = _as_bool(value)
    if flag is None and value not in (None, ""):
        raise ValueError(f"{owner}'s {key} must be 0 or 1, not {value!r:.40}")
    return flag


def _as_bool(value: object) -> bool | None:
    """Read true, false, 0 or 1, also as a table's cell spells them. Anything else is None."""
    text = str(value).strip().lower()
    if text in ("true", "false"):
        return text == "true"
    try:
        number = float(text)
    except ValueError:
        return None
    return bool(number) if number in (0, 1) else None
