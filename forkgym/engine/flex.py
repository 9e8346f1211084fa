"""Attention over a trie as one FlexAttention kernel, which skips the blocks that no path joins."""

from functools import cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention
from torch.nn.functional import pad

from forkgym.engine.arrays import Ints, upload
from forkgym.engine.attention import Ancestry

BLOCK = 128
_MOST_COMPILATIONS = 64
"""The limit on compilations of the kernel, raised from torch's default of 8.

One is needed for each shape of heads, precision and need of gradients.
"""


class Flex:
    """FlexAttention with the block mask of one pass. A call has the shapes of `Plan.attend`."""

    def __init__(self, ancestry: Ancestry, window: int | None, device: torch.device) -> None:
        self.mask = block_mask(ancestry, window, device)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        size = query.shape[2]
        states = [pad(each, (0, 0, 0, _padding(each.shape[2]))) for each in (query, key, value)]
        kernel: Any = _compiled() if query.is_cuda else flex_attention
        with torch._dynamo.config.patch(recompile_limit=_MOST_COMPILATIONS):
            output: Tensor = kernel(*states, block_mask=self.mask, scale=scale, enable_gqa=True)
        return output[:, :, :size].transpose(1, 2)


def block_mask(ancestry: Ancestry, window: int | None, device: torch.device) -> BlockMask:
    """Build FlexAttention's block mask for a pass.

    Blocks are classified by their least and greatest values, so no pair of tokens is looked at.
    """
    # A query of the padding repeats the last real one, and no query sees a key of the padding.
    queries = _padded(np.arange(ancestry.prefix, len(ancestry)), "edge")
    ends = _padded(ancestry.ends, "constant")
    positions = _padded(ancestry.positions, "edge")
    earliest = positions[queries] - window + 1 if window else np.zeros_like(queries)

    first_query, last_query = (each[:, None] for each in _bounds(queries))
    least_earliest, greatest_earliest = (each[:, None] for each in _bounds(earliest))
    first_key, last_key = _bounds(np.arange(len(ends)))
    least_end, greatest_end = _bounds(ends)
    least_position, greatest_position = _bounds(positions)
    sees_some = (first_key <= last_query) & (first_query < greatest_end)
    sees_some &= least_earliest <= greatest_position
    sees_all = (last_key <= first_query) & (last_query < least_end)
    sees_all &= greatest_earliest <= least_position

    # All that varies is in tensors, so that one compiled kernel serves every pack and window.
    number_of, end_of, position_of, earliest_of = (
        upload(each.astype(np.int32), device) for each in (queries, ends, positions, earliest)
    )

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        is_ancestor = (key <= number_of[query]) & (number_of[query] < end_of[key])
        return is_ancestor & (earliest_of[query] <= position_of[key])

    return BlockMask.from_kv_blocks(
        *_listed(sees_some & ~sees_all, device),
        *_listed(sees_all, device),
        BLOCK_SIZE=BLOCK,
        mask_mod=sees,
    )


def _padding(size: int) -> int:
    """Return the padding that brings `size` tokens up to whole blocks.

    There are at least two blocks, since torch compiles anew for a size of one.
    """
    return max(-size % BLOCK, 2 * BLOCK - size)


def _padded(values: Ints, mode: Any) -> Ints:
    padded: Ints = np.pad(values, (0, _padding(len(values))), mode)
    return padded


def _bounds(values: Ints) -> tuple[Ints, Ints]:
    blocks = values.reshape(-1, BLOCK)
    return blocks.min(axis=1), blocks.max(axis=1)


def _listed(chosen: NDArray[np.bool_], device: torch.device) -> tuple[Tensor, Tensor]:
    """For each block of queries, count the chosen blocks of keys, and list them first."""
    counts = chosen.sum(axis=1, dtype=np.int32)
    order = np.argsort(~chosen, axis=1, kind="stable").astype(np.int32)
    return upload(counts[None, None], device), upload(order[None, None], device)


@cache
def _compiled() -> Any:
    # Without `fullgraph`, a failure to compile would silently run the quadratic reference code.
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)
