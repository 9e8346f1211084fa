"""Worked examples of the shapers that weigh single tokens, and of the losses that go with them."""

import math
from dataclasses import replace

import torch
from pytest import approx

from forkgym.algos import parts as algos
from forkgym.algos.recipes import RECIPES
from forkgym.core import Logits
from tests.support.batches import batch


def shaped(shaper, given):
    return shaper(given).advantages.tolist()


def logs(*chances):
    return [math.log(chance) for chance in chances]


def test_span_weights():
    given = batch([2.0] * 5, [0] * 5, spans=[0, 1, 2, 3, 4])
    assert shaped(algos.SpanWeights(), given) == approx([2, 2, 0.4, 2, 2])
    shaper = algos.SpanWeights(text=0, reasoning=0.5, syntax=1, tool=2, argument=3)
    assert shaped(shaper, given) == [0, 1, 2, 4, 6]


def test_a_scaling_shaper_reports_what_it_changed_and_warns_if_that_is_nothing(caplog):
    idle, busy = algos.SpanWeights(), algos.SpanWeights()
    busy(batch([1.0, 1.0, -1.0, 1.0, 0.0], [0] * 5, spans=[2, 0, 0, 0, 2]))
    assert busy.adapt({}) == {"span_weights_share": 0.25}
    assert busy.adapt({}) == {}
    for shaper in (busy, idle):
        assert not caplog.text
        for _ in range(12):
            shaper(batch([1.0], [0], spans=[0]))
            assert shaper.adapt({}) == {"span_weights_share": 0}
    assert caplog.text.count("'span_weights' has changed no advantage") == 1


def test_steer():
    # log p + H is 1, -0.5 and 0, so m is 1 / 0.25 * 0.25 * 1, 2 / 0.5 * 0.25 * 0.5, and 0.
    fields = {"logprobs": logs(0.5, 0.5, 0.5), "old": logs(0.25, 0.5, 0.5)}
    fields["entropy"] = [math.log(2) + gap for gap in (1, -0.5, 0)]
    given = batch([1.0, -2.0, 3.0], [0, 1, 2], **fields)
    assert shaped(algos.STEER(), given) == approx([0.8, -2 * 0.8**0.5, 3])
    # The greatest m is 0.01, which is half of the least scale.
    assert shaped(algos.STEER(), batch([0.01, 0, 0], [0, 1, 2], **fields))[0] == approx(
        0.01 * 0.8**0.5
    )


def test_ulorl_masks_mastered_positive_tokens_only_at_low_entropy():
    for entropy, first in ((0.19, 0), (0.21, 1)):
        given = batch(
            [1.0, 1.0, -1.0],
            [0] * 3,
            logprobs=logs(0.995, 0.98, 0.995),
            entropy=[0, 0, 3 * entropy],
        )
        assert shaped(algos.UloRL(), given) == [first, 1, -1]


def test_gepo_takes_its_bounds_from_earlier_steps():
    shaper = algos.GEPO()
    # The groups' entropies are 1 and 3, so the bounds are too, whatever the groups' sizes.
    first = batch([1.0] * 4, [0, 0, 0, 1], group_ids=[0, 0, 0, 1], entropy=[0.0, 1, 2, 3])
    assert shaped(shaper, first) == shaped(shaper, first) == [1] * 4
    shaper.adapt({})
    resumed = algos.GEPO()
    resumed.load_state_dict(shaper.state_dict())
    entropy = [0.5, 0.5, 2.5, 2.5, 6, 6]
    second = batch([1.0, -1.0] * 3, [*range(6)], group_ids=[0, 0, 1, 1, 2, 2], entropy=entropy)
    assert shaped(resumed, second) == [0.5, -1, 1, -1, 1, -0.5]
    resumed.adapt({})
    assert resumed.state_dict()["history"] == approx([1.8 + 0.3, 4.5 + 4.25 / 3])


def test_gtpo_and_grpo_s():
    fields = {"group_ids": [0, 0, 0, 0, 1], "entropy": [1.0, 5.0, 1.0, 1.0, 0.0]}
    given = batch([1.0, 1.0, -1.0, -1.0, 1.0], [0, 0, 1, 1, 2], **fields)
    assert shaped(algos.GTPO(), given) == approx([0.95, 1.15, -1, -1, 1])
    assert shaped(algos.GTPO(scope="episode"), given) == approx([1.05, 1.05, -1, -1, 1])


