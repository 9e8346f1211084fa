"""Shaped rewards, shapers with state, the curriculum, and how a config names them."""

import json
import tomllib
from collections import Counter
from pathlib import Path

import pytest
from safetensors.torch import load_file

import forkgym
from forkgym import Task, UsageError
from forkgym.algos import parts as algos
from forkgym.core import Turn, tree_format
from forkgym.harness.config.values import parse_assignments
from forkgym.harness.training.shaping import with_verdicts
from tests.support import kit
from tests.support.toy import Agree, one_step


def test_the_overlong_penalty_rises_over_the_buffer():
    tree = kit.flat_tree(*([{"action_ids": [1] * 6}, {"action_ids": [1] * n}] for n in (2, 3, 4)))
    ends = [episode.last for episode in tree.episodes()]
    assert algos.Overlong().pay([tree], 10) == {ends[1]: -0.5, ends[2]: -1}
    paid = algos.Overlong(limit=9, buffer=2, penalty=2).pay([tree], 10)
    assert [paid[turn] for turn in ends] == [-1, -2, -3]


def test_a_reply_that_runs_into_its_own_limit_is_charged_too():
    tree = kit.flat_tree(*([{"action_ids": [1] * n}, 0] for n in (8, 9, 10)))
    tree.meta["sampling"] = {"max_tokens": 10}
    assert [*algos.Overlong().pay([tree], 160).values()] == pytest.approx([-0.5, -1])
    assert algos.Overlong(limit=160).pay([tree], 160) == {}


def test_a_reply_that_fills_a_context_smaller_than_its_budget_is_charged_too():
    tree = kit.flat_tree([0], [{"action_ids": [1] * 1900, "truncated": True, "reason": "context"}])
    tree.meta["sampling"] = {"max_tokens": 8192}
    assert algos.Overlong().pay([tree], 16 * 8192) == {tree.episodes()[1].last: -1}


def scored(*scores):
    return [{"details": {"step_score": score}} for score in scores]


def test_clip_and_delta_pay_nothing_for_more_steps():
    tree = kit.flat_tree(
        scored(0.2, 0.9, 0.4, 0.1), scored(0.2, 0.9, 0.9, 0.9, 0.9, 0.0), scored(0.1)
    )
    paid = algos.StepScores(weight=2).pay([tree], 0)
    first, padded, single = ([paid[turn] for turn in e.turns] for e in tree.episodes())
    assert first == pytest.approx([-0.6, 0.2, -0.2, 0])
    assert (sum(padded), single) == (pytest.approx(-0.6), [0])
    raw = algos.StepScores(clip=False, delta=False).pay([tree], 0)
    assert [raw[turn] for turn in tree.episodes()[0].turns] == [0.2, 0.9, 0.4, 0.1]


def test_a_turn_before_a_fork_is_paid_the_mean_of_its_ways(caplog):
    tree = kit.flat_tree(scored(0.3, 0.1, 0.5))
    (root,) = tree.roots
    tree.add(Turn(parent=root, rank=1, message=root.message, terminated=True))
    assert algos.StepScores().pay([tree], 0)[root] == pytest.approx((0.2 - 0.2) / 2)
    assert algos.StepScores(detail="other").pay([tree], 0) == {} and "'other'" in caplog.text


def test_only_credit_sees_a_shaped_reward(toy):
    seen = []

    class Fine:
        def pay(self, trees, episode_tokens):
            return {episode.last: -episode_tokens for tree in trees for episode in tree.scored()}

    def credit(trees):
        seen.extend((e.reward, e.solved) for tree in trees for e in tree.scored())
        return algos.GRPO()(trees)

    trees, (row,) = one_step(toy, "run", shaping=[Fine()], credit=credit)
    stored = [(e.reward, e.solved) for tree in trees for e in tree.scored()]
    assert seen == [(reward - 8, solved) for reward, solved in stored]
    assert row["mean_reward"] == row["success_rate"] > 0
    assert trees[0].scored()[0].last.marks == {"shaped_reward": -8}


def test_a_verdict_needs_two_equal_outcomes():
    groups = [([1], [1]), ([0], [0]), ([1], [0]), ([1],), ([1], [{"error": "down"}])]
    trees = [kit.flat_tree(*group) for group in groups]
    verdicts = {p.group: p.verdict for p in with_verdicts(trees, algos.NoCredit()(trees))}
    assert verdicts == {0: 1, 1: -1, 2: 0, 3: 0, 4: 0}


