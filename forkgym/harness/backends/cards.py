"""Find this machine's GPUs without initialising CUDA, which would take memory on the first."""

import math
import os
import shutil
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from forkgym.core.errors import UsageError, describe
from forkgym.harness.config.schema import RunConfig, TrainConfig

_QUERY = ("--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits")
_QUERY_SECONDS = 60


@dataclass(frozen=True)
class Card:
    """One GPU."""

    name: str
    """What `CUDA_VISIBLE_DEVICES` calls it."""
    total: int
    free: int
    """Its memory in bytes. Both are 0 where the driver does not tell, as for a MIG instance."""


def visible_cards() -> list[Card]:
    """The GPUs that this process may use, in the order in which CUDA numbers them."""
    listed = _listed_cards()
    by_index = {card.name: card for card in listed.values()}
    sizes = {card.total for card in listed.values()}
    if len(sizes) > 1 and os.environ.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID":
        # CUDA may then number them otherwise than the driver does, so any could be the smallest.
        smallest = min(listed.values(), key=lambda card: card.total)
        by_index = {name: replace(smallest, name=name) for name in by_index}
    names = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(by_index))
    cards = []
    for name in map(str.strip, names.split(",")):
        uuids = [uuid for uuid in listed if name.startswith("GPU-") and uuid.startswith(name)]
        if name in by_index:
            cards.append(by_index[name])
        elif len(uuids) == 1:  # CUDA takes the start of a UUID, and vLLM only a whole one
            cards.append(replace(listed[uuids[0]], name=uuids[0]))
        elif name.startswith("MIG-"):
            cards.append(Card(name, 0, 0))
        else:
            break  # as CUDA does at an entry that names no card
    return list(dict.fromkeys(cards))


def _listed_cards() -> dict[str, Card]:
    """The driver's cards by their UUIDs. A machine without NVIDIA's driver has none."""
    if not (program := shutil.which("nvidia-smi")):
        return {}
    try:
        answer = subprocess.run(
            [program, *_QUERY], capture_output=True, text=True, timeout=_QUERY_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise UsageError(f"Cannot list the GPUs: {describe(error)}") from None
    if answer.returncode:  # the program is installed, but there is no driver or no card
        return {}
    rows = [line.split(", ") for line in answer.stdout.splitlines() if line.count(", ") == 3]
    return {uuid: Card(index, _bytes(total), _bytes(free)) for index, uuid, total, free in rows}


def _bytes(mebibytes: str) -> int:
    return int(mebibytes) * 2**20 if mebibytes.isdecimal() else 0


def flag_value(args: Sequence[str], *names: str) -> float | None:
    """The number that `vllm.args` gives a flag with one of these names. The last one counts."""
    words = [word for arg in args for word in arg.split("=", 1)]
    found = None
    for name, value in pairwise(words):
        if name.replace("_", "-") in names:
            try:
                found = float(value)
            except ValueError:
                raise UsageError(f"vllm.args: {name} takes a number, not {value!r}.") from None
    return found


def cards_per_server(args: Sequence[str]) -> int | None:
    """How many GPUs a server with these flags computes on, or None if no flag says so."""
    sizes = [
        flag_value(args, f"--{kind}-parallel-size", f"-{kind[0]}p")
        for kind in ("tensor", "pipeline", "data")
    ]
    given = [size for size in sizes if size is not None]
    if not all(size.is_integer() and size > 0 for size in given):
        raise UsageError("vllm.args: a parallel size must be a whole number, from 1.")
    return int(math.prod(given)) if given else None


def server_devices(config: RunConfig) -> tuple[str, ...]:
    """Each started server's `CUDA_VISIBLE_DEVICES`, or nothing where they compute on the CPU.

    Unless `vllm.devices` says otherwise, each server gets cards of its own. They are the first if
    the servers sleep, and otherwise the first that no learner takes. If learners take all, a
    server that `vllm.args` limits to a share of its card may sit beside one.

    Raises:
        UsageError: If there are too few cards for that.
    """
    vllm = config.vllm
    if vllm.devices or not vllm.start or os.environ.get("VLLM_TARGET_DEVICE") == "cpu":
        return vllm.devices
    names = [card.name for card in visible_cards()]
    if not names:
        return ()
    taken = [] if vllm.sleep else _positions_of_learners(config)
    is_room_left = flag_value(vllm.args, "--gpu-memory-utilization") is not None
    if is_room_left and len(taken) == len(names):  # the user has planned for a shared card
        taken = []
    left = [name for position, name in enumerate(names) if position not in taken]
    width = cards_per_server(vllm.args) or 1
    if vllm.start * width > len(left):
        beside = f", of which the learners take {len(names) - len(left)}" if taken else ""
        raise UsageError(
            f"vllm.start = {vllm.start} needs {vllm.start * width} of this machine's GPUs. It has "
            f"{len(names)}{beside}. Let --gpus {len(names)} divide them, or set vllm.sleep to "
            "take turns with the learners, or name the servers' cards in vllm.devices."
        )
    return tuple(",".join(left[n * width : (n + 1) * width]) for n in range(vllm.start))


def _positions_of_learners(config: RunConfig) -> Sequence[int]:
    """Which of the visible cards this machine's learners take."""
    if not isinstance(config, TrainConfig) or config.compute.device == "cpu":
        return []
    _, _, index = config.compute.device.partition(":")
    if index.isdecimal():
        return [int(index)]
    return range(int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
