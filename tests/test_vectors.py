"""Methods against the outputs of published implementations. Each file names its source."""

import json
import os
from pathlib import Path

import pytest
import torch

from forkgym import Message
from forkgym.algos import GRPO, RLOO, Clipped, GiGPO
from forkgym.core.batch import TokenBatch
from tests import kit

pytestmark = pytest.mark.vectors
FOLDER = Path(os.environ.get("FORKGYM_VECTORS") or kit.ROOT / "tests/vectors").absolute()


def cases(*names):
    for name in names:
        data = json.loads((FOLDER / f"{name}.json").read_text())
        for case in data["cases"]:
            yield pytest.param(data | case | {"file": name}, id=f"{name}: {case['name']}")


def trees_of(case):
    """A tree per task, and each episode's turns in the order of the case."""
    groups = {}
    for number, episode in enumerate(case["episodes"]):
        keys = [turn.get("state_key", "") for turn in episode["turns"]] + [""]
        groups.setdefault(episode["task"], {})[number] = [
            {
                "reward": turn["reward"],
                "action_ids": [1] * turn["action_tokens"],
                "state_key": keys[t],
                "prompt": () if t else (Message("user", keys[0]),),
                "observation": (Message("user", keys[t + 1]),),
            }
            for t, turn in enumerate(episode["turns"])
        ]
    trees = [kit.flat_tree(*group.values()) for group in groups.values()]
    return trees, [number for group in groups.values() for number in group]


def assert_advantages(credit, case, expected):
    trees, order = trees_of(case)
    for number, path in zip(order, credit(trees), strict=True):
        turns, wanted = case["episodes"][number]["turns"], expected[number]
        wanted = wanted if isinstance(wanted, list) else [wanted] * len(turns)
        for found, turn, value in zip(path.advantages, turns, wanted, strict=True):
            assert found == pytest.approx(
                [value] * turn["action_tokens"], abs=case["abs_tolerance"]
            )


@pytest.mark.parametrize("case", list(cases("grpo")))
def test_grpo(case):
    assert_advantages(GRPO(**case["params"]), case, case["expected"]["grpo"])
    assert_advantages(GRPO(divide_by_std=False), case, case["expected"]["dr_grpo"])


@pytest.mark.parametrize("case", list(cases("rloo")))
def test_rloo(case):
    assert_advantages(RLOO(), case, case["expected"]["advantage"])


@pytest.mark.parametrize("case", list(cases("gigpo")))
def test_gigpo(case):
    params, expected = case["params"], case["expected"]
    for anchor in ("observation", "state"):
        assert_advantages(GiGPO(**params, anchor=anchor), case, expected["advantage"])
    outcome = params | {"step_weight": 0}
    assert_advantages(GiGPO(**outcome), case, expected["episode_term"])
    once = GiGPO(**outcome, episode_baseline="episodes")
    assert_advantages(once, case, expected["episode_term_per_episode"])
    trees, order = trees_of(case)
    for number, episode in zip(order, (e for tree in trees for e in tree.episodes()), strict=True):
        wanted = pytest.approx(expected["return_to_go"][number], abs=case["abs_tolerance"])
        assert episode.returns(params["gamma"]) == wanted


LOSSES = ["ppo-token-mean", "ppo-sequence-mean", "ppo-constant", "gspo"]
LOSSES += ["kl-k1", "kl-k2", "kl-k3", "kl-k3-plus"]


@pytest.mark.parametrize("case", list(cases(*(f"loss-{name}" for name in LOSSES))))
def test_loss(case):
    def flat(rows):
        return torch.tensor([value for row in rows for value in row], dtype=torch.float64)

    inputs = {name: flat(rows) for name, rows in case["inputs"].items()}
    logprobs = inputs["logprobs"].requires_grad_()
    counted = inputs["action_mask"].bool()
    owners = flat([[i] * len(row) for i, row in enumerate(case["inputs"]["logprobs"])])
    ids = owners[counted].unique(return_inverse=True)[1]
    old = inputs.get("old_logprobs", logprobs.detach())[counted]
    batch = TokenBatch(
        logprobs=logprobs[counted],
        old=old,
        sampled=old,
        advantages=inputs.get("advantages", owners * 0)[counted],
        weights=torch.ones_like(old),
        turn_ids=ids,
        path_ids=ids,
        group_ids=ids,
        reference=inputs.get("ref_logprobs", owners)[counted],
    )
    params = dict(case["params"])
    if "estimator" in params:
        params |= {"kl_estimator": params.pop("estimator"), "kl_coef": 1}
    # With one turn in each episode, the two pooled scopes are the same.
    for scope in ("episode", "turn") if case["file"] == "loss-gspo" else ("token",):
        loss = Clipped(**params, scope=scope)(batch)
        (gradient,) = torch.autograd.grad(loss, logprobs, retain_graph=True)
        expected = case["expected"]
        torch.testing.assert_close(loss, flat([[expected["loss"]]])[0], **case["tolerance"])
        torch.testing.assert_close(gradient, flat(expected["grad_logprobs"]), **case["tolerance"])