def test_adaptive_shapers_steer_toward_their_targets():
    stare = algos.STARE(rate=0.3)
    assert stare.adapt({"entropy": 0.1}) == {"stare_weight": 1.1}
    assert stare.weights == pytest.approx((1.4, 0.6))
    stare.adapt({"entropy": 0.1})
    assert stare.weights == (1.5, 0.5)
    assert stare.adapt({"entropy": 2}) == {"stare_weight": 1} and stare.weights == (1.2, 0.8)

    aent = algos.AEnt(rate=0.01, warmup_steps=1)
    used = [aent.adapt({"clamped_entropy": h})["aent_coef"] for h in (0.0, 0.0, 0.1, 0.25, 9, 0)]
    assert used == pytest.approx([2e-4, 2e-4, 7e-4, 7e-4, 5e-4, 1e-5])


def test_dcpo_smooths_over_a_tasks_visits():
    credit = algos.DCPOCredit()

    def advantages(*rewards):
        return [p.advantages[0][0] for p in credit([kit.flat_tree(*([r] for r in rewards))])]

    assert advantages(1, 0) == pytest.approx([0.5**0.5, -(0.5**0.5)])
    # The variance becomes (0.5 + 0 + 0.25 / 2) / 2 and the mean 0.75; the group's own term is 0.
    assert advantages(1, 1) == pytest.approx([0.25 / 0.3125**0.5 / 2] * 2)
    # Then (0.625 + 0.5 + 2 * 0.0625 / 3) / 3 and 2/3. The lesser of the two mixtures is taken.
    new, old = 0.5**0.5, (1 / 3) / (7 / 18) ** 0.5
    assert advantages(1, 0) == pytest.approx([(new + 2 * old) / 3, (-2 * new - 2 * old) / 3])


def test_the_curriculum_favours_mixed_outcomes():
    tasks = [Task(id=name) for name in ("easy", "hard", "mixed", "new")]
    curriculum = algos.MixedOutcomes(window=8)
    for task, rewards in zip(tasks, ([0] * 4 + [1] * 8, [0] * 8, [0, 1] * 4), strict=False):
        tree = kit.flat_tree(*([reward] for reward in rewards), [{"reward": 5, "error": "down"}])
        tree.task = task
        curriculum.observe([tree])
    weights = [0.05, 0.05, 16.5 / 29, 0.5]
    assert [*map(curriculum.weight, tasks)] == pytest.approx(weights)
    drawn = Counter(curriculum(tasks, 1, seed)[0].id for seed in range(2000))
    shares = [weight / sum(weights) for weight in weights]
    assert [drawn[task.id] / 2000 for task in tasks] == pytest.approx(shares, abs=0.03)
    assert Counter(task.id for task in curriculum(tasks, 8, 0)) == dict.fromkeys(drawn, 2)


class Uneven(Agree):
    """Read, then agree."""

    def load_tasks(self):
        return [{"id": number, "open": number < 2} for number in range(8)]

    async def score(self, answer):
        return float(self.task["open"] and self.np_random.random() < 0.5)


class Seeded(Agree):
    def load_tasks(self):
        return []


def test_a_run_with_a_curriculum_turns_to_the_open_tasks(toy):
    trees, _ = one_step(toy, "run", env=Uneven, curriculum="mixed", steps=12)
    assert sum(tree.task["open"] for tree in trees[-12:]) >= 7  # 3 without one


def test_a_curriculum_keeps_the_shares_of_a_mix(toy):
    env = f"{kit.ROOT}/tests/support/toy.py:Agree"
    mix = [{"env": env, "name": "a", "weight": 3}, {"env": env, "name": "b"}]
    trees, _ = one_step(
        toy, "run", env=None, mix=mix, curriculum="mixed", tasks_per_step=4, algo="rloo"
    )
    assert Counter(tree.task["_env"] for tree in trees) == {"a": 3, "b": 1}


