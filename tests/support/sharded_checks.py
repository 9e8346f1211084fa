"""Run by torchrun: compare sharded models with whole ones. python sharded_checks.py CASES

Each case is the name of a function here, and its arguments.
"""

import json
import sys
import threading
import time
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest import mock

import psutil
import torch
import torch.distributed as dist

from forkgym.algos import Clipped
from forkgym.core.concurrency import Worker
from forkgym.core.tree import Turn
from forkgym.engine import probes, process_group, slices, weights, whole_weights
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.precision import compute_dtype
from forkgym.engine.rank_weights import RankWeights
from forkgym.engine.sampler import LocalSampler
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.sharded_model import ShardedModel, sharded_teacher
from forkgym.engine.team import Replicated
from forkgym.engine.whole_weights import WholeWeights
from tests.support.gradients import random_paths
from tests.unit.engine.test_sampler import PROMPTS, sample

PROBE = Turn(context_ids=[5, 6, 7], action_ids=[8, 9, 10, 11])
GROUP = None


def on_ranks(name, compute, learning):
    """Load a sharded learner. The other ranks follow the first, and then get None."""
    orders = Orders(GROUP)
    sharded = ShardedModel(name, compute, learning, 3, None, orders)
    learner = PackedLearner(sharded.network, learning, team=sharded.team, orders=orders)
    rank_weights = RankWeights(learner, sharded.weights, orders)
    if sharded.team.rank:
        return orders.follow()
    return sharded, learner, rank_weights, orders


def same_as_one_process(name, lora_rank, dtype="float32"):
    compute = Compute(device="cpu", dtype=dtype)
    learning = Learning(lora_rank=lora_rank, pack_tokens=60, lr=1e-3, max_grad_norm=1e9)
    if not (found := on_ranks(name, compute, learning)):
        return
    sharded, learner, rank_weights, orders = found
    model = weights.load_model(name, compute, learning, 3)
    one = PackedLearner(
        Network(model, dtype=compute_dtype(dtype, model.device, model.config)), learning
    )
    whole, network = WholeWeights(model), sharded.for_first_rank()
    is_exact = dtype == "float32"
    close = {"rtol": 0, "atol": 1e-4 if is_exact else 0.05}

    def assert_same_scores():
        torch.testing.assert_close(network.logprobs(PROBE), one.network.logprobs(PROBE), **close)

    assert (network.packs, learner.network.packs) == (one.network.packs,) * 2
    assert sharded.weights.specs(torch.bfloat16) == whole.specs(torch.bfloat16)
    halved = [dict(each.tensors(torch.bfloat16)) for each in (sharded.weights, whole)]
    torch.testing.assert_close(*halved, rtol=0, atol=0)
    torch.testing.assert_close(
        sharded.weights.gather([*model.state_dict()]), model.state_dict(), rtol=0, atol=0
    )
    torch.testing.assert_close(network.embed([3, 200]), one.network.embed([3, 200]))
    if lora_rank:
        ends = [each.exaggerate_adapter() for each in (sharded.weights, whole)]
        assert_same_scores()
        with network.model.disable_adapter(), model.disable_adapter():
            assert_same_scores()
        for end in ends:
            end()

    samplers = [LocalSampler(each, Worker(), str) for each in (network, one.network)]
    ours, theirs = (sample(each, PROMPTS[2:], max_tokens=3) for each in samplers)
    if is_exact:
        assert [each.ids for each in ours] == [each.ids for each in theirs]

    # After one step Adam's first moment is a tenth of the gradient.
    paths, out = random_paths(2)[:6], Path(f"out-{time.monotonic_ns()}")
    for each in (learner, one):
        each.update(paths, Clipped())
    assert network.version == 1
    rank_weights.save(out)
    expected = {key: each.clone() for key, each in one.moments().items()}
    weights.restore_learner(one, out, 1)
    found = one.moments()
    assert found.keys() == expected.keys()
    gradients = [key for key in found if key.endswith(":exp_avg")]
    for keys in [[key] for key in gradients] if is_exact else [gradients]:
        ours, theirs = (torch.cat([each[k].flatten() for k in keys]) for each in (found, expected))
        error = (ours - theirs).norm()
        assert error <= (1e-3 if is_exact else 0.05) * theirs.norm() + 1e-7, keys[0]
    print(f"{name} in {dtype}: the last relative error is {error / theirs.norm():.2g}")
    assert_same_scores()

    one.update(paths, Clipped())
    weights.save_learner(one, later := out / "later")
    rank_weights.restore(later, 2)
    rank_weights.save(out / "again")
    expected = {key: each.clone() for key, each in (one.moments() | model.state_dict()).items()}
    weights.restore_learner(one, out, 1)
    weights.restore_learner(one, out / "again", 2)
    torch.testing.assert_close(one.moments() | model.state_dict(), expected, rtol=0, atol=0)
    assert_same_scores()
    orders.dismiss()


