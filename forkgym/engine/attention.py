"""Attention over a trie, in which a token sees only itself and its ancestors.

It is registered through transformers' attention interface, so no model's code is copied. The model
hands each layer's queries, keys and values to the `Plan` of the pass, which knows the mask.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from forkgym.engine.arrays import Ints

NAME = "forkgym_trie"
_WIDEST_FLASH_HEAD = 256

Array = TypeVar("Array", Tensor, Ints)


class UnsupportedError(Exception):
    """The model's attention is more than a causal softmax, with or without a sliding window."""


@dataclass(frozen=True)
class Ancestry:
    """The attention mask of one pass, in a compact form.

    The pass's keys are those of a prefix, and then those of its own tokens. Both are numbered
    together, in depth-first order. Only the pass's own tokens are queries.
    """

    prefix: int
    """How many keys come from earlier passes."""
    ends: Ints
    """For each key, the number at which its descendants end."""
    positions: Ints
    """For each key, its position in its sequence."""

    def __len__(self) -> int:
        return len(self.ends)

    @property
    def is_one_sequence(self) -> bool:
        """Whether the mask is plainly causal, leaving aside any sliding window."""
        return not self.prefix and bool((self.ends >= len(self)).all())

    def effective(self, window: int | None) -> int | None:
        """Return the sliding window, or None if no sequence is long enough for it to matter."""
        return window if window and window <= np.max(self.positions) else None


def sees(queries: Array, keys: Array, ends: Array, positions: Array, window: int | None) -> Any:
    """Build the attention mask, as [queries, keys].

    A query sees a key that is the query itself or its ancestor, and lies within the window.
    """
    visible = (keys <= queries[:, None]) & (queries[:, None] < ends[keys])
    if window:
        visible &= positions[queries][:, None] - positions[keys] < window
    return visible


class Plan:
    """The base class for computing the attention of all layers in one forward pass."""

    def __init__(self, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.windows: dict[int, int | None] = {}
        """The sliding window of each layer that has used the plan."""
        self.calls = 0

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Compute one layer's attention.

        The inputs have the shape [1, heads, tokens, width], and the result [1, tokens, heads,
        width].
        """
        raise NotImplementedError


def softmax_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Call torch's attention with the shapes of `Plan.attend`. Without a mask it is causal."""
    # On a GPU, only the flash kernel takes grouped heads. Without it, torch would store all scores.
    is_narrow = key.shape[-1] == value.shape[-1] <= _WIDEST_FLASH_HEAD
    suits_flash = mask is None and query.dtype != torch.float32 and is_narrow
    takes_groups = query.is_cpu or suits_flash
    if not takes_groups:
        groups = query.shape[1] // key.shape[1]
        key, value = key.repeat_interleave(groups, dim=1), value.repeat_interleave(groups, dim=1)
    output = scaled_dot_product_attention(
        query, key, value, mask, is_causal=mask is None, scale=scale, enable_gqa=takes_groups
    )
    return output.transpose(1, 2)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    trie_plan: Plan | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """The attention function that transformers calls. It hands the work to the pass's `Plan`."""
    if trie_plan is None or attention_mask is not None:
        raise UnsupportedError("it builds its own attention mask")
    for name in ("softcap", "s_aux", "position_bias"):
        if options.get(name) is not None:
            raise UnsupportedError(f"its attention uses {name}")
    trie_plan.calls += 1
    trie_plan.windows[module.layer_idx] = sliding_window or None
    # In mixed precision, norms and rotations leave some of the three in float32.
    query, key, value = (each.to(trie_plan.dtype) for each in (query, key, value))
    return trie_plan.attend(module.layer_idx, query, key, value, scaling), None


AttentionInterface.register(NAME, _attend)
