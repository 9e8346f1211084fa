"""Run by torchrun: the ranks' gradient on random trees, against plain transformers' in one process.

Prints, for each kind of team, the bytes that each rank received in one large update.
"""

import itertools
import json

import pytest
import torch
import torch.distributed as dist

from forkgym.algos import Clipped
from forkgym.core.batch import Path
from forkgym.core.tree import Turn
from forkgym.engine import process_group, team
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.orders import Orders
from forkgym.engine.settings import Learning
from tests.support import gradients, kit

EPISODES, PROMPT, OBSERVATION, ACTION, TURNS = 12, 30, 150, 50, 2


def check_gradient(learner, orders, seed):
    """Both kinds of loss: those that are evaluated after each pass, and one that couples turns."""
    paths, loss = gradients.random_paths(seed), gradients.LOSSES[seed % len(gradients.LOSSES)]
    model = kit.model()
    turns = list(dict.fromkeys(turn for path in paths for turn in path.turns))
    with torch.no_grad():
        plain = {t: kit.plain_logprobs(model, t.full_context(), t.action_ids, 1) for t in turns}
    old = {turn: values + 0.2 * torch.randn_like(values) for turn, values in plain.items()}
    expected = loss(gradients.plain_batch(model, paths, old, 1))
    expected.backward()

    for turn, scores in learner.score(turns).items():
        torch.testing.assert_close(scores, plain[turn], rtol=1e-4, atol=1e-5)
    found = learner.backward(paths, loss, old)["loss"]
    assert found == pytest.approx(expected.item(), rel=1e-4, abs=1e-6)
    for gradient, parameter in zip(orders.give("gradients"), model.parameters(), strict=True):
        assert (gradient - parameter.grad).norm() <= 1e-4 * parameter.grad.norm() + 1e-6


def check_failing_loss(learner):
    def loss(batch):
        raise ZeroDivisionError

    loss.separable = True
    with pytest.raises(ZeroDivisionError):
        learner.update(gradients.random_paths(0), loss)
    assert learner.network.version == 0


def run_out_of_memory_once(network):
    """Fail this rank's third pass with a gradient, when earlier ones have left theirs."""
    passes, score = itertools.count(), network.score

    def failing(*arguments, **options):
        if torch.is_grad_enabled() and next(passes) == 2:
            raise torch.OutOfMemoryError
        return score(*arguments, **options)

    network.score = failing


def run_out_of_memory_in_long_packs(network):
    score = network.score
    network.recompute_activations()  # so that only shorter packs are left to try

    def failing(pack, *arguments, **options):
        if torch.is_grad_enabled() and len(pack.ids) > 2 * ACTION:
            raise torch.OutOfMemoryError
        return score(pack, *arguments, **options)

    network.score = failing


def check_single_pack_that_is_cut_up(learner, orders):
    """A loss that couples turns must not see stand-ins for the scores of a later pack."""

    def loss(batch):
        return batch.logprobs.mean() ** 2

    path, model = next(long_episodes()), kit.model()
    old = {turn: torch.zeros(ACTION) for turn in path.turns}
    plain = [kit.plain_logprobs(model, t.full_context(), t.action_ids, 1) for t in path.turns]
    (torch.cat(plain).mean() ** 2).backward()
    learner.backward([path], loss, old)
    for gradient, parameter in zip(orders.give("gradients"), model.parameters(), strict=True):
        assert (gradient - parameter.grad).norm() <= 1e-3 * parameter.grad.norm() + 1e-6


def long_episodes():
    for number in range(EPISODES):
        turns = [Turn(context_ids=[number] * PROMPT, action_ids=[1] * ACTION)]
        for _ in range(TURNS):
            turns.append(
                Turn(extends=turns[-1], context_ids=[2] * OBSERVATION, action_ids=[3] * ACTION)
            )
        yield Path.per_turn(turns, [1.0] * len(turns))


def main(kind, budget, received):
    orders = Orders(process_group.join(torch.device("cpu")))
    network = Network(kit.model())
    sharding = (network.dtype, lambda weights: None) if kind is team.Sharded else ()
    members = kind(network.model, *sharding)
    learner = PackedLearner(network, Learning(pack_tokens=budget), team=members, orders=orders)
    parameters = learner.parameters.values()
    orders.register("gradients", lambda: [members.whole(each.grad) for each in parameters])
    orders.register("run out", lambda: run_out_of_memory_once(network))
    orders.register("run out in long packs", lambda: run_out_of_memory_in_long_packs(network))
    orders.register("recomputes", lambda: members.total(network.recomputes))
    orders.register("forget", received.clear)
    by_rank = [None] * members.size
    orders.register("note bytes", lambda: dist.all_gather_object(by_rank, sum(received)))
    orders.register(
        "budget", lambda n: setattr(learner._packer, "settings", Learning(pack_tokens=n))
    )
    if members.rank:
        orders.follow()
    else:
        check_failing_loss(learner)
        for seed in range(4):
            check_gradient(learner, orders, seed)
        if not members.is_sharded:
            orders.give("run out")
            check_gradient(learner, orders, 1)
            assert orders.give("recomputes")
        orders.give("budget", 512)
        orders.give("forget")
        learner.backward([*long_episodes()], Clipped())
        orders.give("note bytes")
        if not members.is_sharded:
            orders.give("run out in long packs")
            check_single_pack_that_is_cut_up(learner, orders)
        orders.dismiss()
    return by_rank


def counting_received_bytes():
    received, receive = [], dist.recv

    def counted(tensor, *arguments):
        received.append(tensor.nbytes)
        return receive(tensor, *arguments)

    dist.recv = counted
    return received


if __name__ == "__main__":
    received = counting_received_bytes()
    found = {kind.__name__: main(kind, 24, received) for kind in (team.Replicated, team.Sharded)}
    if not dist.get_rank():
        print(json.dumps(found))
