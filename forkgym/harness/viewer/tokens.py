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


class TokenDecoder:
    """Decodes turns with the run's tokenizer, or shows the bare ids if it is not found."""

    def __init__(self, run: StoredRun) -> None:
        self._run = run

    def spell(self, turn: Turn) -> dict[str, Any]:
        """A turn's context as text, and each reply token's text, log-probability and advantage."""
        if not turn.action_ids:
            return {"context": "", "fresh": False, "tokens": []}
        advantages = [value for length, value in turn.advantages for _ in range(length)]
        texts = self._texts(turn.context_ids + turn.action_ids)
        cut = len(turn.context_ids)
        columns = (texts[cut:], turn.logprobs, advantages or [None] * len(turn.action_ids))
        return {
            "context": "".join(texts[:cut]),
            "fresh": turn.extends is None,
            "tokens": [*zip(*columns, strict=True)],
        }

    def _texts(self, ids: list[int]) -> list[str]:
        if not (tokenizer := _tokenizer(self._file())):
            return [f"{id} " for id in ids]
        from tokenizers.decoders import DecodeStream

        # A character of several tokens shows with its last one.
        stream = DecodeStream(skip_special_tokens=False)
        return masked_pieces([stream.step(tokenizer, id) or "" for id in ids])

    def _file(self) -> Path | None:
        model = str(self._run.config["model"])
        for folder in filter(None, (checkpoints.latest(self._run.folder), Path(model))):
            if (folder / _FILE).is_file():
                return folder / _FILE
        with contextlib.suppress(ImportError, ValueError):
            from huggingface_hub import try_to_load_from_cache

            if isinstance(cached := try_to_load_from_cache(model, _FILE), str):
                return Path(cached)
        return None


@functools.lru_cache(1)
def _tokenizer(path: Path | None) -> Any:
    try:
        from tokenizers import Tokenizer

        return path and Tokenizer.from_file(str(path))
    except Exception:  # it raises nothing narrower, and the ids will do
        return None
