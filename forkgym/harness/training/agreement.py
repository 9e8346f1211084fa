"""Make sure that all ranks train the same model in the same way, and see the same run folder.

A rank with other weights or another learning rate would raise no error: it would only add a wrong
gradient, or drift away from the others.
"""

import contextlib
import importlib.metadata
import os
import secrets
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.engine.settings import place
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.runs import resume, sources
from forkgym.harness.training.algorithm import Algorithm

_FROM_THE_FIRST = ("out", "learner", "sampling", "compute", "vllm")
"""The settings that the other ranks read and that the first may have filled in, as `auto` does."""
_PACKAGES = ("torch", "transformers", "peft")
_SECONDS_TO_APPEAR = 5
"""A network file system may take a moment to show another host's new file."""


@contextlib.contextmanager
def with_other_ranks() -> Iterator[None]:
    """Hold this around a whole run. On several ranks, the failure of any then ends all."""
    if place()[1] == 1:
        yield
        return
    from forkgym.engine.lifelines import lifelines

    with lifelines().run():
        yield


def check_ranks(config: TrainConfig, algorithm: Algorithm) -> None:
    """On the first rank, raise `UsageError` if another has other settings, code or weights."""
    if place()[1] == 1:
        return
    from forkgym.engine.lifelines import lifelines

    own = _facts(config, algorithm)
    for rank, theirs in lifelines().ask("What do you train?").items():
        if differences := _differences(own, theirs):
            raise UsageError(
                f"{rank} does not agree with the first: {'; '.join(differences)}. Every host needs "
                "the same config, packages and model."
            )


def send_settings(config: TrainConfig, folder: Path) -> None:
    """On the first rank, send the final settings, and check that all ranks see the run's folder."""
    if place()[1] == 1:
        return
    from forkgym.engine.lifelines import lifelines

    settings = {name: getattr(config, name) for name in _FROM_THE_FIRST} | {"out": str(folder)}
    mark = folder / f".shared-{secrets.token_hex(8)}"
    mark.touch()
    try:
        answers = lifelines().ask(mark)
    finally:
        mark.unlink()
    for rank, is_seen in answers.items():
        if not is_seen:
            raise UsageError(
                f"{rank} does not see the first rank's folder {folder}, where the checkpoints go. "
                "Give an --out that all hosts share at the same path. A dry run needs such a "
                "working directory."
            )
    lifelines().share(settings)


def agreed_config(config: TrainConfig, algorithm: Algorithm) -> TrainConfig:
    """On another rank, answer `check_ranks` and `send_settings`, and return the config to use."""
    from forkgym.engine.lifelines import lifelines

    own = _facts(config, algorithm)
    lifelines().answer(lambda _: own)
    lifelines().answer(_appears)
    settings = lifelines().share(None)
    settings["compute"] = settings["compute"].model_copy(update={"device": config.compute.device})
    return config.model_copy(update=settings)


def announce_stage(changes: dict[str, Any] | None) -> None:
    """On the first rank, begin the warm start or the RL after it, or with None leave it out.

    `changes` are the settings that the other ranks cannot know, such as the model to go on from.
    """
    if place()[1] > 1:
        from forkgym.engine.lifelines import lifelines

        lifelines().share(changes)


def next_stage() -> dict[str, Any] | None:
    """On another rank, wait for `announce_stage`, and return what it was given."""
    from forkgym.engine.lifelines import lifelines

    changes: dict[str, Any] | None = lifelines().share(None)
    return changes


def _facts(config: TrainConfig, algorithm: Algorithm) -> dict[str, Any]:
    """All that must be equal on the ranks. Files count by their content, and not by their place."""
    from forkgym.engine.rendezvous import is_one_host

    facts = resume.fixed_settings(config)
    if is_one_host():  # where equal paths mean equal files
        return facts
    for key, value in facts.items():
        if isinstance(value, str) and os.path.isabs(value):
            facts[key] = "a file"
    facts.pop("model", None)
    if config.teacher_model:
        facts.pop("teacher", None)
    facts |= {f"the version of {name}": importlib.metadata.version(name) for name in _PACKAGES}
    hashes = sources.of_learner(config, algorithm.parts)
    return facts | {f"the hash of {name}": value for name, value in hashes.items()}


def _differences(first: Mapping[str, Any], other: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} is {other.get(key, 'missing')} there and {first.get(key, 'missing')} on the first"
        for key in sorted(first.keys() | other.keys())
        if first.get(key) != other.get(key)
    ]


def _appears(file: Path) -> bool:
    deadline = time.monotonic() + _SECONDS_TO_APPEAR
    while not file.exists():
        if time.monotonic() > deadline:
            return False
        # Listing a folder makes an NFS client forget that a name in it was missing.
        for folder in reversed(file.parents):
            with contextlib.suppress(OSError):
                os.listdir(folder)
        time.sleep(0.2)
    return True
