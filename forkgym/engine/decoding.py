"""Attention of each running sequence's newest token to its cached keys and values."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from forkgym.engine import tiles
from forkgym.engine.arrays import Ints, common_length, upload

# What one call of a kernel costs, and the most that it may gather, in bytes of keys and values.
CALL_BYTES = {"cpu": 2**19, "cuda": 2**26}
GATHER_BYTES = {"cpu": 2**24, "cuda": 2**30}
_SHARED_KEY_COST = 0.2
"""The cost to each row of a key that its group shares, relative to reading the key from memory."""

Kernel = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""An attention function of [rows, heads, width] queries, the cache's pools of keys and of values,
and the scale."""


class _Group(NamedTuple):
    """Neighbouring rows that attend in one call. Their `common` prefix is read only once."""

    start: int
    stop: int
    common: int


class DecodeBatch:
    """The running sequences' cache slots, in a table on the device that gains a column per token.

    It is built anew only when a sequence joins or leaves, so the host's work for a token does not
    depend on the lengths of the contexts.
    """

    def __init__(
        self, paths: Sequence[Ints], room: int, device: torch.device, key_bytes: int
    ) -> None:
        """Build the table, and group its rows for the attention kernel.

        Args:
            paths: Each sequence's slots in the cache.
            room: The greatest length that any sequence will reach.
            device: The model's device.
            key_bytes: The size of a token's keys and values in one layer.
        """
        kind = device.type if device.type in CALL_BYTES else "cuda"
        self._call_cost = CALL_BYTES[kind] / key_bytes
        self._most_keys = GATHER_BYTES[kind] // key_bytes
        # Only the CPU's kernel can merge the attention to a common prefix with that to the rest.
        shares = device.type == "cpu"
        ranks = [path.tobytes() if shares else len(path) for path in paths]
        self.order = sorted(range(len(paths)), key=ranks.__getitem__)
        """For each row, the index of its sequence in `paths`."""
        paths = [paths[number] for number in self.order]
        self.lengths = np.array([len(path) for path in paths])
        # A row's newest token never counts as shared, since the kernel needs a key in each part.
        earlier = itertools.pairwise(path[:-1] for path in paths)
        self._shared = [common_length(*pair) if shares else 0 for pair in earlier]
        _, self._groups = self._cheapest_groups(0, len(paths))
        table = np.zeros((len(paths), room), dtype=np.int32)
        for row, path in zip(table, paths, strict=True):
            row[: len(path)] = path
        self._table = upload(table, device)

    def append(self, slots: Ints) -> None:
        """Add a slot to each row."""
        columns = upload(self.lengths[:, None], self._table.device)
        self._table.scatter_(1, columns, upload(slots[:, None], self._table.device))
        self.lengths = self.lengths + 1

    def kernel(self, window: int | None, dtype: torch.dtype, *, can_merge: bool) -> Kernel:
        """Make the attention function for the current token, for all layers with this window.

        `can_merge` says whether the CPU's flash kernel applies, which reads a common prefix once.
        """
        groups, longest = self._groups, int(self.lengths.max())
        if window and window < longest:
            groups = self._unshared_groups(window)
        elif not can_merge and any(group.common for group in groups):
            groups = self._unshared_groups(longest)
        parts = [(slice(g.start, g.stop), self._group_kernel(g, window, dtype)) for g in groups]

        def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
            outputs = [kernel(query[rows], keys, values, scale) for rows, kernel in parts]
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

        return attend

    def _unshared_groups(self, keys_per_row: int) -> list[_Group]:
        """Group the rows without common prefixes, as many as one call may gather the keys of."""
        step, rows = max(1, self._most_keys // keys_per_row), len(self.lengths)
        return [_Group(start, min(start + step, rows), 0) for start in range(0, rows, step)]

    def _group_kernel(self, group: _Group, window: int | None, dtype: torch.dtype) -> Kernel:
        device, rows = self._table.device, slice(group.start, group.stop)
        lengths = self.lengths[rows]
        firsts = np.maximum(group.common, lengths - (window or lengths))
        counts = lengths - firsts
        offsets = torch.arange(int(counts.max()), device=device)
        if (firsts == group.common).all():
            slots = self._table[rows, group.common : lengths.max()]
        else:
            slots = self._table[rows].gather(1, upload(firsts, device)[:, None] + offsets)
        mask = None
        if counts.min() < counts.max():
            is_padding = offsets >= upload(counts, device)[:, None, None, None]
            mask = torch.zeros_like(is_padding, dtype=dtype).masked_fill_(is_padding, -torch.inf)
        if not group.common:
            return partial(_attend_by_row, slots.flatten(), mask)
        common = self._table[group.start, : group.common]
        return partial(_attend_with_prefix, common, slots.flatten(), mask)

    def _cheapest_groups(self, start: int, stop: int) -> tuple[float, list[_Group]]:
        """Group the rows from `start` up to `stop`. Returns the cost in keys read, and the groups.

        The rows form one group, unless that is too large or it is cheaper to cut them where they
        share least.
        """
        rows, longest = stop - start, int(self.lengths[start:stop].max())
        whole = (rows * longest + self._call_cost, [_Group(start, stop, 0)])
        if rows == 1:
            return whole
        common = min(self._shared[start : stop - 1])
        saving = common * (rows * (1 - _SHARED_KEY_COST) - 1) - self._call_cost
        if saving > 0:
            whole = (whole[0] - saving, [_Group(start, stop, common)])
        margin = 1 + rows // 10  # cutting away from the edges keeps the recursion shallow
        places = range(start + margin, stop - margin + 1)
        cut = min(places, key=lambda at: (self._shared[at - 1], abs(2 * at - start - stop)))
        left, right = self._cheapest_groups(start, cut), self._cheapest_groups(cut, stop)
        fits = rows * (longest - whole[1][0].common) <= self._most_keys
        if fits and whole[0] <= left[0] + right[0]:
            return whole
        return left[0] + right[0], left[1] + right[1]


def gathered(pool: Tensor, slots: Tensor, rows: int = 1) -> Tensor:
    """Gather cached keys or values at `slots`, as [rows, key heads, slots of a row, width]."""
    return pool.index_select(0, slots).view(rows, -1, *pool.shape[1:]).transpose(1, 2)


def _attend_by_row(
    slots: Tensor,
    mask: Tensor | None,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None,
) -> Tensor:
    """Compute each row's attention to the keys at its own slots."""
    rows, heads, width = query.shape
    # The heads that share a key head stand in for a sequence of queries, so no key is repeated.
    grouped = query.reshape(rows, keys.shape[1], -1, width)
    own = (gathered(keys, slots, rows), gathered(values, slots, rows))
    return scaled_dot_product_attention(grouped, *own, mask, scale=scale).reshape(rows, heads, -1)


def _attend_with_prefix(
    common: Tensor,
    slots: Tensor,
    mask: Tensor | None,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float | None,
) -> Tensor:
    """Attend once to the rows' `common` prefix, then to each row's own slots, and merge the two."""
    rows, heads, width = query.shape
    key_heads = keys.shape[1]
    grouped = query.reshape(rows, key_heads, -1, width)
    own = (gathered(keys, slots, rows), gathered(values, slots, rows))
    output, total = tiles.flash(grouped, *own, attn_mask=mask, scale=scale)

    together = grouped.transpose(0, 1).reshape(1, key_heads, -1, width)
    prefix = (gathered(keys, common), gathered(values, common))
    prefix_output, prefix_total = tiles.flash(together, *prefix, scale=scale)
    prefix_output = prefix_output.view(key_heads, rows, -1, width).transpose(0, 1)
    share = (prefix_total.view(key_heads, rows, -1).transpose(0, 1) - total).sigmoid()
    merged: Tensor = output.float().lerp(prefix_output.float(), share[..., None])
    return merged.to(query.dtype).reshape(rows, heads, width)
