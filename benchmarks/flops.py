"""The floating-point operations that an update cannot do without.

    operations = passes * 2 * (layer weights * tokens + output weights * sampled tokens)
                 + 3 * 4 * layers * heads * head size * attended pairs

`passes` is 3 for full weights: the forward pass, and the gradients of the inputs and of the
weights. It is 2 for LoRA, whose frozen weights have no gradient. A token attends to itself and to
those before it in its episode. Recomputation, padding, the adapters and the optimiser take time,
and count for nothing. Nor do the last layer's attention and feed-forward block, for tokens that
predict no sampled one: nothing reads their outputs.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from forkgym.core.tree import Turn


class Tokens(NamedTuple):
    """One episode as the model reads it."""

    ids: list[int]
    sampled: list[bool]
    """For each id, whether the model wrote it."""

    @classmethod
    def up_to(cls, last: Turn) -> "Tokens":
        """Collect the context and the action of an episode's last turn."""
        turns = [last]
        while turns[-1].extends is not None:
            turns.append(turns[-1].extends)
        ids, sampled = [], []
        for turn in reversed(turns):
            ids += [*turn.context_ids, *turn.action_ids]
            sampled += [False] * len(turn.context_ids) + [True] * len(turn.action_ids)
        return cls(ids, sampled)


class Work(NamedTuple):
    """The sizes in the formula above that depend on the batch."""

    tokens: int
    sampled_tokens: int
    attended_pairs: int
    predicting_pairs: int
    """The attended pairs whose query predicts a sampled token."""


def count_work(episodes: Iterable[Tokens], *, shared: bool) -> Work:
    """Add up the episodes. With `shared`, a prefix that several have in common counts once."""
    tokens = sampled_tokens = attended_pairs = predicting_pairs = 0
    previous: list[int] = []
    # In sorted order, an episode shares its longest prefix with the one before it.
    for ids, sampled in sorted(episodes):
        start = _common_length(previous, ids) if shared else 0
        tokens += len(ids) - start
        sampled_tokens += sum(sampled[start:])
        attended_pairs += sum(range(start + 1, len(ids) + 1))
        predicting_pairs += sum(place for place in range(start, len(ids)) if sampled[place])
        previous = ids
    return Work(tokens, sampled_tokens, attended_pairs, predicting_pairs)


def update_flops(config: Any, work: Work, *, lora: bool) -> int:
    """Apply the formula to a model that is built like Llama or Qwen3, with full attention."""
    query_width = config.num_attention_heads * config.head_dim
    key_width = config.num_key_value_heads * config.head_dim
    widths = 2 * query_width + 2 * key_width + 3 * config.intermediate_size
    layer_weights = config.num_hidden_layers * config.hidden_size * widths
    output_weights = config.hidden_size * config.vocab_size
    passes = 2 if lora else 3
    products = passes * 2 * (layer_weights * work.tokens + output_weights * work.sampled_tokens)
    attention = 3 * 4 * config.num_hidden_layers * query_width * work.attended_pairs

    unread_tokens = work.tokens - work.sampled_tokens
    unread_products = passes * 2 * 3 * config.hidden_size * config.intermediate_size * unread_tokens
    unread_attention = 3 * 4 * query_width * (work.attended_pairs - work.predicting_pairs)
    return products + attention - unread_products - unread_attention


def _common_length(one: list[int], other: list[int]) -> int:
    for place, (left, right) in enumerate(zip(one, other, strict=False)):
        if left != right:
            return place
    return min(len(one), len(other))
