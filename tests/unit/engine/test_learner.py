import math

import pytest
import torch

from forkgym import ForkgymError, UsageError
from forkgym.algos import Clipped, Passes
from forkgym.core.batch import Path
from forkgym.core.errors import MismatchError
from forkgym.core.tree import Turn
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from tests.support import kit


def learner(**settings):
    return PackedLearner(Network(kit.model()), Learning(lr=1e-2, **settings), reference=True)


def weights(learner):
    return torch.cat([p.detach().flatten() for p in learner.parameters.values()])


def gradient(learner):
    return torch.cat([p.grad.flatten() for p in learner.parameters.values()])


def test_only_action_tokens_are_trained_each_with_its_turns_advantage():
    first = Turn(context_ids=[1, 2], action_ids=list(range(20)))
    second = Turn(extends=first, context_ids=[7] * 300, action_ids=[5, 6])
    seen = []

    def loss(batch):
        seen.append(batch.advantages.tolist())
        return Clipped()(batch)

    metrics = learner().update([Path.per_turn([first, second], [0.5, -2.0])], loss)
    assert metrics["trained_tokens"] == 22
    assert seen[0] == [0.5] * 20 + [-2.0] * 2


@pytest.mark.parametrize("pack_tokens", [1, 100])
@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({"aggregation": "token_mean"}, (1 / 4, 1 / 4)),
        ({"aggregation": "sequence_mean"}, (1 / 2, 1 / 6)),
        ({"aggregation": "constant", "length_constant": 10}, (1 / 20, 1 / 20)),
    ],
)
def test_divisors_ignore_the_split_and_masked_paths(options, shares, pack_tokens):
    short, long, masked = (Turn(context_ids=[n], action_ids=[4] * n) for n in (1, 3, 5))
    masked.spans = [("forced", 0, 5)]
    paths = [Path.per_turn([t], [a]) for t, a in ((short, 1), (masked, 9), (long, -1))]
    found, expected = learner(pack_tokens=pack_tokens), learner()
    found.backward(paths, Clipped(**options))
    sums = [
        kit.plain_logprobs(expected.network.model, t.context_ids, t.action_ids).sum()
        for t in (short, long)
    ]
    (-shares[0] * sums[0] + shares[1] * sums[1]).backward()
    torch.testing.assert_close(gradient(found), gradient(expected))


def test_masked_and_missing_log_probabilities_stay_out_of_the_loss():
    turn = Turn(context_ids=[1], action_ids=[2, 3, 4, 5], spans=[("forced", 0, 2)])
    trainer = learner()
    true = trainer.score([turn])[turn].tolist()
    turn.logprobs = [-math.inf, -200.0, None, true[3]]
    old = {turn: torch.tensor([-math.inf, -200.0, *true[2:]])}
    seen = []

    def loss(batch):
        seen.append(batch.sampled.tolist())
        return Clipped(scope="turn")(batch)

    metrics = trainer.update([Path.per_turn([turn], [1.0])], loss, old)
    assert seen[0] == pytest.approx(true[2:])
    assert (metrics["missing_logprobs"], metrics["logprob_gap"]) == (1, pytest.approx(0, abs=1e-6))
    assert metrics["loss"] == pytest.approx(-1)
    assert weights(trainer).isfinite().all()


def test_a_batch_that_says_nothing_leaves_the_weights_alone():
    trainer, turn = learner(), Turn(context_ids=[1], action_ids=[2, 3])
    trainer.update([Path.per_turn([turn], [1.0])], Clipped())  # gives Adam momentum
    before = weights(trainer)
    masked = Path(turns=[turn], advantages=[[1.0, 1.0]], counts=[[False, False]])
    for paths in ([], [masked], [Path.per_turn([turn], [0.0])]):
        assert Passes()(paths, Clipped(), trainer) == {"trained_tokens": 0}
    assert torch.equal(weights(trainer), before)
    assert trainer.network.version == 1


