"""What a model's name stands for, and one clear message when it stands for nothing."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from forkgym.core.errors import ForkgymError, UsageError


def base_of(name: str) -> str:
    """The model under an adapter folder; any other name is its own base."""
    config = Path(name) / "adapter_config.json"
    if not config.is_file():
        return name
    with loading(name):
        return str(json.loads(config.read_text("utf-8"))["base_model_name_or_path"])


@contextmanager
def loading(name: str) -> Iterator[None]:
    try:
        yield
    except (ForkgymError, MemoryError):
        raise
    except Exception as error:  # the hub, the tokenizers and safetensors share no base class
        cause = (str(error).strip().splitlines() or [type(error).__name__])[0]
        hint = "" if Path(name).is_dir() else " It must be a folder or a Hugging Face model id."
        raise UsageError(f"Cannot load the model {name!r}.{hint} ({cause})") from None
