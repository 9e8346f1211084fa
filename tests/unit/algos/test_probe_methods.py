"""SPAE, MRT, RLPR, PPPO and LaSeR, on examples that are worked out by hand."""

import math

import pytest
import torch

from forkgym.algos import parts
from forkgym.core import TokenBatch
from forkgym.core.errors import UsageError
from tests.support.kit import flat_tree
from tests.support.probes import GivenChances

Z = math.sqrt(0.5)  # a success and a failure, standardised
HALF = math.log(2)  # the entropy at which the confidence is 0.5


def by_turn(paths):
    return [[row[0] for row in path.advantages] for path in paths]


def close(rows):
    return [pytest.approx(row, abs=1e-5) for row in rows]


def spae_tree():
    # The potentials: at the start 0.15 + 0.1 - 0.5 = -0.25; sure and right 1; sure and wrong
    # 0.15 + 0.05 - 1 = -0.8.
    start = {"before": (0.2, HALF)}
    right, wrong = {"after": (1, 0)}, {"after": (0.1, 0)}
    return flat_tree(
        [{"details": start | right}, {"details": right}, 1.0],
        [{"details": start | right}, {"details": wrong}, 0.0],
    )


def test_spae_adds_the_change_in_potential_and_damps_a_success_that_goes_on():
    paths = parts.SPAE()([spae_tree()], GivenChances())
    assert by_turn(paths) == close([[Z + 0.625, Z / 2, Z], [-Z + 0.625, -Z - 0.9, -Z]])


def test_spae_as_published_gives_the_first_turn_no_change():
    paths = parts.SPAE(from_start=False)([spae_tree()], GivenChances())
    assert by_turn(paths) == close([[Z, Z / 2, Z], [-Z, -Z - 0.9, -Z]])


def test_mrt_adds_the_change_in_the_reward_for_stopping():
    def stop(reward):
        return {"marks": {"stopping_reward": reward}}

    shaped = {"reward": 1.5, "marks": {"shaped_reward": 0.5}}
    tree = flat_tree([stop(0.5), stop(1.0), shaped], [stop(0.0), {}, stop(1.0), 0.0])
    tree.meta["stopping_reward"] = 0.25
    expected = [[0.75 + 0.25, 0.75 + 0.5, 0.75], [-0.75 - 0.25, -0.75, -0.75, -0.75 - 1]]
    assert by_turn(parts.MRT()([tree])) == close(expected)


def test_rlpr_pays_the_rise_in_probability_where_a_group_differs_enough():
    def episode(final, **fields):
        return [{"details": {"before": (0.2, 0)}}, {"details": {"answer": (final, 0)}, **fields}]

    wide = flat_tree(episode(0.7), episode(0.1), episode(0.9, truncated=True))
    narrow = flat_tree(episode(0.5), episode(0.52))
    shaper, prober = parts.RLPR(), GivenChances()
    paid = shaper.pay([wide, narrow], 100, prober)
    assert paid == {wide.episodes()[0].last: pytest.approx(0.9 * 0.5)}
    assert prober.metrics["probability_paid_share"] == 3 / 5
    of_wide, of_narrow = 0.45 / math.sqrt(3), 0.018 * Z
    shaper.pay([narrow], 100, prober)
    usual = 0.99 * (of_wide + of_narrow) / 2 + 0.01 * of_narrow
    assert shaper.state_dict() == {"usual_deviation": pytest.approx(usual)}


def test_pppo_credits_a_prefix_with_its_continuations():
    def end(reward, **marks):
        return {"reward": reward, "marks": marks}

    # The first episode won by luck, with a value of 1/3. The second lost, with one of 2/3.
    tree = flat_tree(
        [0.0, end(1.0, prefix_tokens=3)],
        [0.0, end(0.0, prefix_tokens=1)],
        *([end(float(rank), continues_prefix=rank)] for rank in (0, 0, 1, 1)),
    )
    first, second = parts.PPPO()([tree])
    assert first.advantages == close([[-Z, -Z], [-Z, 0]])
    assert second.advantages == close([[Z, 0], [0, 0]])
    assert second.counts == [[True, True], [True, True]]


@pytest.mark.parametrize(
    ("rewards", "share"), [([0.1, 0.2], 0.15), ([0.3, 0.1, 0.2, 0.4], 0.25), ([0] * 9, 0.35)]
)
def test_pppos_prefix_grows_when_validation_stalls(rewards, share):
    growth = parts.PPPOGrowth()
    for _ in range(2):  # as when a run resumes
        growth.observe_validations([{"mean_reward": reward} for reward in rewards])
    assert growth.current_share == pytest.approx(share)


def laser_tree():
    ends = [(1.0, -20), (0.0, -14), (0.0, -17)]  # the self-scores are 0, 0.6 and 0.3
    return flat_tree(*([{"reward": r, "details": {"spare": logprob}}] for r, logprob in ends))


def test_laser_mixes_its_self_score_into_the_advantage_after_a_warm_up():
    credit, prober = parts.LaSeR(usual_logprob=-20), GivenChances()
    won, lost = 2 / math.sqrt(3), -1 / math.sqrt(3)
    credit.begin_step(20, 100)
    assert by_turn(credit([laser_tree()], prober)[::2]) == close([[won], [lost], [lost]])
    credit.begin_step(21, 100)
    mixed = [[0.9 * won - 0.1], [0.9 * lost + 0.1], [0.9 * lost]]
    assert by_turn(credit([laser_tree()], prober)[::2]) == close(mixed)
    assert prober.metrics == {"self_score_accuracy": pytest.approx(1 / 3)}


def test_lasers_loss_weighs_successes_and_failures_alike():
    fits = parts.LaSeR(usual_logprob=-20)([laser_tree()], GivenChances())[1::2]
    logprobs = torch.tensor([-1.0, -20, -14, -17])
    batch = TokenBatch(
        logprobs=logprobs,
        old=logprobs,
        sampled=logprobs,
        advantages=torch.tensor([2.0, *(path.advantages[0][0] for path in fits)]),
        weights=torch.tensor([1.0, *(path.weight for path in fits)]),
        demonstrated=torch.tensor([False, *(path.demonstration for path in fits)]),
        **dict.fromkeys(("turn_ids", "path_ids", "group_ids"), torch.arange(4)),
    )
    error = (1.0 + (0.36 + 0.09) / 2) / 2
    assert parts.LaSeRLoss()(batch).item() == pytest.approx(-2 + 0.1 * error)


def test_laser_refuses_a_token_that_a_success_would_make_likely():
    tree = flat_tree(*[[{"details": {"spare": -9.0}}]] * 2)
    with pytest.raises(UsageError, match="too likely"):
        parts.LaSeR()([tree], GivenChances())