def test_samples_from_other_weights_are_refused():
    trainer, turn = learner(), Turn(context_ids=[1], action_ids=[2, 3], logprobs=[-0.01, -0.01])
    before = weights(trainer)
    with pytest.raises(MismatchError, match="other weights"):
        trainer.update([Path.per_turn([turn], [1.0])], Clipped())
    assert torch.equal(weights(trainer), before)


def test_one_badly_rounded_token_that_a_group_shares_does_not_stop_a_run():
    trainer = learner()
    turns = [Turn(context_ids=[1], action_ids=[*range(2, 14)]) for _ in range(8)]
    for turn in turns:
        turn.logprobs = trainer.network.logprobs(turn)
        turn.logprobs[3] += 1.5
    metrics = trainer.update([Path.per_turn([turn], [1.0]) for turn in turns], Clipped())
    assert metrics["logprob_gap"] == pytest.approx(1.5 / 12, abs=1e-4)
    assert metrics["logprob_gap_trimmed"] < 1e-4 and trainer.network.version == 1


def test_a_gradient_that_is_not_finite_is_not_applied():
    trainer, turn = learner(), Turn(context_ids=[1], action_ids=[2])
    with pytest.raises(ForkgymError, match="not finite"):
        trainer.update([Path.per_turn([turn], [math.nan])], Clipped())
    assert weights(trainer).isfinite().all()


def test_turns_without_tokens_are_refused():
    with pytest.raises(UsageError, match="no token ids"):
        learner().update([Path.per_turn([Turn()], [1.0])], Clipped())


def test_the_reference_is_the_starting_model_and_entropy_is_exact():
    trainer, turn = learner(), Turn(context_ids=[1], action_ids=[2, 3])
    start = trainer.score([turn])[turn]
    paths = [Path.per_turn([turn], [1.0])]
    trainer.update(paths, Clipped())
    logits = trainer.network.model(torch.tensor([[1, 2]])).logits[0].detach()
    seen = []

    def loss(batch):
        seen.append(batch)
        return batch.entropy.sum()

    loss.needs = ("reference", "entropy")
    trainer.update(paths, loss)
    torch.testing.assert_close(seen[0].reference, start)
    torch.testing.assert_close(
        seen[0].entropy, torch.distributions.Categorical(logits=logits).entropy()
    )
    assert (seen[0].logprobs > start).all()


def test_later_passes_are_clipped_against_the_first():
    trainer = learner()
    paths = [Path.per_turn([Turn(context_ids=[g], action_ids=[2])], [1.0], group=g) for g in (1, 2)]
    ratios = []

    def loss(batch):
        ratios.append((batch.logprobs - batch.old).exp().item())
        return Clipped()(batch)

    Passes(epochs=2, minibatches=2)(paths, loss, trainer)
    assert len(ratios) == 8  # each step also evaluates the loss for its metric
    assert ratios[0] == pytest.approx(1) and ratios[-1] > 1.2


def test_the_rate_follows_its_schedule():
    trainer = learner(lr_schedule=[[1, 1.0], [3, 0.2]], betas=(0, 0))
    moves = []
    for _ in range(5):
        before, turn = weights(trainer), Turn(context_ids=[1], action_ids=[2, 3])
        trainer.update([Path.per_turn([turn], [-1.0])], Clipped())
        moves.append((weights(trainer) - before).abs().max().item())
    # With no memory, Adam moves each weight by the rate.
    assert moves == pytest.approx([0.01, 0.01, 0.006, 0.002, 0.002], rel=1e-3)


@pytest.mark.parametrize("points", [[[2, 1], [2, 0.5]], [[0, 1], [9, 0]], [[-1, 1]], [1, 2]])
def test_a_schedule_that_makes_no_sense_is_refused(points):
    with pytest.raises(ValueError, match="lr_schedule"):
        Learning(lr_schedule=points)
