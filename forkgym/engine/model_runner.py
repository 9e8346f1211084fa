"""Forward passes of a causal language model, over plain sequences or over a trie."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from forkgym.engine.arrays import Ints, upload
from forkgym.engine.attention import NAME, Plan
from forkgym.engine.last_layer import LastFeedForward
from forkgym.engine.packing import Pack

log = logging.getLogger(__name__)


class ModelRunner:
    """Runs a transformers model in a given precision, with forkgym's attention where asked."""

    def __init__(self, model: Any, *, attention: str, dtype: torch.dtype | None) -> None:
        """`dtype` is the precision of the arithmetic, by default that of the weights."""
        # Dropout would make the learner's log-probabilities differ from the sampler's.
        self.model = model.eval()
        self.config = model.config.get_text_config()
        self.device: torch.device = model.device
        self.dtype: torch.dtype = dtype or model.dtype
        self.is_mixed: bool = self.dtype != model.dtype
        """Whether float32 weights are cast down for each pass."""
        if self.device.type == "cuda":
            # cuDNN's attention builds a plan for each new shape, and ours change with every pass.
            torch.backends.cuda.enable_cudnn_sdp(False)
        self.max_context = _max_context(self.config)
        self.flex = attention == "flex" or (attention == "auto" and self.device.type == "cuda")
        """Whether attention over a trie is FlexAttention."""
        self.recomputes = False
        """Whether the backward pass computes each layer's activations again."""
        self._last_feed_forward = LastFeedForward(model)

    @contextmanager
    def trie_attention(self) -> Iterator[None]:
        """Switch the model to forkgym's attention inside a `with` block.

        The block must hold any pass with a `Plan`, and also its backward pass, which may recompute
        the forward pass.
        """
        usual = self.config._attn_implementation
        self.config._attn_implementation = NAME
        try:
            yield
        finally:
            self.config._attn_implementation = usual
            self._last_feed_forward.rows = None

    def autocast(self) -> AbstractContextManager[Any]:
        """Return a context that computes in `dtype`, or a no-op if the weights have that type."""
        if not self.is_mixed:
            return nullcontext()
        # Autocast's cache would keep casts made without a gradient, or from swapped weights.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def recompute_activations(self) -> None:
        """Turn on gradient checkpointing, so that the backward pass recomputes each layer."""
        if self.recomputes:
            return
        self.recomputes = True
        # transformers' own switch works only in training mode, which turns dropout on.
        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)

    def logits(
        self, tokens: Ints, rows: Ints, plan: Plan | None = None, positions: Ints | None = None
    ) -> Tensor:
        """Run the model on [sequences, length] tokens, and return the logits at `rows`.

        `rows` index the flattened tokens. With a `plan` there is only one sequence, and `positions`
        gives each token's position.
        """
        return self._forward(tokens, rows, plan, positions, lambda states: states)

    def hidden(self, pack: Pack, plan: Plan | None) -> Tensor:
        """Run the model on a pack, and return the output layer's input for each prediction."""
        seen = []

        def divert(states: Tensor) -> Tensor:
            seen.append(states[0])
            # A copy, since on a slice torch would copy the output layer's weights instead.
            return states[:, :1].detach().clone(memory_format=torch.contiguous_format)

        self._forward(pack.tokens, pack.rows, plan, pack.positions, divert)
        return seen[0]

    def _forward(
        self,
        tokens: Ints,
        rows: Ints,
        plan: Plan | None,
        positions: Ints | None,
        before_head: Callable[[Tensor], Tensor],
    ) -> Tensor:
        """Run the model, giving its output layer `before_head` of the states at `rows`."""
        inputs: dict[str, Any] = {"input_ids": self.tensor(tokens), "use_cache": False}
        if plan and positions is not None:
            inputs |= {"trie_plan": plan, "position_ids": self.tensor(positions)[None]}
            read = np.unique(rows)
            self._last_feed_forward.rows = self.tensor(read) if len(read) < tokens.size else None
        wanted = self.tensor(rows)

        # A hook selects the rows, since `logits_to_keep` takes the same places from every sequence.
        def select(_: Any, given: tuple[Tensor]) -> Tensor:
            return before_head(given[0].flatten(0, 1).index_select(0, wanted)[None])

        with self.model.get_output_embeddings().register_forward_pre_hook(select), self.autocast():
            logits: Tensor = self.model(**inputs).logits[0]
        assert len(logits) in (1, len(rows)), "the model goes around its output layer"
        return logits

    def tensor(self, ids: Sequence[int] | Ints) -> Tensor:
        """Convert integers to an int64 tensor on the model's device."""
        return upload(np.asarray(ids, dtype=np.int64), self.device)

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Any:
        """Return the input embeddings of token ids, as a NumPy array."""
        return self.model.get_input_embeddings()(self.tensor(ids)).float().cpu().numpy()


def _max_context(config: Any) -> int | None:
    """Return the most tokens that a sequence may have, or None if the config does not say."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return getattr(config, "max_position_embeddings", None)
    # With LongRoPE, tokens beyond this limit change the position encoding of earlier tokens, and so
    # their scores.
    limit: int = rope["original_max_position_embeddings"]
    log.warning("This model's context is limited to %d tokens.", limit)
    return limit