ADAPTIVE = {
    "stare": {"rate": 0.01, "target": 9},
    "aent": {"rate": 1e-4, "warmup_steps": 1, "coef": 2e-3},
    "chord": {"mu_peak": 0.9, "decay_steps": 5, "phi": False},
}
LORA = {"lr": 0.01, "lora_rank": 4}
RESUMED = {
    "ppo": {"algo": "ppo"},
    "steppo on an adapter": {"algo": "steppo", "learner": LORA, "credit": {"bootstrap": True}},
    "sao": {"algo": "sao", "learner": LORA, "credit": {"warmup_steps": 1}},
    "archer": {
        "algo": "archer-critic",
        "credit": {"warmup_steps": 1, "critic_steps": 2, "critic_batch": 4, "actor_batch": 6}
        | {"capacity": 20, "bootstrap": True},
    },
    "sweet_rl": {
        "algo": "sweet_rl",
        "learner": LORA,
        "credit": {"warmup_steps": 1, "contexts": 1, "candidates": 4},
    },
    "adaptive": {
        "algo": "dcpo",
        "env": Uneven,
        "shaping": ADAPTIVE,
        "curriculum": "mixed",
        "min_reward": 0,
    },
    "sft": {"algo": "sft"},
}


@pytest.mark.long
@pytest.mark.parametrize("name", RESUMED)
def test_resuming_is_exact(toy, name):
    # One episode at a time, since batching changes a log-probability's last digits.
    settings = {"concurrency": 1, "tasks_per_step": 6} | RESUMED[name]
    whole, rows = one_step(toy, "whole", **settings, steps=4)
    one_step(toy, "parts", **settings, steps=2)
    parts, again = one_step(toy, "parts", **settings, steps=4)
    assert [*map(tree_format.dumps, parts)] == [*map(tree_format.dumps, whole)]
    for a, b in zip(rows, again, strict=True):
        times = {"cpu_seconds", "rollout_seconds", "update_seconds"}
        times |= {"seconds_by", "straggler_seconds"}
        assert {k for k in a if a[k] != b[k]} <= times
    assert rows[-1]["grad_norm"] > 0

    a, b = (Path(run, "checkpoints/last") for run in ("whole", "parts"))
    assert (a / "critic.safetensors").exists() == (name not in ("adaptive", "sft"))
    for file in a.glob("*.safetensors"):
        other = load_file(b / file.name)
        assert all(tensor.equal(other[key]) for key, tensor in load_file(file).items()), file
    a, b = (json.loads((each / "state.json").read_text()) | {"sizes": 0} for each in (a, b))
    assert a == b
    if name == "adaptive":
        assert all(
            rows[2][key] != rows[0][key] for key in ("stare_weight", "aent_coef", "chord_mu")
        )


def test_a_part_that_is_given_again_starts_afresh(toy):
    credit = algos.ArCHer(warmup_steps=1, critic_steps=1, critic_batch=2)
    rows = [one_step(toy, run, algo="archer-critic", credit=credit)[1][0] for run in "ab"]
    assert [(row["warming_up"], row["replay_turns"]) for row in rows] == [
        (1, rows[0]["replay_turns"])
    ] * 2


def stored(run):
    return tomllib.loads(Path(run, "config.toml").read_text())


def test_shapers_stack_on_a_recipes_and_are_stored_in_order(toy):
    shaping = {"aent": True, "overlong": {"limit": 6}, "stare": {"target": 1}}
    _, (row,) = one_step(toy, "first", algo="dapo", shaping=shaping)
    assert [*stored("first")["shaping"]] == ["overlong", "aent", "stare"]
    assert stored("first")["shaping"]["overlong"]["limit"] == 6 and row["entropy"] > 0
    forkgym.train("first/config.toml", env=Agree, out="copy", quiet=True)
    assert stored("copy") == stored("first")
    with pytest.raises(UsageError, match="shaping_order was"):
        one_step(toy, "first", algo="dapo", shaping=dict(reversed(shaping.items())))

    forkgym.train("first/config.toml", env=Agree, algo="rloo", out="other", quiet=True)
    assert stored("other")["shaping"] == {}
    one_step(toy, "without", algo="dapo", shaping={"overlong": False})
    assert stored("without")["shaping"] == {"overlong": False}


def test_naming_a_shaper_keeps_the_earlier_ones_and_their_settings():
    flags = ["shaping.overlong.limit=6", "shaping=stare", "shaping.overlong=true"]
    assert parse_assignments(flags) == {"shaping": {"overlong": {"limit": 6}, "stare": {}}}


