"""Random trees, and the check that packed passes over them give plain transformers' gradient."""

import random

import pytest
import torch

from forkgym.algos import Clipped
from forkgym.core.batch import Path, TokenBatch
from forkgym.core.tree import Turn
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from tests.support import kit

LOSSES = [
    Clipped(),
    Clipped(scope="turn", aggregation="sequence_mean"),
    Clipped(scope="episode", aggregation="sequence_mean"),
    Clipped(aggregation="constant", length_constant=50, dual_clip=1.1),
]


def random_paths(seed):
    """Forks between and inside turns, twin turns, restarted contexts and masked tokens."""
    rng = random.Random(seed)

    def ids(most):
        return [rng.randrange(3, rng.choice([5, 64])) for _ in range(rng.randint(1, most))]

    def leaves(parent, depth):
        context, actions = ids(14), [ids(6)]
        extends = parent if rng.random() < 0.85 else None
        for _ in range(rng.randint(1, 3)):
            actions.append(actions[-1][: rng.randint(0, 4)] + ids(3)[: rng.randint(0, 3)] or [3])
            turn = Turn(parent=parent, extends=extends, context_ids=context, action_ids=actions[-1])
            yield from leaves(turn, depth + 1) if depth < rng.randint(1, 3) else [turn]

    paths = []
    for group in range(2):
        for leaf in leaves(None, 0):
            turns = leaf.lineage()
            advantages = [rng.choice([0, rng.gauss(0, 1), 1]) for _ in turns]
            paths.append(Path.per_turn(turns, advantages, weight=rng.choice([1, 0.5]), group=group))
            paths[-1].counts = [[rng.random() < 0.9 for _ in t.action_ids] for t in turns]
    return paths


def plain_batch(model, paths, old, temperature):
    """Every turn of every path through the model by itself."""
    rows = []
    for p, path in enumerate(paths):
        for t, turn in enumerate(path.turns):
            values = kit.plain_logprobs(model, turn.full_context(), turn.action_ids, temperature)
            rows += [
                (values[i], old[turn][i], path.advantages[t][i], path.weight, p * 100 + t, p)
                for i in range(len(values))
                if path.counts[t][i]
            ]
    now, before, advantages, weights, turns, owners = zip(*rows, strict=True)
    advantages, weights, turns, owners = (
        torch.tensor(each, device=model.device) for each in (advantages, weights, turns, owners)
    )
    return TokenBatch(
        logprobs=torch.stack(now),
        old=torch.stack(before),
        sampled=torch.stack(before),
        advantages=advantages,
        weights=weights,
        turn_ids=turns.unique(return_inverse=True)[1],
        path_ids=owners.unique(return_inverse=True)[1],
        group_ids=owners,
    )


def take_gradients(model):
    trained = [(name, p) for name, p in model.named_parameters() if p.grad is not None]
    gradients = {name: p.grad.clone() for name, p in trained}
    model.zero_grad()
    return gradients


def assert_exact(model, seed, *, packs, budgets=(7, 40, 10_000), **settings):
    paths, loss, temperature = random_paths(seed), LOSSES[seed % len(LOSSES)], [1, 0.6][seed % 2]
    turns = list(dict.fromkeys(turn for path in paths for turn in path.turns))
    with torch.no_grad():
        plain = {
            t: kit.plain_logprobs(model, t.full_context(), t.action_ids, temperature) for t in turns
        }
    torch.manual_seed(seed)
    old = {turn: values + 0.2 * torch.randn_like(values) for turn, values in plain.items()}
    expected_loss = loss(plain_batch(model, paths, old, temperature))
    expected_loss.backward()
    expected = take_gradients(model)
    # Some gradients are 0 but for rounding, such as the queries' in a window of one token.
    noise = 1e-6 * max(gradient.norm() for gradient in expected.values())

    net = Network(model)
    assert net.packs == packs
    for budget in budgets:
        own = PackedLearner(net, Learning(pack_tokens=budget, **settings), temperature=temperature)
        scores = own.score(turns)
        for turn in turns:
            torch.testing.assert_close(scores[turn], plain[turn], rtol=1e-4, atol=1e-5)
        metrics = own.backward(paths, loss, old)
        assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-6)
        found = take_gradients(model)
        assert found.keys() == expected.keys()
        for name, gradient in found.items():
            assert (gradient - expected[name]).norm() <= 1e-4 * expected[name].norm() + noise, name
