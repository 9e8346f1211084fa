"""A measure of the memory that an update's activations take."""

import torch

from forkgym.algos import Clipped
from forkgym.core.batch import Path
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning


def kept_for_the_backward_pass(model, turns, budget, counts=lambda tensor: tensor.requires_grad):
    """The most bytes that autograd holds at any moment of an update."""
    live, peak = {}, 0

    class Kept:
        def __init__(self, tensor):
            nonlocal peak
            self.tensor = tensor.detach()
            if counts(tensor):
                live[id(self)] = (
                    tensor.untyped_storage().data_ptr(),
                    tensor.untyped_storage().nbytes(),
                )
                peak = max(peak, sum(dict(live.values()).values()))

        def __del__(self):
            live.pop(id(self), None)

    own = PackedLearner(Network(model), Learning(pack_tokens=budget))
    with torch.autograd.graph.saved_tensors_hooks(Kept, lambda kept: kept.tensor):
        own.backward([Path.per_turn([turn], [1.0]) for turn in turns], Clipped())
    return peak
