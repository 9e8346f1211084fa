"""Decide which of vLLM's backends for weight transfer a server is started with."""

from typing import Literal

from forkgym.harness.backends.cards import visible_cards
from forkgym.harness.config.schema import RunConfig, TrainConfig


def transfer_backend(config: RunConfig, devices: str | None) -> Literal["nccl", "ipc"] | None:
    """The backend for a server on these `CUDA_VISIBLE_DEVICES`, or None if it needs none.

    The first rank sends. So a server on that rank's card takes CUDA IPC, and all others take NCCL,
    including those that share another rank's card.
    """
    if not isinstance(config, TrainConfig) or config.learner.lora_rank:
        return None
    asked = config.vllm.weight_sync
    if asked == "nccl":
        return "nccl"
    if asked == "ipc":
        return "ipc"
    if asked or not devices or config.compute.device == "cpu":
        return None
    return "ipc" if _senders_position(config) in card_positions(devices) else "nccl"


def card_positions(devices: str) -> list[int | None]:
    """The number that torch has in this process for each of these cards, if it can see the card."""
    visible = [card.name for card in visible_cards()]
    names = [name.strip() for name in devices.split(",")]
    return [visible.index(name) if name in visible else None for name in names]


def _senders_position(config: TrainConfig) -> int:
    _, _, index = config.compute.device.partition(":")
    return int(index) if index.isdecimal() else 0
