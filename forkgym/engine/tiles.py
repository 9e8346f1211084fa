"""Attention over a trie on a CPU, without copies of the keys and almost without masks.

In depth-first order, the queries that see a run of keys are consecutive. So attention falls into
rectangular tiles, most of which are wholly visible or plainly causal. Each tile goes through
torch's flash kernel, and the results are merged by their log-sum-exps, as in ring attention.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkgym.engine.arrays import Ints
from forkgym.engine.attention import Ancestry, sees

# What `scaled_dot_product_attention` calls on a CPU. Only these return the log-sum-exp.
flash = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
_flash_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

FEW_KEYS = 96
"""The length below which chains of keys share a masked tile, as a call costs more than they do."""
KEYS_IN_A_WINDOW = 256
"""Under a sliding window, the most keys in a tile. Only the tiles at its edges need masks."""
_MOST_CAUSAL_QUERIES = 128
_FEW_QUERIES = 192
"""Under this many queries, the kernel's backward pass is faster in float32 than in bfloat16."""
_HIDDEN = -1e30
"""The mask's value for a hidden key.

It is finite, since the kernel reports a log-sum-exp of 0 for a query whose keys are all at -inf.
"""
_NONE, _SOME, _ALL = 0, 1, 2


class _Tile(NamedTuple):
    """A rectangle of queries and keys, which one call of the flash kernel computes."""

    queries: slice
    keys: slice
    is_causal: bool = False
    mask: Tensor | None = None


def fits(query: Tensor, value: Tensor) -> bool:
    """Whether the CPU's flash kernel can take these queries and values."""
    return query.is_cpu and query.shape[-1] == value.shape[-1]


