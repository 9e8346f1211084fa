"""Random networks in each of the precisions that a training run can have."""

import gc
from typing import Literal

import torch

from benchmarks.gpu.report import require
from benchmarks.random_models import Shape, make_model
from forkgym.engine.adapters import add_lora
from forkgym.engine.devices import device_of
from forkgym.engine.linear import fuse_lora
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning

Training = Literal["float32", "lora", "full"]
"""`float32` trains all weights in float32. `lora` trains adapters on a model in bfloat16, and
`full` trains float32 master weights while it computes in bfloat16."""


def learning_for(training: Training, **settings: object) -> Learning:
    return Learning(lora_rank=8 if training == "lora" else 0, **settings)


def make_network(shape: Shape, training: Training, device: str, *, packing: bool = True) -> Network:
    """Build a network, and fail if it has fallen back to a slower path than was asked for."""
    release_memory(device)
    stored = torch.bfloat16 if training == "lora" else torch.float32
    model = make_model(shape, device_of(device), stored)
    if training == "lora":
        model = add_lora(model, learning_for(training), seed=0)
        fuse_lora(model)  # as `load_model` does
        _leave_the_start(model)
    computed = torch.float32 if training == "float32" else torch.bfloat16
    network = Network(model, packing=packing, dtype=computed)
    if packing:
        require(network.packs, "The model is not packed. A warning above says why.")
    if packing and device == "cuda":
        require(network.flex, "FlexAttention is not used. A warning above says why.")
    return network


def release_memory(device: str) -> None:
    """Free what an earlier case held, so that it sways neither a budget nor a peak."""
    gc.collect()
    if device == "cuda":
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()


@torch.no_grad()
def _leave_the_start(model: torch.nn.Module) -> None:
    """A new adapter's second matrix is 0, which would make the first one's gradient 0 too."""
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            weight.normal_(std=0.01)
