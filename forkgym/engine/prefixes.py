"""The keys and values that a pass takes over from earlier passes, and their gradients."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forkgym.engine import tiles
from forkgym.engine.arrays import Ints, upload
from forkgym.engine.attention import Ancestry, Plan, softmax_attention
from forkgym.engine.blocks import Blocks
from forkgym.engine.flex import Flex
from forkgym.engine.segments import Segment

_Name = tuple[int, str]
"""A layer's number, and `key` or `value`."""
_Kernel = Callable[[Tensor, Tensor, Tensor, float | None], Tensor]


@dataclass
class _Stem:
    """The stored keys and values (`states`) of a stem's tokens that later segments attend to."""

    segment: Segment
    rows: Tensor
    """The places of the kept tokens in the segment. They form one path."""
    ends: Ints
    """For each kept token, the slot at which its descendants end."""
    states: dict[_Name, Tensor] = field(default_factory=dict)
    gradients: dict[_Name, Tensor] = field(default_factory=dict)

    def collect(self, name: _Name, gradient: Tensor) -> None:
        """Add to the gradient of the first kept tokens.

        The sum is in float32, since hundreds of passes may add to it.
        """
        if name not in self.gradients:
            self.gradients[name] = torch.zeros_like(self.states[name], dtype=torch.float32)
        self.gradients[name][:, :, : gradient.shape[2]] += gradient


class Prefixes:
    """One model's stored keys and values for the stems above the current segment of a trie."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, layers: int, *, flex: bool
    ) -> None:
        self.device, self.dtype, self.layers, self.flex = device, dtype, layers, flex
        self._stems: list[_Stem] = []

    def plan(self, segment: Segment, ancestry: Ancestry, rows: Ints) -> "SegmentPlan":
        """Make the attention plan for the next pass, in which the tokens at `rows` predict an id.

        A stem's first pass stores its keys and values, and its second takes the gradients that were
        collected for them.
        """
        start = segment.start
        self._stems = [s for s in self._stems if s.segment.start <= start < s.segment.end]
        above = [(s, int((s.ends > start).sum())) for s in self._stems if s.segment != segment]
        if not segment.is_stem:
            return SegmentPlan(self, ancestry, rows, above)
        if len(above) < len(self._stems):
            return SegmentPlan(self, ancestry, rows, above, collected=self._stems[-1])
        ends = ancestry.ends[ancestry.prefix :] - ancestry.prefix + start
        kept = np.flatnonzero(ends > segment.stop)
        self._stems.append(_Stem(segment, upload(kept, self.device), ends[kept]))
        return SegmentPlan(self, ancestry, rows, above, to_store=self._stems[-1])


class SegmentPlan(Plan):
    """Attention of a segment's tokens to each other and to their ancestors in earlier segments."""

    def __init__(
        self,
        prefixes: Prefixes,
        ancestry: Ancestry,
        rows: Ints,
        above: list[tuple[_Stem, int]],
        *,
        to_store: _Stem | None = None,
        collected: _Stem | None = None,
    ) -> None:
        """`above` pairs each stem that holds part of the prefix with the length of that part.

        `to_store` is the segment's own stem on its first pass, and `collected` on its second.
        """
        super().__init__(prefixes.dtype)
        self.above, self.collected = above, collected
        self._prefixes, self._ancestry, self._to_store = prefixes, ancestry, to_store
        self._rows = rows
        self._kernels: dict[tuple[int | None, bool, bool], _Kernel] = {}

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Put the prefix's keys and values before the segment's own, and compute the attention."""
        key = self._after_prefix((layer, "key"), key)
        value = self._after_prefix((layer, "value"), value)
        uses_tiles = tiles.fits(query, value) and not self._prefixes.flex
        # Of the last layer's outputs, only those that predict something are ever read.
        is_sparse = uses_tiles and layer == self._prefixes.layers - 1
        kind = (self.windows[layer], uses_tiles, is_sparse)
        if kind not in self._kernels:
            self._kernels[kind] = self._kernel(*kind)
        return self._kernels[kind](query, key, value, scale)

    def _after_prefix(self, name: _Name, states: Tensor) -> Tensor:
        """Put a layer's keys or values after the prefix's, storing them on a stem's first pass."""
        if self._to_store:
            self._to_store.states[name] = states.index_select(2, self._to_store.rows)
        if not self.above and not self.collected:
            return states
        joined: Tensor = _AfterPrefix.apply(states, self, name)  # type: ignore[no-untyped-call]
        return joined

    def _kernel(self, window: int | None, uses_tiles: bool, is_sparse: bool) -> _Kernel:
        """Choose the implementation of attention for the layers with this sliding window."""
        ancestry, device = self._ancestry, self._prefixes.device
        window = ancestry.effective(window)
        if uses_tiles:
            return tiles.Tiles(ancestry, window, self.dtype, self._rows if is_sparse else None)
        if ancestry.is_one_sequence and not window:
            return _causal_attention
        if self._prefixes.flex:
            return Flex(ancestry, window, device)
        return Blocks(ancestry, window, device)


def _causal_attention(query: Tensor, key: Tensor, value: Tensor, scale: float | None) -> Tensor:
    return softmax_attention(query, key, value, None, scale)


class _AfterPrefix(torch.autograd.Function):
    """Concatenates the prefix's keys or values with a segment's own, and routes their gradients.

    In the backward pass the stems collect the prefix's gradient, and the segment's own states get
    the gradient that later segments collected for them. So one backward pass from the scores is
    enough, even where FSDP or the recomputing of activations watches the layers' outputs.
    """

    @staticmethod
    def forward(ctx: Any, states: Tensor, plan: SegmentPlan, name: _Name) -> Tensor:
        """Concatenate the stems' stored states and `states` along the tokens."""
        ctx.plan, ctx.name = plan, name
        prefix = [stem.states[name][:, :, :count] for stem, count in plan.above]
        return torch.cat([*prefix, states], dim=2)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        """Give each stem its part of the gradient, and return the segment's own part."""
        plan: SegmentPlan = ctx.plan
        for stem, count in plan.above:
            stem.collect(ctx.name, gradient[:, :, :count])
            gradient = gradient[:, :, count:]
        if plan.collected:
            later = plan.collected.gradients.pop(ctx.name).to(gradient.dtype)
            gradient = gradient.index_add(2, plan.collected.rows, later)
        return gradient, None, None
