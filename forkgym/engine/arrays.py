"""Small operations on the NumPy arrays in which the engine keeps tokens and slots."""

import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.signedinteger[Any]]

_LONG_RANGE = 128
"""The mean length from which `ranges` makes each range by itself, since that beats `np.repeat`."""


def id_array(ids: Sequence[int]) -> Ints:
    """Convert token ids to an array. The standard library reads a list twice as fast as NumPy."""
    return np.frombuffer(array.array("I", ids), dtype=np.int32)


def joined_ids(first: Ints, *more: Sequence[int]) -> Ints:
    """Concatenate token ids into a new array. Unlike `id_array`, this copies an array only once."""
    buffers = [ids if isinstance(ids, array.array) else array.array("I", ids) for ids in more]
    return np.frombuffer(bytearray().join([first.data, *buffers]), dtype=np.int32)


def common_length(first: Ints, second: Ints) -> int:
    """Return the length of the prefix that two arrays share."""
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


def ranges(starts: Sequence[int] | Ints, lengths: Sequence[int] | Ints) -> Ints:
    """Concatenate ranges of integers: `ranges([5, 0], [2, 3])` is `[5, 6, 0, 1, 2]`."""
    if sum(lengths) > _LONG_RANGE * len(lengths):
        pairs = zip(starts, lengths, strict=True)
        return np.concatenate([np.arange(start, start + count) for start, count in pairs])
    counts = np.asarray(lengths, dtype=np.int64)
    offsets = np.asarray(starts, dtype=np.int64) - (counts.cumsum() - counts)
    values = np.repeat(offsets, counts)
    values += np.arange(len(values))
    return values


def upload(values: NDArray[Any], device: torch.device) -> Tensor:
    """Put an array on a device as a tensor, without waiting for the device's work in progress."""
    return torch.from_numpy(values).to(device, non_blocking=True)
