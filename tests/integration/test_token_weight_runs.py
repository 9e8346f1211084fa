"""Token weights and loss variants in real runs: each one acts, and what cannot work is refused."""

import dataclasses
from pathlib import Path

import pytest

from forkgym import Message, Task, UsageError
from forkgym.algos.recipes import RECIPES
from forkgym.core import batch
from forkgym.core.tree import GUIDED, Tree, Turn
from forkgym.harness.training.shaping import with_verdicts
from tests.support import kit, recipes
from tests.support.toy import one_step

SCALING = ["span_weights", "steer", "ulorl", "gepo", "gtpo", "rsi_s", "less", "perplexity_position"]
PLAINER = {
    "rover": {"loss": {"name": "reinforce", "scale": 2}},
    "sspo": {"loss": {"name": "clipped", "scope": "sentence"}},
    "dhpo": {"loss": {"name": "clipped", "eps_high": 0.28}},
    "tbpo": {"algo": "gspo"},
    "copg": {"loss": {"name": "reinforce", "aggregation": "constant", "length_constant": 1}},
    "rapo": {"shaping": {"rapo": False}},
    "critical_kl": {"algo": "rapo", "shaping": {"rapo": False}},
}
"""For each recipe, settings that have the same gradient until the weights move."""


@pytest.mark.parametrize("algo", kit.routinely(SCALING, "span_weights"))
def test_a_shaper_changes_advantages_in_a_run(toy, algo, request):
    _, rows = one_step(toy, "run", **recipes.to_step(algo, request), tasks_per_step=8, steps=2)
    for name in RECIPES[algo]["shaping"]:
        assert rows[-1][f"{name}_share"] > 0
    if algo == "span_weights":  # it halves only the text, so calls were told from text
        assert rows[-1]["span_weights_share"] < 1


@pytest.mark.parametrize("algo", kit.routinely(PLAINER))
def test_a_loss_departs_from_its_plainer_kin_in_a_run(toy, algo):
    settings = {"algo": algo, "tasks_per_step": 8, "schedule": {"epochs": 3, "minibatches": 1}}
    _, (own,) = one_step(toy, "own", **settings)
    _, (plain,) = one_step(toy, "plain", **settings | PLAINER[algo])
    assert own["mean_reward"] == plain["mean_reward"]
    assert own["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-4)


def test_a_loss_gets_success_rates_without_any_shaper(toy):
    seen = set()

    def loss(batch):
        seen.update(batch.success_rates.tolist())
        return -(batch.advantages * batch.logprobs).mean()

    loss.needs = ("success_rates",)
    trees, _ = one_step(toy, "run", algo="grpo", loss=loss, tasks_per_step=8)
    rates = {sum(episode.solved for episode in tree.scored()) / 8 for tree in trees}
    assert seen == rates and any(rates)


def test_a_success_rate_leaves_out_helped_episodes():
    tree = Tree(Task())
    own = tree.add(Turn(message=Message("assistant"), terminated=True, success=False))
    tree.add(dataclasses.replace(own, rank=1, success=True, marks={GUIDED: "guide"}))
    (path,) = with_verdicts([tree], [batch.Path.per_turn([own], [1.0])])
    assert path.success_rate == 0


def test_eksft_measures_its_distance_from_the_starting_model(toy):
    _, (first, second) = one_step(toy, "run", algo="eksft", steps=2, tasks_per_step=4)
    assert abs(first["start_kl"]) < 1e-5 and second["start_kl"] > 1e-3


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "sft", "shaping": "span_weights"}, "samples none"),
        ({"algo": "sft", "shaping": "rapo"}, "samples none"),
        ({"algo": "archer-critic", "shaping": "rapo"}, "outside any episode"),
        ({"algo": "eksft", "teacher": "self"}, "needs teacher=start and no note"),
        ({"algo": "critical_kl", "note": "privileged"}, "needs teacher=start and no note"),
        ({"algo": "critical_kl", "shaping": "distill"}, "a teacher that knows more"),
        ({"shaping": "critical_kl"}, "needs teacher=start"),
        ({"loss": "eksft", "teacher": "start"}, "only imitates"),
        ({"algo": "seeupo", "shaping": "position"}, "cuts into turns"),
        ({"algo": "ppo", "shaping": "less"}, "two or more"),
        ({"algo": "copg", "credit": "gigpo"}, "one advantage for all of an episode"),
        ({"algo": "copg", "growth": {"episodes": 1}}, "2 or more"),
        ({"algo": "copg", "shaping": "steer"}, "only whole episodes"),
        ({"algo": "copg", "schedule": "last_turn_first"}, "cuts into turns"),
        ({"algo": "sspo", "shaping": "archer_clip"}, "token scope"),
        ({"shaping": {"span_weights": {"syntax": 1}}}, "all equal"),
        ({"shaping": {"rsi_s": {"low_quantile": 0.995}}}, "must be below"),
    ],
)
def test_what_cannot_work_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings, model="no/such-model")
    assert not Path("run").exists()
