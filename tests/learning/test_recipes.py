"""Every recipe, through `forkgym.train`, on a task of two turns that a tiny model can learn."""

import asyncio
import dataclasses
import json
import shutil
import tomllib
from pathlib import Path

import pytest
from safetensors.torch import load_file

import forkgym
from forkgym import UsageError
from forkgym.algos.parts import PARTS
from forkgym.algos.recipes import RECIPES
from forkgym.core import tree_format
from tests.support import kit, recipes
from tests.support.probes import GivenChances
from tests.support.toy import Agree, one_step


@pytest.fixture
def recipe(request):
    return lambda algo: recipes.to_learn(algo, request)


def rises(toy, seed, **settings):
    summary = forkgym.train(**toy | {"steps": 12} | settings, seed=seed)
    before, after = (summary[f"eval_{when}"]["mean_reward"] for when in ("before", "after"))
    return after > before + 0.4


@pytest.mark.parametrize("seed", kit.routinely(range(3), 0))
@pytest.mark.parametrize(
    "algo",
    kit.routinely(RECIPES, *RECIPES.keys() - recipes.SLOW_TO_LEARN - {"archer-critic", "rc_sft"}),
)
def test_a_recipe_raises_the_reward(toy, recipe, algo, seed):
    assert rises(toy, seed, **recipe(algo))


@pytest.mark.parametrize(
    "algo",
    kit.routinely(sorted(RECIPES.keys() - recipes.WITHOUT_ADVANTAGES), "graph", "ppo", "sft"),
)
def test_and_does_not_with_its_advantages_negated(toy, recipe, algo):
    def negating(paths, loss, learner):
        paths = [
            dataclasses.replace(path, advantages=[[-a for a in row] for row in path.advantages])
            for path in paths
        ]
        return RECIPES[algo]["schedule"](paths, loss, learner)

    assert not rises(toy, 0, **recipe(algo), schedule=negating)


@pytest.mark.parametrize("algo", ["distill", "gkd"])
def test_nor_from_a_teacher_that_knows_no_better(toy, recipe, algo):
    assert not rises(toy, 0, **recipe(algo) | {"teacher": toy["model"]})


SAMPLING = [name for name, rule in PARTS["growth"].items() if not hasattr(rule, "needs")]
# These work only with credit rules of their own.
SAMPLING = [name for name in SAMPLING if name not in ("auto", "search", "best_first")]


class Counted(Agree):
    """Read, then agree."""

    live = most = 0

    def snapshot(self):
        return {"held": None}

    async def setup(self):
        self.held = None
        Counted.live += 1
        Counted.most = max(Counted.most, Counted.live)

    async def restore(self, snapshot):
        await self.setup()

    async def close(self):
        Counted.live -= 1


@pytest.mark.parametrize("growth", SAMPLING)
def test_a_growth_rule_keeps_its_budget_and_its_slots_whatever_the_timing(toy, growth):
    def shape(trees):
        return [[(t.rank, t.origin, t.dropped, t.action_ids) for t in x.turns()] for x in trees]

    settings = {"env": Counted, "max_turns": 3, "growth": {"name": growth}}
    if growth == "r3l":
        settings["growth"]["reflection_tokens"] = 12
    _, (free,) = one_step(toy, "free", **settings)
    budget = free["sampled_tokens"] // free["tasks"] // 2
    wide, _ = one_step(toy, "wide", **settings, tokens_per_task=budget)
    Counted.most = 0
    trees, (row,) = one_step(toy, "narrow", **settings, tokens_per_task=budget, concurrency=2)
    assert shape(trees) == shape(wide) and (Counted.most, Counted.live) in ((1, 0), (2, 0))
    assert row["unplayed"] and row.get("logprob_gap_max", 0) < 1e-4
    episode = 3 * 4 * (3 if growth == "t2po" else 1)
    for tree in trees:
        spent = sum(t.sampled_tokens for t in tree.turns()) + tree.meta.get("discarded_tokens", 0)
        assert spent < budget + episode
        assert not any(turn.top_logprobs for turn in tree.turns())


class Flaky(Agree):
    """Read, then agree."""

    async def score(self, answer):
        if self.np_random.random() < 0.4:
            raise forkgym.EnvError("the grader is down")
        return await super().score(answer)


