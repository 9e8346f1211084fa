"""A rank's slice of a weight, and how the ranks put a weight together again.

As in FSDP, each rank has an equal run of a weight's rows. The last ranks may have fewer, or none.
"""

import math
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

_BUNDLE_BYTES = 2**24
"""Small weights are gathered together, up to this size, since each transfer has a fixed cost."""
_ALIGNMENT = 16


def own_rows(count: int) -> slice:
    """Return which of a weight's `count` rows this rank has."""
    start = min(count, dist.get_rank() * _rows_per_rank(count))
    return slice(start, min(count, start + _rows_per_rank(count)))


def sharded_like(parameter: DTensor, rows: Tensor) -> DTensor:
    """Make a tensor that is sharded as `parameter` is, from this rank's `rows` of it.

    Raises:
        ValueError: If the rows have another shape than the parameter's slice.
    """
    with torch.no_grad():
        own = parameter.to_local()
    if rows.shape != own.shape:
        raise ValueError(f"a slice has the shape {[*rows.shape]} in place of {[*own.shape]}")
    return DTensor.from_local(
        rows.to(own.device),
        parameter.device_mesh,
        parameter.placements,
        shape=parameter.shape,
        stride=parameter.stride(),
    )


def gathered(slices: Sequence[Tensor], counts: Sequence[int]) -> list[Tensor]:
    """Return whole weights, given this rank's slice of each and each one's number of rows.

    All ranks must call this together, for the same weights.
    """
    wholes: list[Tensor] = []
    bundle: list[tuple[Tensor, int]] = []
    size = 0
    for rows, count in zip(slices, counts, strict=True):
        whole_bytes = count * _row_bytes(rows)
        if bundle and size + whole_bytes > _BUNDLE_BYTES:
            wholes += _gathered_together(bundle)
            bundle, size = [], 0
        bundle.append((rows, count))
        size += whole_bytes
    return wholes + _gathered_together(bundle) if bundle else wholes


@torch.no_grad()
def _gathered_together(bundle: Sequence[tuple[Tensor, int]]) -> list[Tensor]:
    """Gather weights of any types in one transfer of bytes."""
    places, width = [], 0
    for rows, count in bundle:
        start = math.ceil(width / _ALIGNMENT) * _ALIGNMENT
        width = start + _rows_per_rank(count) * _row_bytes(rows)
        places.append(slice(start, width))
    own = torch.empty(width, dtype=torch.uint8, device=bundle[0][0].device)
    for (rows, _), place in zip(bundle, places, strict=True):
        own[place].view(rows.dtype)[: rows.numel()] = rows.flatten()
    by_rank = own.new_empty(dist.get_world_size(), width)
    dist.all_gather(list(by_rank), own)
    return [
        by_rank[:, place].flatten().view(rows.dtype).view(-1, *rows.shape[1:])[:count]
        for (rows, count), place in zip(bundle, places, strict=True)
    ]


def _rows_per_rank(count: int) -> int:
    return math.ceil(count / dist.get_world_size())


def _row_bytes(rows: Tensor) -> int:
    return math.prod(rows.shape[1:]) * rows.itemsize