def test_rsi_s_goes_by_surprisal_over_entropy():
    # The ratios are 4, 1, 3, 0.5 and 2, whose quartiles are 1 and 3.
    fields = {"logprobs": [-1.0, -1.0, -6.0, -4.0, -1.0], "entropy": [0.25, 1, 2, 8, 0.5]}
    shaper = algos.RSI(low_quantile=0.25, high_quantile=0.75)
    assert shaped(shaper, batch([1.0] * 5, [*range(5)], **fields)) == [0, 1, 1, 0, 1]


def test_less():
    # Token 0 has high entropy. Both outcomes have the run 1 2, but only in the first group.
    episodes = [[1, 2, 0, 3, 4, 0, 7], [0, 1, 2, 0, 5, 6, 0], [1, 2, 0, 0, 0, 8, 9]]
    tokens = [token for episode in episodes for token in episode]
    given = batch(
        [1.0] * 7 + [-1.0] * 14,
        [0] * 7 + [1] * 7 + [2] * 7,
        turn_ids=[0] * 7 + [1] * 7 + [2] * 6 + [3],
        group_ids=[0] * 14 + [1] * 7,
        tokens=tokens,
        entropy=[0.1 if token else 2.0 for token in tokens],
    )
    assert shaped(algos.LESS(min_tokens=2), given) == [
        *(0, 0, 1, 1.5, 1.5, 1, 1),
        *(-1, 0, 0, -1, -1.5, -1.5, -1),
        *(-1.5, -1.5, -1, -1, -1, -1, -1),
    ]


def test_perplexity_is_standardised_among_a_groups_episodes():
    # The first group's log-perplexities are 1, 2 and 3, whose sample deviation is 1.
    fields = {"old": [-0.5, -1.5, -2.0, -3.0, -9.0], "group_ids": [0, 0, 0, 0, 1]}
    given = batch([1.0, 1.0, 1.0, -1.0, 1.0], [0, 0, 1, 2, 3], **fields)
    assert shaped(algos.Perplexity(), given) == approx([1.01, 1.01, 1, -0.99, 1])


def test_position_runs_along_the_episode():
    given = batch([1.0] * 4 + [-1.0] * 2, [0, 0, 0, 1, 2, 2], turn_ids=[0, 0, 1, 2, 3, 3])
    assert shaped(algos.Position(), given) == approx([1, 1.05, 1.1, 1, -1, -1.1])


def test_rapo_scales_the_kl_term_by_the_success_rate():
    given = batch([0.0] * 3, [0, 1, 2], reference=logs(2, 2, 2), success_rates=[0, 0.5, 1])
    k3 = 2 - math.log(2) - 1
    assert algos.RAPO()(given).penalties.tolist() == approx([0, 0.02 * k3, 0.04 * k3], rel=1e-5)


def test_rover_looks_one_token_ahead_within_a_turn():
    given = batch([1.0, 1.0, -1.0], [0] * 3, turn_ids=[0, 0, 1], logprobs=[0.1, 0.2, 0.3])
    now = torch.tensor([-2.0, -3.0, -9.0], requires_grad=True)
    given = replace(given, reduced={"mean_logprob": now, "old_mean_logprob": torch.full([3], -3.5)})
    given.logprobs.requires_grad_()
    loss = algos.ROVER()(given)
    assert loss.item() == approx((1.4**2 + 0.8**2 + 1.3**2) / 3)
    loss.backward()
    assert now.grad is None
    logits = Logits(torch.tensor([[0.8, 0.2]]).log() + 5, torch.tensor([0]))
    assert algos.ROVER().reductions["mean_logprob"](logits).item() == approx(math.log(0.4))


