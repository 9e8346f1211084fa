"""The packed gradient equals the plain one, and on a GPU it comes from FlexAttention's kernels."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from benchmarks.flops import Tokens
from benchmarks.gpu.batches import random_tree
from benchmarks.gpu.networks import Training, learning_for, make_network
from benchmarks.gpu.report import Report, Row, require
from benchmarks.random_models import TINY, Shape
from forkgym.algos import Clipped
from forkgym.core.batch import Path
from forkgym.engine.learner import PackedLearner


class Case(NamedTuple):
    training: Training
    head_size: int
    sliding: bool


class Size(NamedTuple):
    tree: dict[str, Any]
    """Arguments of `random_tree`."""
    small_budget: int
    """Less than the prompt, so that even the shared part takes several passes."""
    window: int


# A new precision or size of heads costs a compilation, so not every combination is tried.
# The most used come first.
CASES = [
    Case("lora", 128, sliding=False),
    Case("full", 128, sliding=True),
    Case("lora", 64, sliding=True),
    Case("float32", 64, sliding=False),
    Case("float32", 128, sliding=True),
]
SIZES = {
    # No length is a multiple of FlexAttention's block of 128, and the prompt spans several blocks.
    "cuda": Size({"prompt": 600, "action": 41, "result": 90, "forks": [3, 2, 1]}, 400, 150),
    "cpu": Size({"prompt": 20, "action": 3, "result": 4, "forks": [2, 2]}, 16, 8),
}
WHOLE_TREE = 4096
TOLERANCES = {"float32": 1e-3, "lora": 0.05, "full": 0.05}


def run(device: str, report: Report) -> None:
    for case in CASES:
        for pack_tokens in (WHOLE_TREE, SIZES[device].small_budget):
            with report.case(**case._asdict(), pack_tokens=pack_tokens) as row:
                compare(case, pack_tokens, device, row)


def compare(case: Case, pack_tokens: int, device: str, row: Row) -> None:
    shape = _shape_of(case, SIZES[device].window)
    paths = random_tree(0, shape["vocab_size"], **SIZES[device].tree)
    network = make_network(shape, case.training, device)
    learner = PackedLearner(network, learning_for(case.training, pack_tokens=pack_tokens))
    expected = plain_gradient(
        make_network(shape, case.training, device, packing=False).model, paths
    )

    row["packed_tokens"] = learner.backward(paths, Clipped())["packed_tokens"]
    found = _flat_gradient(network.model)
    row["relative_error"] = ((found - expected).norm() / expected.norm()).item()
    tolerance = TOLERANCES[case.training]
    require(row["relative_error"] < tolerance, f"The gradient is off by more than {tolerance}.")

    if device == "cuda":  # a CPU has no backward pass for FlexAttention
        row["kernels"] = flex_backward_kernels(lambda: learner.backward(paths, Clipped()))
        require(bool(row["kernels"]), "FlexAttention's compiled backward kernel never ran.")


def plain_gradient(model: Any, paths: Sequence[Path]) -> Tensor:
    """The gradient of `Clipped()` on its first update: by transformers alone, and in float32."""
    model = model.float()
    episodes = [Tokens.up_to(path.turns[-1]) for path in paths]
    trained_tokens = sum(sum(episode.sampled) for episode in episodes)
    for path, episode in zip(paths, episodes, strict=True):
        ids = torch.tensor(episode.ids, device=model.device)
        is_sampled = torch.tensor(episode.sampled, device=model.device)
        logits = model(input_ids=ids[None], use_cache=False).logits[0, :-1]
        logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[is_sampled[1:]]
        advantage = path.advantages[0][0]
        (-advantage * logprobs.sum() / trained_tokens).backward()
    return _flat_gradient(model)


def flex_backward_kernels(work: Callable[[], object]) -> list[str]:
    """Name the attention kernels that the backward passes of some work launch.

    `Network.flex` is not proof enough: where torch cannot compile FlexAttention, it goes on with a
    dense stand-in that gives the same numbers.
    """
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        work()
    # Inductor makes FlexAttention from a Triton template, and names a kernel after its kind.
    launches = [event for event in profiler.events() if event.name.startswith("triton_tem_")]
    return sorted({event.name for event in launches if _is_in_backward_pass(event)})


def _is_in_backward_pass(event: Any) -> bool:
    """Go by the nearest compiled function, since a backward pass may recompute a forward one."""
    while event is not None and not event.name.startswith("CompiledFunction"):
        event = event.cpu_parent
    return event is not None and event.name.startswith("CompiledFunctionBackward")


def _shape_of(case: Case, window: int) -> Shape:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": case.head_size}
    if not case.sliding:
        return TINY | heads
    layers = {"layer_types": ["sliding_attention", "full_attention"]}
    return TINY | heads | layers | {"use_sliding_window": True, "sliding_window": window}


def _flat_gradient(model: Any) -> Tensor:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([weight.grad.float().flatten() for weight in trained])
