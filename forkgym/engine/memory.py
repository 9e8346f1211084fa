"""Estimate how much memory is free, and how many tokens fit into it."""

import ctypes
import os
import platform
import statistics
from pathlib import Path
from typing import Any

import psutil
import torch

from forkgym.engine.model_runner import ModelRunner
from forkgym.engine.network import Network

MOST_PACK_TOKENS = 32768
"""The cap on the automatic token budget, since larger packs are no faster."""
LEAST_PACK_TOKENS = 256

# The shares of the free memory that may be used. A GPU that runs out raises an error, from which
# the learner recovers. A computer that runs out kills the process, and it has other programs to
# run, so a CPU's shares are smaller.
_LEARNER_SHARE = {"cuda": 0.8, "cpu": 0.5}
_SAMPLER_SHARE = {"cuda": 0.5, "cpu": 0.25}
_CPU_PACK_TOKENS = 2048
_CPU_PACK_BYTES = (2**27, 5 * 2**30)
"""The least and the most bytes that a pack usually takes on a CPU, whatever a token's size."""
_M_MMAP_THRESHOLD, _LARGE_TENSOR_BYTES = -3, 2**18
_CGROUP_FILES = (
    ("memory.max", "memory.stat", "anon"),
    ("memory/memory.limit_in_bytes", "memory/memory.stat", "total_rss"),
)
"""For cgroup versions 2 and 1: the file with the memory limit, the file of statistics, and the
statistic that counts the memory which the kernel cannot reclaim."""


def free_bytes(device: torch.device) -> int:
    """Return how many bytes this process could still allocate on a device."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + cached, allowed - torch.cuda.memory_allocated(device))
    free = min(psutil.virtual_memory().available, *free_in_container(Path("/sys/fs/cgroup")), 2**62)
    return int(free) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def free_in_container(cgroup: Path) -> list[int]:
    """List the bytes left under a container's memory limits, since psutil sees the whole machine.

    The list is empty if there is no limit.
    """
    left = []
    for limit_file, usage_file, counter in _CGROUP_FILES:
        if (cgroup / limit_file).exists() and (cgroup / usage_file).exists():
            limit = (cgroup / limit_file).read_text().strip()
            used = dict(map(str.split, (cgroup / usage_file).read_text().splitlines()))
            if limit != "max":
                left.append(int(limit) - int(used.get(counter, 0)))
    return left


def give_back_freed_tensors() -> None:
    """Have glibc return a large tensor's memory to the system as soon as it is freed.

    FSDP's short-lived whole layers lie between its long-lived slices. In glibc's heap, the holes
    that they leave come to as much as a rank's weights and gradient together.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, _LARGE_TENSOR_BYTES)


def cache_tokens(network: Network, gigabytes: float | str) -> int:
    """Return how many tokens' keys and values the sampler may keep in `gigabytes`.

    With `auto`, the sampler gets a share of the free memory.
    """
    if isinstance(gigabytes, str):
        room = free_bytes(network.device) * _SAMPLER_SHARE.get(network.device.type, 0.25)
    else:
        room = gigabytes * 2**30
    return int(room / key_value_bytes(network))


def pack_tokens(network: Network, free: int, longest: int) -> int:
    """Choose the learner's token budget, given `free` bytes and the `longest` sequence's length."""
    # A prefix's keys and values are stored, and get a gradient in float32. Each layer also copies
    # them in front of a pack's own, and keeps that copy unless it is recomputed.
    copies = (1 if network.recomputes else 2) + 4 / network.dtype.itemsize
    prefix = longest * key_value_bytes(network) * copies
    room = free * _LEARNER_SHARE.get(network.device.type, 0.5) - prefix - network.head.peak_bytes
    token_bytes = activation_bytes(network, recompute=network.recomputes)
    if network.device.type == "cpu":
        room = min(room, _best_on_a_cpu(token_bytes, longest))
    tokens = max(LEAST_PACK_TOKENS, min(MOST_PACK_TOKENS, int(room / token_bytes)))
    # The budget is rounded down in coarse steps, so that a repeated run gets the same packs, and so
    # the same floating-point rounding.
    step = 2 ** (tokens.bit_length() - 2)
    return int(tokens // step * step)


def _best_on_a_cpu(token_bytes: int, longest: int) -> int:
    """Return the best size in bytes for a pack on a CPU, where larger ones wait on memory."""
    least, most = _CPU_PACK_BYTES
    usual = min(max(_CPU_PACK_TOKENS * token_bytes, least), most)
    return max(usual, 2 * longest * token_bytes)  # more is taken only to keep sequences whole


def key_value_bytes(network: ModelRunner) -> int:
    """Return the bytes that one token's keys and values take, over all layers."""
    layers = _layer_configs(network.config)
    mean_width = statistics.fmean(_attention_widths(layer)[1] for layer in layers)
    return int(2 * mean_width * network.config.num_hidden_layers * network.dtype.itemsize)


def activation_bytes(network: Network, *, recompute: bool) -> int:
    """Estimate, on the high side, the bytes that one token keeps for the backward pass."""
    config = network.config
    hidden, layers = config.hidden_size, config.num_hidden_layers
    query_width, key_width = _attention_widths(config)
    # Norms keep float32 values, whatever the precision of the rest.
    in_float32 = 6 * hidden + 2 * (query_width + key_width)
    in_own_dtype = 4 * hidden + 3 * (query_width + key_width) + 4 * _feed_forward_width(config)
    one_layer = 4 * in_float32 + network.dtype.itemsize * in_own_dtype
    kept = 4 * hidden * layers + one_layer if recompute else one_layer * layers
    return int(kept + one_layer)  # the backward pass's own buffers


def attention_heads(config: Any) -> int:
    """Return the number of a layer's query heads. It is 1 for a model without attention."""
    return _largest(config, "num_attention_heads") or 1


def _attention_widths(config: Any) -> tuple[int, int]:
    """Return the widths of a token's queries and of its keys, over all heads."""
    heads = attention_heads(config)
    width = _largest(config, "head_dim") or config.hidden_size // heads
    return heads * width, (_largest(config, "num_key_value_heads") or heads) * width


def _feed_forward_width(config: Any) -> int:
    dense = _largest(config, "intermediate_size") or 4 * config.hidden_size
    expert = _largest(config, "moe_intermediate_size") or dense
    return int(max(dense, (expert + config.hidden_size) * _largest(config, "num_experts_per_tok")))


def _layer_configs(config: Any) -> list[Any]:
    """Return each layer's config if the layers differ, as Gemma 4's do, or else the one config."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def _largest(config: Any, name: str) -> int:
    """Return the largest value of the size `name` among the layers, or 0 if the config lacks it."""
    sizes = (getattr(layer, name, None) or 0 for layer in _layer_configs(config))
    return int(max(max(size) if isinstance(size, list) else size for size in sizes))
