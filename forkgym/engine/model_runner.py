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
        """`dtype` is that of the arithmetic, by default the weights' own."""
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
        """Hold this around a pass with a `Plan`, and its backward pass, which may recompute it."""
        usual = self.config._attn_implementation
        self.config._attn_implementation = NAME
        try:
            yield
        finally:
            self.config._attn_implementation = usual
            self._last_feed_forward.rows = None

    def autocast(self) -> AbstractContextManager[Any]:
        if not self.is_mixed:
            return nullcontext()
        # Its cache would keep casts that were made without a gradient, or from swapped weights.
        return torch.autocast(self.device.type, self.dtype, cache_enabled=False)

    def recompute_activations(self) -> None:
        """From now on, the backward pass computes each layer's activations again."""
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
        """One pass over [sequences, length] tokens. Gives the logits at `rows` of the flat tokens.

        With a `plan`, there is one row of tokens, and each has its own entry in `positions`.
        """
        return self._forward(tokens, rows, plan, positions, lambda states: states)

    def hidden(self, pack: Pack, plan: Plan | None) -> Tensor:
        """For each prediction of a pack, the state that the output layer would be given."""
        seen = []

        def divert(states: Tensor) -> Tensor:
            seen.append(states[0])
            return states[:, :1].detach()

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
        inputs: dict[str, Any] = {"input_ids": self.tensor(tokens), "use_cache": False}
        if plan and positions is not None:
            inputs |= {"trie_plan": plan, "position_ids": self.tensor(positions)[None]}
            read = np.unique(rows)
            self._last_feed_forward.rows = self.tensor(read) if len(read) < tokens.size else None
        wanted = self.tensor(rows)

        # `logits_to_keep` cannot take other places from each sequence.
        def select(_: Any, given: tuple[Tensor]) -> Tensor:
            return before_head(given[0].flatten(0, 1).index_select(0, wanted)[None])

        with self.model.get_output_embeddings().register_forward_pre_hook(select), self.autocast():
            logits: Tensor = self.model(**inputs).logits[0]
        assert len(logits) in (1, len(rows)), "the model goes around its output layer"
        return logits

    def tensor(self, ids: Sequence[int] | Ints) -> Tensor:
        return upload(np.asarray(ids, dtype=np.int64), self.device)

    @torch.no_grad()
    def embed(self, ids: Sequence[int]) -> Any:
        """Input embeddings as a NumPy array."""
        return self.model.get_input_embeddings()(self.tensor(ids)).float().cpu().numpy()


def _max_context(config: Any) -> int | None:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") != "longrope":
        return getattr(config, "max_position_embeddings", None)
    # Beyond this, later tokens change the encoding of earlier ones, and so their scores.
    limit: int = rope["original_max_position_embeddings"]
    log.warning("This model's context is limited to %d tokens.", limit)
    return limit