@pytest.mark.parametrize("growth", SAMPLING)
def test_any_credit_rule_takes_any_growth_rules_trees_and_trains_no_error(toy, growth):
    trees, _ = one_step(
        toy, "run", env=Flaky, max_turns=3, growth={"name": growth}, algo="skillgate"
    )
    assert any(turn.error for tree in trees for turn in tree.turns())
    for name, credit in PARTS["credit"].items():
        if name in ("archer", "sweet_rl"):
            continue  # these train on new actions
        critic = [kit.GivenValues(lambda turn: [0.5] * len(turn.action_ids))] * hasattr(
            credit, "critic"
        )
        prober = [GivenChances()] * ("prober" in getattr(credit, "needs", ()))
        paths = (credit(k=1) if name == "passk" else credit())(trees, *critic, *prober)
        paths = asyncio.run(paths) if critic else paths
        json.dumps([(path.advantages, path.weight) for path in paths], allow_nan=False)
        turns = {turn for path in paths for turn in path.turns}
        assert not any(turn.error for turn in turns), name
        assert name in ("r3l", "nudge") or not any(turn.dropped for turn in turns), name


@pytest.mark.parametrize("algo", kit.routinely(RECIPES, "trace", "spader", "dynamic", "seeupo"))
def test_a_resumed_run_is_the_same_run(toy, algo, request):
    # One episode at a time, since batching changes a log-probability's last digits.
    settings = recipes.to_step(algo, request) | {"checkpoint_every": 1, "concurrency": 1}
    whole, _ = one_step(toy, "whole", **settings, steps=3)
    # Some schedules depend on `steps`, so this run has as many, and loses its last checkpoint.
    one_step(toy, "parts", **settings, steps=3)
    shutil.rmtree("parts/checkpoints/step-3")
    Path("parts/summary.json").unlink()
    parts, _ = one_step(toy, "parts", **settings, steps=3)
    assert [*map(tree_format.dumps, parts)] == [*map(tree_format.dumps, whole)]
    a, b = (Path(run, "checkpoints/step-3") for run in ("whole", "parts"))
    for file in a.glob("*.safetensors"):
        other = load_file(b / file.name)
        assert all(tensor.equal(other[key]) for key, tensor in load_file(file).items()), file
    states = [json.loads((each / "state.json").read_text())["parts"] for each in (a, b)]
    assert states[0] == states[1]
    assert states[0] or algo not in ("trace", "spader")


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"credit": {"name": "fr3e"}}, "trains on forks"),
        ({"algo": "passk", "credit": {"k": 9}}, "k = 9 needs"),
        ({"algo": "skillgate", "credit": {"tool": "open"}}, "needs a tool 'open'"),
        ({"algo": "arpo", "growth": {"episodes": 4}}, "more of them"),
        ({"algo": "treerl", "growth": {"chains": 1, "rounds": 0}}, "two or more"),
    ],
)
def test_parts_that_do_not_fit_are_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings)


def test_a_run_says_when_credit_gives_nothing_but_not_when_groups_are_of_one(toy, caplog):
    one_step(toy, "lone", algo="reinforce_pp", tasks_per_step=48, steps=3)
    assert "signal" not in caplog.text
    one_step(toy, "none", credit=lambda trees: [], steps=3)
    assert "no token has had an advantage" in caplog.text


def test_another_recipe_replaces_the_parts_that_a_file_names(toy, caplog):
    one_step(toy, "first", algo="dynamic")
    forkgym.train("first/config.toml", env=Agree, algo="rloo", out="second", quiet=True)
    stored = tomllib.loads(Path("second/config.toml").read_text())
    assert (stored["growth"], stored["credit"]) == (
        {"name": "flat", "episodes": 4, "spare": 0},
        {"name": "rloo"},
    )
    assert "rloo replaces the file's growth, credit, loss, schedule" in caplog.text


@pytest.mark.parametrize(
    ("settings", "warning"),
    [
        ({"algo": "fr3e", "tokens_per_task": 3}, "tokens_per_task"),
        ({"algo": "r3l"}, "no reflection could be read"),
    ],
)
def test_a_run_says_when_its_method_cannot_work(toy, caplog, monkeypatch, settings, warning):
    monkeypatch.setattr("forkgym.algos.growth.r3l.read_report", lambda *_: None)
    one_step(toy, "run", steps=3, **settings)
    assert warning in caplog.text
