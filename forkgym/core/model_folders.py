"""Resolve a model's name to its adapter and base model, with a clear error if it cannot load."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from forkgym.core.errors import ForkgymError, UsageError


def adapter_config(name: str) -> dict[str, Any]:
    """Read peft's config from an adapter folder. Any other name gives an empty dict."""
    with loading(name):
        config = Path(name) / "adapter_config.json"
        return dict(json.loads(config.read_text("utf-8"))) if config.is_file() else {}


def base_of(name: str) -> str:
    """The model under an adapter folder; any other name is its own base."""
    return str(adapter_config(name).get("base_model_name_or_path") or name)


@contextmanager
def loading(name: str) -> Iterator[None]:
    """Turn a library's failure to load the model `name` into a one-line `UsageError`."""
    try:
        yield
    except (ForkgymError, MemoryError):
        raise
    except Exception as error:  # the hub, the tokenizers and safetensors share no base class
        lines = str(error).strip().splitlines()
        cause = lines[0] if lines else type(error).__name__
        hint = "" if os.path.isdir(name) else " It must be a folder or a Hugging Face model id."
        raise UsageError(f"Cannot load the model {name!r}.{hint} ({cause})") from None