class Tiles:
    """Tiled attention with the mask of one pass. A call has the shapes of `Plan.attend`.

    A *chain* is a range of keys whose descendants end together, so that no sequence forks inside
    it.
    """

    def __init__(
        self, ancestry: Ancestry, window: int | None, dtype: torch.dtype, rows: Ints | None = None
    ) -> None:
        """Plan the tiles. With `rows`, only those tokens attend, and the others' outputs are 0."""
        self._ancestry, self._window, self._dtype = ancestry, window, dtype
        self._rows = None if rows is None else torch.from_numpy(np.unique(rows))
        self._queries: Ints = np.arange(ancestry.prefix, len(ancestry))
        if self._rows is not None:
            self._queries = self._queries[self._rows.numpy()]
        self._tiles = [tile for keys in self._key_ranges() for tile in self._tiles_of(*keys)]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
        own = query if self._rows is None else query.index_select(2, self._rows)
        output: Tensor = _TiledAttention.apply(own, key, value, self._tiles, scale)  # type: ignore[no-untyped-call]
        if self._rows is None:
            return output
        return torch.zeros_like(query.transpose(1, 2)).index_copy(1, self._rows, output)

    def _key_ranges(self) -> Iterator[tuple[int, int]]:
        """Yield the ranges of keys to tile: each long chain by itself, and short ones in groups."""
        ancestry = self._ancestry
        forks = np.flatnonzero(np.diff(ancestry.ends)) + 1
        edges = {0, ancestry.prefix, len(ancestry), *forks.tolist()}
        if self._window:
            edges.update(range(0, len(ancestry), KEYS_IN_A_WINDOW))
        group_start = 0
        for start, stop in itertools.pairwise(sorted(edges)):
            if stop - start >= FEW_KEYS and group_start < start:
                yield group_start, start
                group_start = start
            if stop - group_start >= FEW_KEYS or stop == len(ancestry):
                yield group_start, stop
                group_start = stop

    def _tiles_of(self, start: int, stop: int) -> Iterator[_Tile]:
        """Yield the tiles that cover the keys from `start` up to `stop`."""
        ancestry, keys = self._ancestry, slice(start, stop)
        ends, positions = ancestry.ends[keys], ancestry.positions[keys]
        below = self._queries_in(start, int(ends.max()))
        queries = self._queries[below]
        is_chain = ends.min() == ends.max()
        seen = np.where(is_chain & (queries >= stop), _ALL, _SOME)
        if self._window:
            earliest = ancestry.positions[queries] - self._window + 1
            seen[earliest > positions.min()] = _SOME
            seen[earliest > positions.max()] = _NONE
        edges = [0, *(np.flatnonzero(np.diff(seen)) + 1), len(queries)]
        for first, last in itertools.pairwise(edges):
            if first == last or seen[first] == _NONE:
                continue
            own = slice(below.start + first, below.start + last)
            if seen[first] == _ALL:
                yield _Tile(own, keys)
            elif is_chain and not self._window:
                yield from self._causal_tiles(start, stop)
            else:
                yield self._masked_tile(own, keys)

    def _causal_tiles(self, start: int, stop: int) -> Iterator[_Tile]:
        """Yield the tiles for a chain's attention to itself.

        A long chain is cut in halves, since the kernel skips little of the work above the diagonal.
        """
        own, keys = self._queries_in(start, stop), slice(start, stop)
        count = own.stop - own.start
        if count > _MOST_CAUSAL_QUERIES:
            middle = int(self._queries[own.start + count // 2])
            yield from self._causal_tiles(start, middle)
            yield _Tile(self._queries_in(middle, stop), slice(start, middle))
            yield from self._causal_tiles(middle, stop)
        elif count == stop - start:
            yield _Tile(own, keys, is_causal=True)
        else:
            yield self._masked_tile(own, keys)

    def _masked_tile(self, queries: slice, keys: slice) -> _Tile:
        ancestry, columns = self._ancestry, np.arange(keys.start, keys.stop)
        rows = self._queries[queries]
        visible = sees(rows, columns, ancestry.ends, ancestry.positions, self._window)
        mask = torch.where(torch.from_numpy(visible), 0.0, _HIDDEN).to(self._dtype)
        return _Tile(queries, keys, mask=mask)

    def _queries_in(self, start: int, stop: int) -> slice:
        """Return the slice of the queries whose own keys are from `start` up to `stop`."""
        first, last = self._queries.searchsorted([start, stop]).tolist()
        return slice(first, last)


def _grouped(states: Tensor, key_heads: int) -> Tensor:
    """Reshape [1, heads, tokens, width] to [key heads, query heads for each, tokens, width]."""
    return torch.unflatten(states[0], 0, (key_heads, -1))


def _inputs(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Group the query heads by key head, and give each query head a view of its keys and values.

    The kernel has one thread for each key head, so the views let it use more threads.
    """
    query = _grouped(query, key.shape[1])
    key, value = (each[0, :, None].expand(-1, query.shape[1], -1, -1) for each in (key, value))
    return query, key, value


class _TiledAttention(torch.autograd.Function):
    """Attention as a merge of tiles, with a backward pass that goes tile by tile too."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, tiles: list[_Tile], scale: float | None
    ) -> Tensor:
        """Compute each tile, and merge the results by their log-sum-exps."""
        _, heads, tokens, width = query.shape
        output = torch.zeros(1, tokens, heads, width)
        merged = _grouped(output.transpose(1, 2), key.shape[1])
        totals = torch.full(merged.shape[:3], -torch.inf)
        queries, keys, values = _inputs(query, key, value)
        for rows, columns, is_causal, mask in tiles:
            states = (queries[:, :, rows], keys[:, :, columns], values[:, :, columns])
            part, total = flash(*states, is_causal=is_causal, attn_mask=mask, scale=scale)
            totals[:, :, rows] = torch.logaddexp(totals[:, :, rows], total)
            share = (total - totals[:, :, rows]).exp()
            merged[:, :, rows].lerp_(part.float(), share[..., None])
        output = output.to(query.dtype)
        ctx.save_for_backward(query, key, value, output, totals)
        ctx.tiles, ctx.scale = tiles, scale
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        """Add up each tile's share of the gradients for the queries, keys and values."""
        query, key, value, output, totals = ctx.saved_tensors
        queries, keys, values = _inputs(query, key, value)
        gradient, output = (
            _grouped(each.transpose(1, 2), key.shape[1]) for each in (gradient, output)
        )
        for_query, for_key, for_value = (
            torch.zeros_like(each, dtype=torch.float32) for each in (query, key, value)
        )
        for_queries = _grouped(for_query, key.shape[1])
        for rows, columns, is_causal, mask in ctx.tiles:
            # Given the merged output and log-sum-exp, the kernel gives this tile's exact share.
            states = (queries[:, :, rows], keys[:, :, columns], values[:, :, columns])
            given: tuple[Tensor, ...] = (gradient[:, :, rows], *states, output[:, :, rows])
            if rows.stop - rows.start < _FEW_QUERIES:
                given = tuple(each.float() for each in given)
                mask = None if mask is None else mask.float()
            options = {"attn_mask": mask, "scale": ctx.scale}
            found = _flash_backward(*given, totals[:, :, rows], 0, is_causal, **options)
            for_queries[:, :, rows].add_(found[0])
            for_key[0, :, columns].add_(found[1].sum(1))
            for_value[0, :, columns].add_(found[2].sum(1))
        return for_query, for_key, for_value, None, None
