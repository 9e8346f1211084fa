"""Find out whether a model gives the same results over a trie as over plain sequences."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from forkgym.core.errors import describe
from forkgym.core.tree import Turn
from forkgym.engine.attention import Plan, UnsupportedError
from forkgym.engine.model_runner import ModelRunner
from forkgym.engine.packing import PlainPacking, SharedPacking, numbered
from forkgym.engine.traversal import Read, Traversal
from forkgym.engine.trie import Trie

Probe = Callable[[ModelRunner, Read], str | None]
"""A function like `obstacle`."""

_ACTIONS = ([6, 7, 8, 9, 10, 11], [6, 12, 13, 14], [15, 16, 17, 18])
_FORWARD_ONLY = ("cpu",)
"""Devices on which FlexAttention has no backward pass."""
_BUDGET = 11
"""The probe's token budget, which cuts it into a stem and a leaf that forks."""


def obstacle(network: ModelRunner, read: Read) -> str | None:
    """Return why the model cannot run over a trie, or None if it can.

    `read` gives the log-probabilities of a pack. The probe leaves no gradient behind.
    """
    trie = Trie(numbered(Turn(context_ids=[3, 4, 5], action_ids=ids) for ids in _ACTIONS))
    plain, packed = torch.zeros(2, 1, sum(map(len, _ACTIONS)), device=network.device)
    Traversal(PlainPacking(trie, _BUDGET), [network], read).forward(plain)
    traversal = Traversal(SharedPacking(trie, _BUDGET), [network], read)
    try:
        if found := structural_obstacle(network):
            return found
        traversal.forward(packed)
        if network.flex and network.device.type not in _FORWARD_ONLY:
            _try_backward(network, traversal, torch.zeros_like(packed))
    except Exception as error:  # a model that is built differently can fail in any way
        return describe(error)
    if not (packed - plain).abs().mean() <= tolerance(network.dtype):
        return "a probe gave different log-probabilities when packed"
    return None


@torch.no_grad()
def structural_obstacle(network: ModelRunner) -> str | None:
    """Return why the way that a model is built rules out a trie, or None if it does not.

    No result of the model is read, so it may be on the meta device, without weights. An error in
    the model's own code is passed on.
    """
    # A short probe cannot see what only starts at long range, so the config is read too.
    kinds = set(getattr(network.config, "layer_types", None) or ())
    if other := sorted(kinds - {"full_attention", "sliding_attention"}):
        return f"it has {other[0]} layers"
    plan, positions = _DryPlan(network.dtype), np.arange(3)
    try:
        with network.trie_attention():
            network.logits(np.array([[3, 4, 5]]), positions, plan, positions)
    except UnsupportedError as error:
        return str(error)
    if plan.calls > len(plan.windows):
        return "a layer attends more than once"
    if len(plan.windows) != network.config.num_hidden_layers:
        return "some of its layers do not use the standard attention interface"
    if plan.windows != _declared_windows(network.config):
        return "its layers do not pass on the sliding window that its config has"
    return None


class _DryPlan(Plan):
    """A plan that only notes how the layers call it, and computes no attention."""

    def attend(
        self, layer: int, query: Tensor, key: Tensor, value: Tensor, scale: float | None
    ) -> Tensor:
        """Return zeros in the shape of the layer's attention."""
        _, heads, tokens, _ = query.shape
        return query.new_zeros(1, tokens, heads, value.shape[-1])


def tolerance(dtype: torch.dtype) -> float:
    """Return the mean difference in log-probability that rounding may cause in a probe."""
    return 1e-3 if dtype == torch.float32 else 0.2


def _declared_windows(config: Any) -> dict[int, int | None]:
    window = getattr(config, "sliding_window", None) or None
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"] * config.num_hidden_layers
    return {
        layer: window if kind == "sliding_attention" else None
        for layer, kind in enumerate(kinds[: config.num_hidden_layers])
    }


def _try_backward(network: ModelRunner, traversal: Traversal, scores: Tensor) -> None:
    """Run a backward pass, and then put the earlier gradients back.

    FlexAttention compiles its backward pass separately, so it may fail where the forward pass
    works.
    """
    trained = [weight for weight in network.model.parameters() if weight.requires_grad]
    if not trained:
        return
    before = [weight.grad for weight in trained]
    network.model.zero_grad()
    try:
        traversal.backward(scores, lambda columns: torch.ones_like(scores[:, columns]))
    finally:
        for weight, gradient in zip(trained, before, strict=True):
            weight.grad = gradient
