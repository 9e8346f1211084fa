"""A turn's token ids as text, if the run's tokenizer is on this machine."""

import contextlib
import functools
from pathlib import Path
from typing import Any

from forkgym.core.redaction import masked_pieces
from forkgym.core.tree import Turn
from forkgym.harness.runs import checkpoints
from forkgym.harness.runs.folder import StoredRun

_FILE = "tokenizer.json"


def spelt(run: StoredRun, turn: Turn, *, is_added: bool) -> dict[str, Any]:
    """A turn's new context as text, and each reply token's text, log-probability and advantage.

    Without a tokenizer, the ids stand for the texts, and `is_spelt` is false.

    Args:
        run: The run, whose checkpoint or model has the tokenizer.
        turn: The turn.
        is_added: Whether the turn was made in the viewer, and so perhaps by another model.
    """
    ids = turn.context_ids + turn.action_ids
    cut = len(turn.context_ids)
    texts = _decoded(_tokenizer(_file(run)), ids) if ids else []
    if texts and is_added and not _says_the_reply("".join(texts[cut:]), turn):
        texts = None
    pieces = [f"{id} " for id in ids] if texts is None else masked_pieces(texts)
    advantages = [value for length, value in turn.advantages for _ in range(length)]
    advantages = advantages or [None] * turn.action_length
    columns = (pieces[cut:], map(_short, turn.logprobs), map(_short, advantages))
    return {
        "is_spelt": texts is not None,
        "context": "".join(pieces[:cut]),
        "tokens": [*zip(*columns, strict=True)],
    }


def _short(number: float | None) -> float | None:
    """Drop the digits that the page does not show, which would fill most of a report."""
    return None if number is None else float(f"{number:.6g}")


def _says_the_reply(text: str, turn: Turn) -> bool:
    """Whether decoded ids hold a turn's reply. Those of another vocabulary come out as nonsense."""
    if turn.message is None:
        return True
    words = [*turn.message.content.split(), *(call.name for call in turn.message.tool_calls)]
    return all(word in text for word in words)


def _decoded(tokenizer: Any, ids: list[int]) -> list[str] | None:
    """Each id's text. A character of several tokens shows with its last one."""
    if tokenizer is None:
        return None
    from tokenizers.decoders import DecodeStream

    stream = DecodeStream(skip_special_tokens=False)
    return [stream.step(tokenizer, id) or "" for id in ids]


def _file(run: StoredRun) -> Path | None:
    """The tokenizer of the run's last checkpoint, or else of its model."""
    model = str(run.config["model"])
    for folder in filter(None, (checkpoints.latest(run.folder), Path(model))):
        if (folder / _FILE).is_file():
            return folder / _FILE
    with contextlib.suppress(ImportError, ValueError):
        from huggingface_hub import try_to_load_from_cache

        if isinstance(cached := try_to_load_from_cache(model, _FILE), str):
            return Path(cached)
    return None


@functools.lru_cache(2)
def _tokenizer(path: Path | None) -> Any:
    try:
        from tokenizers import Tokenizer

        return path and Tokenizer.from_file(str(path))
    except Exception:  # it raises nothing narrower, and the ids will do
        return None
