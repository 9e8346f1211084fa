"""Attention in one pass of the built-in sampler, over prompts' pieces and the newest tokens."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkgym.engine import tiles
from forkgym.engine.arrays import Ints, upload
from forkgym.engine.attention import Ancestry, Plan, softmax_attention
from forkgym.engine.decoding import DecodeBatch, Kernel, gathered
from forkgym.engine.kv_cache import KVCache

_Attention = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]
"""An attention function of queries, keys and values, shaped as in `Plan.attend`, and the scale."""


class PromptPiece(NamedTuple):
    """Consecutive tokens of a prompt whose keys and values are not cached yet."""

    ids: Ints
    path: Ints
    """The slots of the prompt, from its start to the last of these tokens."""

    @property
    def start(self) -> int:
        """The position of the piece's first token in the prompt."""
        return len(self.path) - len(self.ids)

    def first_seen(self, window: int | None) -> int:
        """Return the earliest position that any of the piece's tokens attends to."""
        return max(0, self.start - window + 1) if window else 0


class CachedPlan(Plan):
    """The attention of a sampler's pass, which writes to the key-value cache and reads from it.

    The pass's tokens are those of the pieces, and then one for each row of the batch.
    """

    def __init__(
        self,
        cache: KVCache,
        slots: Tensor,
        pieces: Sequence[PromptPiece],
        batch: DecodeBatch | None,
        dtype: torch.dtype,
        layers: int,
    ) -> None:
        super().__init__(dtype)
        self._cache, self._slots, self._pieces, self._batch = cache, slots, pieces, batch
        self._layers = layers
        self._kernels: dict[tuple[int | None, bool], list[tuple[int, Kernel]]] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Cache the layer's new keys and values, and let each token attend to its context."""
        keys = self._cache.write((layer, "key"), self._slots, key[0].transpose(0, 1))
        values = self._cache.write((layer, "value"), self._slots, value[0].transpose(0, 1))
        kind = (self.windows[layer], tiles.fits(query, value))
        if kind not in self._kernels:
            self._kernels[kind] = self._kernels_for(*kind)
        queries, outputs = query[0].transpose(0, 1), []
        for number, (count, kernel) in enumerate(self._kernels[kind]):
            if layer == self._layers - 1 and number < len(self._pieces):
                # Nothing reads the last layer's outputs for a prompt.
                outputs.append(queries.new_zeros(count, queries.shape[1], values.shape[2]))
            else:
                outputs.append(kernel(queries[:count], keys, values, scale))
            queries = queries[count:]
        return (outputs[0] if len(outputs) == 1 else torch.cat(outputs))[None]

    def _kernels_for(self, window: int | None, can_merge: bool) -> list[tuple[int, Kernel]]:
        """Make the kernel of each piece and of the batch, paired with its number of queries."""
        kernels = [
            (len(piece.ids), self._piece_kernel(piece, window, can_merge)) for piece in self._pieces
        ]
        if self._batch:
            kernel = self._batch.kernel(window, self.dtype, can_merge=can_merge)
            kernels.append((len(self._batch.order), kernel))
        return kernels

    def _piece_kernel(self, piece: PromptPiece, window: int | None, can_merge: bool) -> Kernel:
        slots = upload(piece.path[piece.first_seen(window) :], self._slots.device)
        attention = self._tiled(piece, window) if can_merge else self._masked(piece, window)

        def attend(query: Tensor, keys: Tensor, values: Tensor, scale: float | None) -> Tensor:
            seen = (gathered(keys, slots), gathered(values, slots))
            return attention(query.transpose(0, 1)[None], *seen, scale)[0]

        return attend

    def _tiled(self, piece: PromptPiece, window: int | None) -> _Attention:
        """Make a piece's attention on a CPU from tiles, to avoid a mask over the whole context."""
        first = piece.first_seen(window)
        keys = len(piece.path) - first
        ancestry = Ancestry(piece.start - first, np.full(keys, keys), np.arange(keys))
        return tiles.Tiles(ancestry, ancestry.effective(window), self.dtype)

    def _masked(self, piece: PromptPiece, window: int | None) -> _Attention:
        """Make a piece's attention where tiles do not apply. It is masked unless plainly causal."""
        mask = None
        if piece.start or (window and window < len(piece.path)):
            first = piece.first_seen(window)
            positions = torch.arange(first, len(piece.path), device=self._slots.device)
            queries = positions[piece.start - first :, None]
            is_hidden = positions > queries
            if window:
                is_hidden |= positions <= queries - window
            mask = torch.zeros_like(is_hidden, dtype=self.dtype).masked_fill_(is_hidden, -torch.inf)
        return lambda query, key, value, scale: softmax_attention(query, key, value, mask, scale)
