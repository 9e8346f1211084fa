import math

import pytest
import torch

from forkgym import Message
from forkgym.algos import GRPO, RLOO, Clipped, GiGPO
from forkgym.core.batch import TokenBatch
from forkgym.core.tree import Turn
from tests.support.kit import flat_tree

RULES = [GRPO(), RLOO(), GiGPO()]


def per_turn(credit, *trees):
    return [[tokens[0] for tokens in path.advantages] for path in credit(trees)]


def test_the_baseline_counts_each_episode_once_within_its_own_task():
    tree, other = flat_tree([0, 0, 0, 0, 1], [0]), flat_tree([7], [7])
    assert per_turn(GRPO(divide_by_std=False), other, tree) == [[0], [0], [0.5] * 5, [-0.5]]


@pytest.mark.parametrize("credit", RULES)
def test_equal_rewards_give_exactly_zero_and_a_lone_episode_is_finite(credit):
    assert per_turn(credit, flat_tree([0.1], [0.1], [0.1])) == [[0.0]] * 3
    assert math.isfinite(per_turn(credit, flat_tree([1]))[0][0])


@pytest.mark.parametrize("credit", RULES)
def test_an_error_stays_out_of_the_baseline_and_the_rest_of_its_group_stays_in(credit):
    broken = [{"reward": 50}, {"error": "the service is down"}]
    assert per_turn(credit, flat_tree([1], broken, [0])) == per_turn(credit, flat_tree([1], [0]))
    assert credit([flat_tree([-50], broken)]) == []


@pytest.mark.parametrize("length", [1, 500])
def test_returns_ignore_observations_and_keep_a_reward_before_an_overflow(length):
    seen = {"observation": (Message("tool", "x" * length),), "context_ids": [1] * length}
    overflow = {"message": None, "action_ids": [], "truncated": True}
    (episode,) = flat_tree([seen, seen | {"reward": 1}, overflow]).scored()
    assert (episode.returns(1.0), episode.returns(0.5)) == ([1, 1], [0.5, 1])


def test_gigpo_credits_the_turn_where_a_fork_did_better():
    tree = flat_tree([{"state_key": "start"}, {"state_key": "middle", "reward": 0}])
    fields = {"action_ids": [3], "message": Message("assistant"), "terminated": True}
    tree.add(Turn(parent=tree.roots[0], rank=1, state_key="middle", reward=1, **fields))
    lost, won = per_turn(GiGPO(anchor="state", gamma=1, divide_by_std=False), tree)
    assert (lost, won) == ([-1, -1], [1, 1])  # the shared turn's two shares cancel


def test_turn_scope_pools_the_ratio_within_a_turn_only():
    shifts = torch.tensor([0.3, -0.3, 0.1], requires_grad=True)
    zeros = torch.zeros(3, dtype=torch.long)
    batch = TokenBatch(
        logprobs=shifts,
        old=torch.zeros(3),
        sampled=torch.zeros(3),
        advantages=torch.ones(3),
        weights=torch.ones(3),
        turn_ids=torch.tensor([0, 0, 1]),
        path_ids=zeros,
        group_ids=zeros,
    )
    loss = Clipped(scope="turn", aggregation="sequence_mean")(batch)
    loss.backward()
    assert loss.item() == pytest.approx(-(1 + math.exp(0.1)) / 2)
    assert shifts.grad.tolist() == pytest.approx([-0.25, -0.25, -math.exp(0.1) / 2])
