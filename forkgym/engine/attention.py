"""Attention over a trie: each token sees its ancestors and nothing else.

One mask over a whole pack would cost the square of its length. So the tokens are cut into blocks,
and each block attends only to the keys on its own paths.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from forkgym.engine import flex

NAME = "forkgym_trie"

_MAX_QUERIES = 512
_MAX_COPIES = 4
_FEW_KEYS = 8192
# A block's cost in query-key pairs: gathering a key, and the call itself.
_KEY_COST = 8
_CALL_COST = {"cpu": 1_500, "cuda": 250_000}


class UnsupportedError(Exception):
    """The model's attention is more than a causal softmax."""


class Chain(NamedTuple):
    """A path of slots whose last `queries` tokens are computed in this pass."""

    path: Sequence[int]
    queries: int


class Cache:
    """Keys and values by slot, for each layer."""

    def __init__(self) -> None:
        self._pools: dict[tuple[int, str], Tensor] = {}

    def write(self, name: tuple[int, str], slots: Tensor, size: int, rows: Tensor) -> Tensor:
        pool = self._pools.get(name, rows[:0])
        if len(pool) < size:
            grown = rows.new_empty(size + size // 2, *rows.shape[1:])
            grown[: len(pool)] = pool
            pool = self._pools[name] = grown
        return pool.index_copy_(0, slots, rows)


@dataclass
class Plan:
    """The blocks of one forward pass, whose tokens are the chains' queries in order."""

    slots: Tensor
    size: int
    """One more than the highest slot."""
    keys: Tensor
    """The key slots of every block, end to end."""
    masks: list[Tensor]
    """None at all for a pass over one whole sequence, which is plain causal attention."""
    cache: Cache | None = None
    """Without one, the pass must hold every slot, in order."""
    layers: set[int] = field(default_factory=set)
    """Those that have used it."""
    flex: Any = None
    """FlexAttention's block mask, in place of the blocks."""

    @classmethod
    def of(
        cls,
        chains: Sequence[Chain],
        device: torch.device,
        dtype: torch.dtype,
        cache: Cache | None = None,
    ) -> "Plan":
        if len(chains) == 1 and chains[0].queries == len(chains[0].path):
            whole = torch.tensor(chains[0].path, device=device)
            return cls(whole, chains[0].path[-1] + 1, whole, [], cache)
        slots, keys, masks = [], [], []
        blocks = _blocks(chains, _CALL_COST.get(device.type, _CALL_COST["cuda"]))
        size = max(chain.path[-1] for chain in chains) + 1
        queries = sum(chain.queries for chain in chains)
        # Masking the keys of other paths can cost less than copying all the rest at every token.
        in_place = len(blocks) == 1 and queries * size <= (queries + _KEY_COST) * len(blocks[0][1])
        for block, union in blocks:
            columns = torch.arange(size) if in_place else torch.tensor(sorted(union))
            rows = []
            for chain in block:
                path = torch.tensor(chain.path)
                on_path = torch.zeros(len(columns), dtype=torch.bool)
                on_path[torch.searchsorted(columns, path)] = True
                slots.append(path[-chain.queries :])
                rows.append(on_path & (columns <= slots[-1][:, None]))
            hidden = ~torch.cat(rows).to(device)
            masks.append(torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf))
            keys.append(columns)
        return cls(torch.cat(slots).to(device), size, torch.cat(keys).to(device), masks, cache)


def _blocks(chains: Sequence[Chain], call_cost: int) -> list[tuple[list[Chain], set[int]]]:
    """Join neighbouring chains while one call is cheaper than two."""
    blocks: list[tuple[list[Chain], set[int]]] = []
    queries = 0
    for whole in chains:
        for start in range(len(whole.path) - whole.queries, len(whole.path), _MAX_QUERIES):
            path = whole.path[: start + _MAX_QUERIES]
            chain, own = Chain(path, len(path) - start), set(path)
            if blocks and queries + chain.queries <= _MAX_QUERIES:
                block, union = blocks[-1]
                joined = (queries + chain.queries + _KEY_COST) * (len(union) + len(own - union))
                apart = (queries + _KEY_COST) * len(union) + (chain.queries + _KEY_COST) * len(own)
                if joined <= apart + call_cost:
                    block.append(chain)
                    union |= own
                    queries += chain.queries
                    continue
            blocks.append(([chain], own))
            queries = chain.queries
    return blocks


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    trie_plan: Plan | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    extras = ("sliding_window", "softcap", "s_aux", "position_bias")
    if trie_plan is None or attention_mask is not None:
        raise UnsupportedError("it builds its own attention mask")
    if used := [name for name in extras if options.get(name) is not None]:
        raise UnsupportedError(f"its attention uses {used[0]}")
    plan = trie_plan
    plan.layers.add(module.layer_idx)
    keys, values = key[0].transpose(0, 1), value[0].transpose(0, 1)
    if plan.cache:
        keys = plan.cache.write((module.layer_idx, "key"), plan.slots, plan.size, keys)
        values = plan.cache.write((module.layer_idx, "value"), plan.slots, plan.size, values)

    def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None) -> Tensor:
        states = [each.transpose(0, 1)[None] for each in (keys, values)]
        if queries.is_cuda:  # the kernels that take a mask do not take grouped heads
            states = [s.repeat_interleave(queries.shape[1] // s.shape[1], dim=1) for s in states]
        return scaled_dot_product_attention(
            queries,
            states[0],
            states[1],
            None if mask is None else mask.to(queries.dtype),
            is_causal=mask is None,
            scale=scaling,
            enable_gqa=not queries.is_cuda,
        ).transpose(1, 2)

    def gather_and_attend(
        queries: Tensor, keys: Tensor, values: Tensor, slots: Tensor, mask: Tensor
    ) -> Tensor:
        return attend(queries, keys.index_select(0, slots), values.index_select(0, slots), mask)

    if plan.flex:
        return flex.attend(query, key, value, plan.flex, scaling), None
    if not plan.masks:
        return attend(query, key[0].transpose(0, 1), value[0].transpose(0, 1), None), None
    if len(plan.masks) == 1 and len(plan.keys) == plan.size:
        return attend(query, keys[: plan.size], values[: plan.size], plan.masks[0]), None
    queries = query.split([len(mask) for mask in plan.masks], dim=2)
    widths = [mask.shape[1] for mask in plan.masks]
    if len(plan.keys) > max(_MAX_COPIES * plan.size, _FEW_KEYS):
        # The blocks' copies of their keys would outweigh all else, so only one exists at a time.
        outputs = [
            checkpoint(gather_and_attend, block, keys, values, slots, mask, use_reentrant=False)
            for block, slots, mask in zip(queries, plan.keys.split(widths), plan.masks, strict=True)
        ]
    else:
        # One gather and a split: a gather per block allocates a whole gradient for each.
        gathered = (each.index_select(0, plan.keys).split(widths) for each in (keys, values))
        outputs = [attend(*block) for block in zip(queries, *gathered, plan.masks, strict=True)]
    return torch.cat(outputs, dim=1), None


AttentionInterface.register(NAME, _attend)
