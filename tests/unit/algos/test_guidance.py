"""Worked examples of the credit rules and losses for episodes that were played with help."""

import math

import pytest
import torch

from forkgym import Task, UsageError
from forkgym.algos import parts as algos
from forkgym.algos.growth.graft import GRAFTED
from forkgym.core import TokenBatch
from forkgym.core.tree import ADVISED, GUIDED, ORIGINAL
from tests.support import kit
from tests.support.probes import GivenChances


def given(reward, logprob, tokens=2):
    marks = {GUIDED: "guide", "logprob": logprob}
    return [{"reward": reward, "marks": marks, "action_ids": [1] * tokens}]


def ranks_and_advantages(paths):
    return {path.turns[0].rank: path.advantages[0][0] for path in paths}


def test_ampo_puts_the_two_likeliest_solutions_in_place_of_the_two_worst_failures():
    # A token, the solutions have -3, -1 and -2. The second is the least likely as a whole.
    solutions = [given(1, -6), given(0.8, -10, tokens=10), given(1, -4)]
    tree = kit.flat_tree([0.2], [-1], [0], [-0.5], *solutions)
    paths = algos.AMPOCredit()([tree], prober := GivenChances())
    # The mixed group earns 0.2, 0, 0.8 and 1, with a mean of 0.5.
    assert ranks_and_advantages(paths) == pytest.approx({0: -0.3, 2: -0.5, 5: 0.3, 6: 0.5})
    assert [path.demonstration for path in paths] == [False, False, True, True]
    assert prober.metrics == {"guide_solutions": 2}


def test_ampo_keeps_a_failure_and_scores_nothing_where_it_has_no_choice():
    trees = [kit.flat_tree([0], [0], given(1, -1)), kit.flat_tree([1], [0])]
    paths = algos.AMPOCredit()(trees, prober := GivenChances())
    assert [path.advantages[0][0] for path in paths] == [-0.5, 0.5, 0.5, -0.5]
    assert prober.scored == []


def test_graft_scales_a_peers_advantage_by_how_much_less_likely_it_is_than_our_failures():
    own = [[{"reward": 0, "dropped": GRAFTED, "marks": {"logprob": lp}}] for lp in (-2, -6)]
    grafted = kit.flat_tree(*own, given(1, -6), given(0, -2), given(0.5, -4))
    paths = algos.Graft()([grafted, kit.flat_tree([2], [1], [0])], prober := GivenChances())
    # Our failures have -2 a token, and the peer's episodes -3, -1 and -2. Both groups standardise
    # to 1, 0 and -1.
    expected = [math.exp(-1), -1, 0, 1, 0, -1]
    assert [path.advantages[0][0] for path in paths] == pytest.approx(expected, abs=1e-5)
    assert prober.metrics == {"grafted_groups": 1, "graft_weight": pytest.approx(0.78929, abs=1e-5)}


def test_nudge_weighs_the_gap_between_hints_apart_from_that_within_one():
    def hinted(hint, reward):
        return [{"reward": reward, "marks": {"hint": hint}}]

    copy = [{"reward": 1, "marks": {ORIGINAL: 2}, "dropped": ADVISED}]
    hints = [hinted("a", 1), hinted("a", 1), hinted("b", 1), hinted("b", 0)]
    paths = algos.Nudge(hint_weight=2)([kit.flat_tree([0], [0], *hints, copy)])
    # m = 0.5, m_a = 1 and m_b = 0.5, so the gaps are -0.5, -0.5, 1, 1, 0.5 and -0.5. Their mean is
    # 1/6, and their deviation the root of 3/6 - 1/36.
    low, middle, high = (gap / math.sqrt(17 / 36) for gap in (-2 / 3, 1 / 3, 5 / 6))
    played = ranks_and_advantages(path for path in paths if not path.demonstration)
    assert played == pytest.approx(dict(enumerate([low, low, high, high, middle, low])), abs=1e-4)
    unhinted = ranks_and_advantages(path for path in paths if path.demonstration)
    assert unhinted == pytest.approx({0: low, 1: low, 6: high}, abs=1e-4)


@pytest.mark.parametrize("hints", [None, [], [""], 3, ["a", None]])
def test_a_task_without_hints_is_refused(hints):
    with pytest.raises(UsageError, match="task 7 needs a text"):
        algos.NudgeGrowth(field="tips").hints_of(Task(id=7, tips=hints))


def batch(logprobs, old, advantages, path_ids, demonstrated=None):
    ids = torch.tensor(path_ids)
    return TokenBatch(
        logprobs=torch.tensor(logprobs, requires_grad=True),
        old=torch.tensor(old),
        sampled=torch.tensor(old),
        advantages=torch.tensor(advantages),
        weights=torch.ones(len(ids)),
        turn_ids=ids,
        path_ids=ids,
        group_ids=ids * 0,
        demonstrated=torch.tensor(demonstrated or [False] * len(ids)),
    )


def test_nudges_loss_adds_a_tenth_of_the_unhinted_term_to_the_clipped_one():
    tokens = batch(
        logprobs=[-1.0, -1.0, -1.0, -2.0, -4.0, -5.0],
        old=[-2.0, -1.0, -1.0, -9.0, -9.0, -9.0],
        advantages=[2.0, 2.0, -1.0, 2.0, 2.0, -1.0],
        path_ids=[0, 0, 1, 2, 2, 3],
        demonstrated=[False] * 3 + [True] * 3,
    )
    (loss := algos.NudgeLoss()(tokens)).backward()
    # Played: (-2 * 1.2 - 2 + 1) / 3. Unhinted: (-2 * -3 + 1 * -5) / 2.
    assert loss.item() == pytest.approx(-3.4 / 3 + 0.1 * 0.5)
    assert tokens.logprobs.grad.tolist() == pytest.approx([0, -2 / 3, 1 / 3, -0.05, -0.05, 0.05])


def test_regression_fits_an_episodes_summed_log_ratio_to_its_advantage():
    tokens = batch([-1.0, -1.0, -3.0], [-2.0, -3.0, -2.0], [0.5, 0.5, -0.5], [0, 0, 1])
    (loss := algos.Regression()(tokens)).backward()
    # The residuals are 0.3 - 0.5 and -0.1 + 0.5.
    assert loss.item() == pytest.approx((0.04 + 0.16) / 2)
    assert tokens.logprobs.grad.tolist() == pytest.approx([-0.02, -0.02, 0.04])