def test_a_shaper_of_ones_own_may_be_named_by_its_file_or_have_nothing_but_adapt(toy):
    Path("mine.py").write_text(
        "import dataclasses\n"
        "def double(batch):\n"
        "    return dataclasses.replace(batch, advantages=2 * batch.advantages)\n"
    )
    _, (plain,) = one_step(toy, "plain", algo="graph")
    _, (doubled,) = one_step(toy, "doubled", shaping="mine.py:double")
    assert doubled["grad_norm"] == pytest.approx(2 * plain["grad_norm"], rel=1e-3)

    class Watcher:
        def adapt(self, metrics):
            return {"twice_the_norm": 2 * metrics["grad_norm"]}

    _, (watched,) = one_step(toy, "watched", shaping=Watcher())
    assert watched["twice_the_norm"] == 2 * plain["grad_norm"] > 0


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "dapo", "shaping": "rl_zvp"}, "which the growth rule 'dynamic' drops"),
        ({"algo": "miner", "shaping": "rl_zvp"}, "both rewrite"),
        ({"algo": "ppo", "shaping": "miner"}, "groups of two or more"),
        ({"algo": "expert_iteration", "shaping": "miner"}, "does not train on"),
        ({"algo": "gspo", "shaping": "archer_clip"}, "token scope"),
        ({"algo": "cispo", "shaping": "lp_reg"}, "token scope"),
        ({"algo": "passk", "shaping": "overlong"}, "does not read as amounts"),
        ({"algo": "sweet_rl", "shaping": "stare"}, "does not weigh"),
        ({"algo": "sweet_rl", "growth": {"episodes": 1}}, "2 or more"),
        ({"algo": "sweet_rl", "schedule": "last_turn_first"}, "cuts into turns"),
        ({"algo": "sweet_rl", "credit": {"fields": ["skil"]}}, "has no 'skil'"),
        ({"algo": "sweet_rl", "env": f"{kit.ENVS}:Letters"}, "no `privileged`"),
        ({"algo": "archer-critic", "schedule": "last_turn_first"}, "cannot order"),
        ({"algo": "gspo", "schedule": "last_turn_first"}, "cuts into turns"),
        ({"algo": "gkd", "loss": {"aggregation": "balanced"}}, "cannot balance"),
        ({"env": Seeded, "curriculum": "mixed"}, "remembers tasks"),
        ({"env": Seeded, "algo": "dcpo"}, "remembers tasks"),
        ({"loss": "preference"}, "needs pairs"),
        ({"loss": "divergence", "teacher": "t"}, "reads no advantages"),
        ({"credit": "none"}, "no part learns from a teacher"),
        ({"credit": "imitate"}, "failures too"),
        ({"algo": "distill"}, "Set teacher"),
        ({"teacher": "t"}, "No part learns from the teacher"),
        ({"demonstrations": "oracle"}, "No part learns from demonstrations"),
        ({"algo": "sft", "credit": "grpo"}, "no rewards to compare"),
        ({"algo": "sft", "curriculum": "mixed"}, "none to choose"),
        ({"algo": "sft", "shaping": "chord"}, "samples none"),
        ({"algo": "rc_sft"}, "both good and failed"),
        ({"algo": "rc_grpo", "cue": "Be good."}, "growth.cue"),
        ({"algo": "chord", "env": f"{kit.ENVS}:Letters"}, "no `oracle`"),
        ({"algo": "dapo", "shaping": {"overlong": {"limit": 20480}}}, "would start at 16384"),
        ({"algo": "sao", "loss": {"correction": "token"}}, "Unknown setting 'loss.correction'"),
        ({"algo": "sao", "credit": {"lam": 0.9}}, "lam has no effect"),
        ({"algo": "vespo", "loss": {"correction": "episode"}}, "give 'token'"),
        ({"loss": {"correction_cap": 3}}, "no effect without correction"),
        ({"loss": {"call_damping": 0.1}}, "scope must be 'episode'"),
        ({"shaping": "star"}, "Unknown shaping 'star'. Did you mean 'stare'"),
        ({"shaping": {"overlng": False}}, "Unknown shaping 'overlng'"),
        ({"shaping": {"stare": 0.3}}, "true, false or a table"),
        ({"shaping": {"stare": {"targt": 1}}}, "shaping.stare.targt"),
        ({"shaping": ["stare", "stare"]}, "twice"),
        ({"epochs": 2}, "steps or epochs"),
    ],
)
def test_what_makes_no_sense_is_refused_before_a_model_is_loaded(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings, model="no/such-model")
    assert not Path("run").exists()
