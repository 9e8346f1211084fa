"""A model's output layer, run apart from the model so that logits exist one chunk at a time."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from forkgym.core.batch import Logits, Reduction
from forkgym.engine.attention import Plan
from forkgym.engine.linear import apply_linear, is_frozen
from forkgym.engine.model_runner import ModelRunner
from forkgym.engine.packing import Pack

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
"""The number of logits in a chunk, by type of device.

A GPU needs a thousand rows or so before the product is limited by arithmetic, not by reading.
"""


class Taught(NamedTuple):
    """What gives a pack's teacher logits. A second head and its inputs are the teacher's start."""

    heads: Sequence[Callable[[Tensor], Tensor]]
    inputs: Sequence[Tensor]
    """For each head, a row for each prediction."""
    is_taught: Tensor
    """For each prediction, whether the rows hold anything."""


class Head:
    """Turns a model's last hidden states into log-probabilities, one chunk of tokens at a time.

    If `logits` cannot reproduce what the model does after its output layer, the model computes all
    of a pack's logits itself.
    """

    def __init__(self, network: ModelRunner) -> None:
        self._network, self._config = network, network.config
        self._layer = network.model.get_output_embeddings()
        self._chunk = LOGITS_PER_CHUNK.get(network.device.type, LOGITS_PER_CHUNK["cpu"])
        self.peak_bytes = 4 * 4 * self._chunk
        """The memory for a chunk's logits, log-probabilities and their gradients, in float32."""
        self.is_chunked = self._can_be_chunked()

    @property
    def width(self) -> int:
        """The size of the output layer's input."""
        return int(self._layer.weight.shape[1])

    @property
    def is_fixed(self) -> bool:
        """Whether the output layer is neither trained nor adapted."""
        return type(self._layer) is torch.nn.Linear and is_frozen(self._layer)

    def inputs(self, pack: Pack, plan: Plan | None) -> Tensor:
        """Run the model on a pack, and return a row for each prediction.

        A row is the last hidden state, or the logits if the output layer cannot be run apart.
        """
        if self.is_chunked:
            return self._network.hidden(pack, plan)
        return self._network.logits(pack.tokens, pack.rows, plan, pack.positions)

    def logits(self, inputs: Tensor) -> Tensor:
        """Turn rows from `inputs` into float32 logits."""
        if not self.is_chunked:
            return inputs.float()
        with self._network.autocast():
            return self._rescaled(apply_linear(self._layer, inputs)).float()

    def score(
        self,
        inputs: Tensor,
        ids: Tensor,
        temperature: float,
        reductions: Sequence[Reduction],
        taught: Taught | None,
    ) -> Tensor:
        """Compute each id's log-probability and the reductions, as [1 + reductions, ids].

        `taught` is for reductions that read the teacher's logits.
        """

        def score(inputs: Tensor, ids: Tensor, *teachers: Tensor) -> Tensor:
            own = _tempered(self.logits(inputs), temperature)
            chosen = own.log_softmax(-1).gather(1, ids[:, None])[:, 0]
            logits = Logits(own, ids)
            if taught:
                is_taught, *rows = teachers
                pairs = zip(taught.heads, rows, strict=True)
                others = [_tempered(head(row).detach(), temperature) for head, row in pairs]
                # Models with one tokenizer may pad their output layers differently.
                shared = min(own.shape[1], others[0].shape[1])
                own = own[:, :shared]
                others = [
                    each[:, :shared].where(is_taught[:, None], own.detach()) for each in others
                ]
                logits = Logits(own, ids, *others)
            return torch.stack([chosen, *(reduce(logits) for reduce in reductions)])

        size = max(1, self._chunk // self._config.vocab_size)
        columns = [inputs, ids, taught.is_taught, *taught.inputs] if taught else [inputs, ids]
        *earlier, last = zip(*(each.split(size) for each in columns), strict=True)
        if not torch.is_grad_enabled():
            scores = [score(*chunk) for chunk in earlier]
        elif self.is_chunked and is_frozen(self._layer) and not reductions:
            scores = [_linearized(score, *chunk) for chunk in earlier]
        else:
            scores = [checkpoint(score, *chunk, use_reentrant=False) for chunk in earlier]
        return torch.cat([*scores, score(*last)], dim=1)

    def _rescaled(self, logits: Tensor) -> Tensor:
        """Scale or cap the output layer's logits, as Cohere, Granite and Gemma models do."""
        if factor := getattr(self._config, "logit_scale", None):
            logits = logits * factor
        if divisor := getattr(self._config, "logits_scaling", None):
            logits = logits / divisor
        if cap := getattr(self._config, "final_logit_softcapping", None):
            logits = (logits / cap).tanh() * cap
        return logits

    @torch.no_grad()
    def _can_be_chunked(self) -> bool:
        """Whether the model's logits are what `logits` would make of the output layer's input."""
        seen = []
        with self._layer.register_forward_hook(lambda _, __, out: seen.append(out.clone())):
            logits = self._network.logits(np.array([[1, 2, 3]]), np.array([1, 2]))
        return len(seen) == 1 and torch.equal(self._rescaled(seen[0][0]).float(), logits.float())


def _tempered(logits: Tensor, temperature: float) -> Tensor:
    return logits if temperature == 1 else logits / temperature


def _linearized(score: Callable[..., Tensor], inputs: Tensor, *more: Tensor) -> Tensor:
    """Compute `score(inputs, *more)`, and keep its gradient in place of the logits.

    The gradient is taken at once, which saves computing the logits again in the backward pass. Each
    score must depend on only one row, and on no trained weight.
    """
    leaf = inputs.detach().requires_grad_()
    scores = score(leaf, *more)
    (slopes,) = torch.autograd.grad(scores.sum(), leaf)
    return scores.detach() + ((inputs - inputs.detach()) * slopes).sum(-1)