def probe_fails_on_one_rank(name):
    """The last rank's probe stops in its first layer, as when a kernel does not compile there."""
    orders, compute = Orders(GROUP), Compute(device="cpu")
    is_last = dist.get_rank() == dist.get_world_size() - 1
    failing = mock.patch.object(probes._DryPlan, "attend", side_effect=RuntimeError("no compiler"))
    with failing if is_last else nullcontext():
        sharded = ShardedModel(name, compute, Learning(lora_rank=4), 3, None, orders)
        teacher = sharded_teacher(name, compute)
    assert not sharded.network.packs and not teacher.packs
    whole = Network(weights.load_model(name, compute))
    torch.testing.assert_close(teacher.logprobs(PROBE), whole.logprobs(PROBE))


def ranks_pack_differently(name):
    """Under DDP, only the first rank shares prefixes."""
    orders, learning = Orders(GROUP), Learning(lora_rank=0, pack_tokens=60)
    models = [weights.load_model(name, Compute(device="cpu"), learning) for _ in range(2)]
    network, team = Network(models[0], packing=not dist.get_rank()), Replicated(models[0])
    learner = PackedLearner(network, learning, team=team, orders=orders)
    if team.rank:
        orders.follow()
        return
    learners = learner, PackedLearner(Network(models[1]), learning)
    for each in learners:
        each.backward(random_paths(2)[:6], Clipped())
    orders.dismiss()
    torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in models))


@contextmanager
def growing_less_than(limit, what):
    """Watch the process's own memory, which leaves out the files that it has mapped."""
    process, is_over = psutil.Process(), threading.Event()

    def used():
        info = process.memory_info()
        return info.rss - info.shared

    def watch():
        while not is_over.wait(0.001):
            seen.append(used())

    seen = [used()]
    (watcher := threading.Thread(target=watch, daemon=True)).start()
    yield
    is_over.set()
    watcher.join()
    growth = max(*seen, used()) - seen[0]
    print(f"{what}: {growth / 2**20:.0f} MiB of {limit / 2**20:.0f}")
    assert growth < limit, f"{what} took {growth} bytes"


def never_whole(name, size, lora_rank):
    """`size` is that of the float32 weights, of which each of the two ranks may keep half."""
    whole_weights._FILE_BYTES, slices._BUNDLE_BYTES = (1, 2**30), 2**20
    learning, orders = Learning(lora_rank=lora_rank), Orders(GROUP)
    with growing_less_than(0.8 * size, "loading"):
        sharded = ShardedModel(name, Compute(device="cpu"), learning, 0, None, orders)
    learner = PackedLearner(sharded.network, learning, team=sharded.team, orders=orders)
    rank_weights, out = RankWeights(learner, sharded.weights, orders), Path(f"big-{lora_rank}")
    with growing_less_than(0.4 * size, "sampling, scoring and saving"):
        if sharded.team.rank:
            orders.follow()
        else:
            network = sharded.for_first_rank()
            network.logprobs(PROBE)
            sample(LocalSampler(network, Worker(), str, cache_gb=0.001), [[1, 2]], max_tokens=2)
            rank_weights.save(out)
            orders.dismiss()
    with growing_less_than(0.8 * size, "resuming"):
        weights.restore_learner(learner, out, 0)


if __name__ == "__main__":
    GROUP = process_group.join(torch.device("cpu"))
    for function, *arguments in json.loads(sys.argv[1]):
        sys.stderr.write(f"{function}{arguments}\n")
        globals()[function](*arguments)
    GROUP = None
