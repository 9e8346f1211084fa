"""Attention over a trie on any device: blocks of queries, each over the keys on its own paths."""

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from forkgym.engine.arrays import upload
from forkgym.engine.attention import Ancestry, sees, softmax_attention

QUERIES_PER_BLOCK = 1024


class Blocks:
    """Masked attention for one pass, block by block. A call has the shapes of `Plan.attend`."""

    def __init__(self, ancestry: Ancestry, window: int | None, device: torch.device) -> None:
        self._window = window
        self._ends = upload(ancestry.ends, device)
        self._positions = upload(ancestry.positions, device)
        self._blocks: list[tuple[Tensor, Tensor]] = []
        for start in range(ancestry.prefix, len(ancestry), QUERIES_PER_BLOCK):
            stop = min(start + QUERIES_PER_BLOCK, len(ancestry))
            is_seen = ancestry.ends[:stop] > start
            if window:
                is_seen &= ancestry.positions[:stop] > ancestry.positions[start:stop].min() - window
            queries = upload(np.arange(start, stop), device)
            self._blocks.append((queries, upload(np.flatnonzero(is_seen), device)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        def attend(own: Tensor, key: Tensor, value: Tensor, rows: Tensor, seen: Tensor) -> Tensor:
            mask = sees(rows, seen, self._ends, self._positions, self._window)
            key, value = key.index_select(2, seen), value.index_select(2, seen)
            return softmax_attention(own, key, value, mask, scale)

        # Together, the blocks' masks and copies of their keys would grow with the square of the
        # length. So the backward pass makes them again, one at a time.
        outputs = [
            checkpoint(attend, own, key, value, *block, use_reentrant=False)
            for own, block in zip(query.split(QUERIES_PER_BLOCK, dim=2), self._blocks, strict=True)
        ]
        return torch.cat(outputs, dim=1)
