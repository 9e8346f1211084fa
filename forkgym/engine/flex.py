"""Attention over a trie as one FlexAttention kernel, which skips the blocks that no path joins."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.functional import pad

_BLOCK = 128


def block_mask(paths: Sequence[Sequence[int]], device: torch.device) -> Any:
    """A pack's slots are in depth-first order, so those below a slot directly follow it."""
    size = max(path[-1] for path in paths) + 1
    # Whole blocks, so that few lengths are compiled. A token of the padding sees only itself.
    ends = torch.arange(1, size + -size % _BLOCK + 1)
    for path in paths:
        ends[torch.tensor(path)] = path[-1] + 1
    ends = ends.to(device)

    def sees(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return (key <= query) & (query < ends[key])

    return create_block_mask(sees, None, None, len(ends), len(ends), device, BLOCK_SIZE=_BLOCK)


def attend(query: Tensor, key: Tensor, value: Tensor, mask: Any, scale: float | None) -> Tensor:
    size = query.shape[2]
    states = [pad(each, (0, 0, 0, -size % _BLOCK)) for each in (query, key, value)]
    kernel: Any = _compiled() if query.is_cuda else flex_attention
    output: Tensor = kernel(*states, block_mask=mask, scale=scale, enable_gqa=True)
    return output[:, :, :size].transpose(1, 2)


@cache
def _compiled() -> Any:
    return torch.compile(flex_attention, dynamic=True)