def test_sspo_widens_a_sentences_bounds_with_its_entropy():
    # The update's mean entropy is 1, so the widths are 0.3, 0.1 (not 0) and 0.4 (not 0.6).
    given = batch(
        [1.0, 1.0, -1.0, -1.0, -1.0, 1.0],
        [0] * 6,
        sentence_ids=[0, 0, 1, 1, 1, 2],
        entropy=[1.0, 2.0, 0.0, 0.0, 0.0, 3.0],
        logprobs=logs(4, 1, 0.5, 0.5, 0.5, 2),
    )
    assert algos.SSPO().terms(given).tolist() == approx([-1.3, -1.3, 0.9, 0.9, 0.9, -1.4])


def test_dhpo_clips_its_two_ratios_apart():
    # The tokens' ratios are 2, 0.5 and 1.331, so the turn's is 1.1.
    given = batch([1.0] * 3, [0] * 3, logprobs=logs(2, 0.5, 1.331), entropy=[1.0, 2.0, 5.0])
    assert algos.DHPO().terms(given).tolist() == approx([-1.19, -0.8, -1.19])
    by_entropy = algos.DHPO(mixing="entropy", turn_eps_high=0.05)
    assert by_entropy.terms(given).tolist() == approx([-1.05, -(0.125 + 0.75 * 1.05), -1.28])


def test_tbpo_clips_a_failures_ratio_on_both_sides():
    given = batch([-1.0] * 4, [0, 0, 1, 2], logprobs=logs(4, 1, 0.5, 1.0005))
    assert RECIPES["tbpo"]["loss"].terms(given).tolist() == approx([1.001, 1.001, 0.9997, 1.0005])


def test_copg_is_a_variance_with_reinforces_gradient_at_the_reference():
    fields = {"logprobs": [1.0, 2.0, -1.0, 7.0], "reference": [0.0] * 4, "group_ids": [0, 0, 0, 1]}
    given = batch([0.5, 0.5, -0.5, 3.0], [0, 0, 1, 2], **fields)
    # u is 0.2 and -0.4 in the first group. The lone episode has nothing to differ from.
    assert algos.CoPG()(given).item() == approx(2 * 0.3**2 / 3 / 0.2)
    logprobs = torch.zeros(4, requires_grad=True)
    algos.CoPG()(replace(given, logprobs=logprobs)).backward()
    assert logprobs.grad.tolist() == approx([-0.5 / 3, -0.5 / 3, 0.5 / 3, 0], abs=1e-6)


def test_eksft_spares_the_unsure_tokens_and_those_that_have_drifted():
    given = batch([1.0] * 5, [0] * 5, logprobs=[-1.0, -2.0, -3.0, -4.0, -8.0])
    entropy = torch.tensor([0.1, 0.8, 0.2, 0.3, 0.1])

    def loss(*drift):
        reduced = {"scaled_entropy": entropy, "start_kl": torch.tensor(drift)}
        return algos.EKSFT()(replace(given, reduced=reduced)).item()

    assert loss(0.1, 0.2, 0.0, 0.3, 2.0) == approx((1 + 3 + 4) / 3 - 0.05 * 0.8 + 0.05 * 2)
    assert loss(*[0.0] * 5) == approx((1 + 3 + 4 + 8) / 4 - 0.05 * 0.8)
    own, start = torch.tensor([logs(0.5, 0.5)]), torch.tensor([logs(0.8, 0.2)])
    logits = Logits(own, torch.tensor([0]), start)
    found = {name: reduce(logits).item() for name, reduce in algos.EKSFT().reductions.items()}
    assert found == approx({"scaled_entropy": 1, "start_kl": math.log(1.25)})


def test_the_kl_term_is_weaker_where_the_starting_model_was_unsure():
    # The start has all, half and none of the greatest entropy. The policy finds each token at 1/8.
    start = torch.tensor([[0.25] * 4, [0.5, 0.5, 0, 0], [1, 0, 0, 0]]).log()
    logits = Logits(torch.zeros(3, 4), torch.tensor([0, 0, 0]), start)
    shaper = algos.CriticalKL(coef=1)
    reduced = {name: reduce(logits) for name, reduce in shaper.reductions.items()}
    given = replace(batch([0.0] * 3, [0] * 3, logprobs=logs(*[1 / 8] * 3)), reduced=reduced)
    expected = [0, (3 - math.log(4)) / 2, 7 - math.log(8)]
    assert shaper(given).penalties.tolist() == approx(expected, abs=1e-5)
