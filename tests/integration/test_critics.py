"""Critics: their estimates on trees, their learner, and what they converge to."""

import asyncio
import json
import statistics
from pathlib import Path

import pytest
import torch

import forkgym
from forkgym.algos import parts as algos
from forkgym.algos.credit.replay import Replay
from forkgym.core import Target, Turn
from forkgym.core.critics import after, before
from forkgym.engine import weights
from forkgym.engine.critic import ValueLearner
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Compute, Learning
from tests.support import kit
from tests.support.gradients import random_paths
from tests.support.toy import one_step


def estimates(credit, tree, value, beyond=None):
    critic = kit.GivenValues(value, beyond)
    paths = asyncio.run(credit([tree], critic))
    return paths, [target.value for target in critic.targets]


def test_a_fork_is_followed_by_the_mean_of_its_ways_and_its_prefix_counts_once():
    tree = kit.flat_tree([{"context_ids": [1]}, {"context_ids": [2], "reward": 1}])
    (root,) = tree.roots
    usual = {"parent": root, "message": root.message, "action_ids": [1, 2], "context_ids": [4]}
    tree.add(Turn(**usual, rank=1, reward=3, terminated=True))
    tree.add(Turn(**usual, rank=2, reward=90, error="down"))
    credit = algos.StepPO(gamma=0.5, lam=0.5, whiten=False)
    paths, targets = estimates(credit, tree, lambda turn: [turn.context_ids[0] / 10])
    # The ways have errors of 1 - 0.2 and 3 - 0.4, and a mean value of 0.3.
    first = 0.5 * 0.3 - 0.1 + 0.25 * (0.8 + 2.6) / 2
    assert [row[0] for path in paths for row in path.advantages] == pytest.approx(
        [first, 0.8, first, 2.6]
    )
    assert [row[0] for path in paths for row in path.counts] == [True, True, False, True]
    assert targets == pytest.approx([first + 0.1, 1, 3])


def test_sao_shortens_its_horizon_for_advantages_but_not_for_its_critic():
    credit = algos.TokenGAE(length_factor=1.5, whiten=False)
    (path,), targets = estimates(credit, kit.flat_tree([0, 1]), lambda _: [0.0, 0.0])
    lam = 1 - 1 / 6
    assert [*path.advantages[0], *path.advantages[1]] == pytest.approx([lam**3, lam**2, lam, 1])
    assert targets == [1] * 4


@pytest.mark.parametrize("rule", [algos.StepPO, algos.TokenGAE])
@pytest.mark.parametrize("bootstrap", [False, True])
def test_truncation_may_bootstrap_and_termination_never_does(rule, bootstrap):
    one = {"reward": 1, "action_ids": [1], "context_ids": [0]}
    tree = kit.flat_tree([one], [one | {"truncated": True}])
    _, targets = estimates(
        rule(gamma=0.5, bootstrap=bootstrap),
        tree,
        lambda turn: turn.context_ids,
        lambda turn: Turn(context_ids=[6], action_ids=[0]),
    )
    assert targets == [1, 4 if bootstrap else 1]


def test_the_next_state_is_the_context_that_the_next_turn_would_have_had(toy):
    found = []

    class Probe:
        critic = forkgym.core.CriticSpec()

        async def __call__(self, trees, critic):
            found.extend((t, critic.next_state(t)) for tree in trees for t in tree.roots)
            return []

    many = {
        "growth": {"episodes": 64},
        "tasks_per_step": 1,
        "sampling": toy["sampling"] | {"max_tokens": 1},
    }
    one_step(toy, "short", credit=Probe(), max_turns=1, **many)
    (tree,), _ = one_step(toy, "long", **many)
    assert {turn.reason for turn, _ in found} == {None, "max_turns", "turn_tokens"}
    for (turn, state), same in zip(found, tree.roots, strict=True):
        assert bool(state) == (turn.reason == "max_turns")
        assert not state or state.full_context() == same.children[0].full_context()


def test_a_replay_keeps_contexts_and_forgets_the_oldest_tree():
    replay = Replay(capacity=2)
    for seed in range(3):
        first = Turn(context_ids=[seed], action_ids=[5], reward=0.5)
        second = Turn(extends=first, context_ids=[6], action_ids=[7, 8], reward=seed)
        beyond = Turn(extends=second, context_ids=[9], action_ids=[0])
        replay.add({first: [second], second: [beyond]})
    for each in (replay, copy := Replay(capacity=2)):
        found = [
            (turn.full_context(), turn.action_ids, turn.reward, state.full_context())
            for turn, (state,) in each.transitions()
        ]
        assert found == [([2], [5], 0.5, [2, 5, 6]), ([2, 5, 6], [7, 8], 2, [2, 5, 6, 7, 8, 9])]
        copy.load(*replay.texts())


@pytest.mark.parametrize("device", kit.DEVICES)
@pytest.mark.parametrize("rank", [0, 4])
def test_a_critic_shares_the_policys_weights_and_never_moves_them(tiny, rank, device):
    settings = Learning(lora_rank=rank, lr=0.01, recompute=True)
    model = weights.load_model(tiny, Compute(device=device, dtype="float32"), settings)
    twin = weights.twin(model, 0, frozen_attention=True)
    critic = ValueLearner(Network(twin), settings, 2, slow_copy=False, seed=0)
    policy = PackedLearner(Network(model), settings)
    own = {weight.data_ptr() for weight in model.parameters()}
    apart = [name for name, weight in twin.named_parameters() if weight.data_ptr() not in own]
    assert apart and all("lora_" in name for name in apart)
    assert not any("attn" in name for name in critic.parameters)

    turns = random_paths(0)[0].turns
    scores, values = policy.score(turns), critic.values(turns)
    for _ in range(2):
        critic.fit([Target(turn, 1.0) for turn in turns])
    assert all(value.equal(scores[turn]) for turn, value in policy.score(turns).items())
    assert not any(weight.grad is not None for weight in model.parameters())
    assert values != (values := critic.values(turns))
    policy.update(random_paths(0), algos.Reinforce())
    assert (critic.values(turns) == values) == bool(rank)  # all weights are the critic's base too


@pytest.mark.parametrize("device", kit.DEVICES)
def test_packed_values_and_their_gradient_are_the_plain_ones(device):
    turns = list(dict.fromkeys(turn for path in random_paths(1) for turn in path.turns))
    probes = [*turns, *map(before, turns), *map(after, turns)]
    targets = [Target(t, n % 3, n % len(t.action_ids), n % 2) for n, t in enumerate(probes)]
    for budget in (9, 40, 10_000):
        model = kit.model().to(device)
        critic = ValueLearner(
            Network(model), Learning(pack_tokens=budget), 2, slow_copy=False, seed=0
        )
        trained = {k: p for k, p in critic.parameters.items() if "lm_head" not in k}
        values, errors = critic.values(probes), []
        for turn, value, place, head in targets:
            ids = torch.tensor([turn.full_context() + turn.action_ids[:place]], device=device)
            state = torch.layer_norm(model.model(ids).last_hidden_state[0, -1], (32,))
            plain = state @ trained["head.weight"][head] + trained["head.bias"][head]
            assert values[turn][place][head] == pytest.approx(plain.item(), abs=1e-5)
            errors.append((plain - value) ** 2)
        expected = torch.autograd.grad(torch.stack(errors).mean(), [*trained.values()])
        critic.backward(targets)
        for weight, wanted in zip(trained.values(), expected, strict=True):
            assert (weight.grad - wanted).norm() <= 1e-4 * wanted.norm()


class Doors(forkgym.Env):
    """Say a or b, twice."""

    def load_tasks(self):
        return [{"id": number} for number in range(64)]

    async def start(self, task):
        self.first = None
        return "Go"

    async def respond(self, message):
        if self.first:
            return self.finish(message.content)
        self.first = message.content
        self.reward(0.25 * (self.first == "a"))
        return {"a": "#", "b": "%"}[self.first] * 60  # long, or a random model could not tell

    async def score(self, answer):
        return float(self.first == answer == "a")

    @staticmethod
    def privileged(task):
        return "a"


def coin(folder="coin", tilt=0):
    """A model that says a or b. Without a tilt, it does so at even odds, whatever its states."""
    tokenizer = kit.tokenizer()
    model = kit.model("Phi", len(tokenizer), num_hidden_layers=1, initializer_range=0.1)
    with torch.no_grad():
        model.lm_head.bias.fill_(-100)[letters := tokenizer.convert_tokens_to_ids(["a", "b"])] = 0
        model.lm_head.weight[letters] *= tilt
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def converged(credit, read, steps, **settings):
    """Train the critic alone. Returns the mean over the last steps of what `read` finds."""
    seen = {}

    class Watched:
        critic = credit.critic

        async def __call__(self, trees, critic):
            await credit(trees, critic)
            turns = {
                "".join(t.message.content for t in turn.lineage()): turn
                for tree in trees
                for turn in tree.turns()
            }
            for name, value in (await read(turns, critic)).items():
                seen.setdefault(name, []).append(value)
            return []

    usual = {"growth": {"episodes": 32}, "tasks_per_step": 1, "validation": {"tasks": 0}}
    usual |= {"env": Doors, "model": coin()}
    forkgym.train(
        sampling={"max_tokens": 1, "stop": ["a", "b"]},
        credit=Watched(),
        steps=steps,
        checkpoint_every=steps,
        quiet=True,
        **usual | settings,
    )
    return {name: statistics.fmean(values[-steps // 2 :]) for name, values in seen.items()}


GAMMA = 0.8
# By the actions taken, the last of them included.
Q = {"aa": 1, "ab": 0, "ba": 0, "bb": 0, "a": 0.25 + GAMMA / 2, "b": 0}
V = {"aa": 0.5, "ab": 0.5, "ba": 0, "bb": 0, "a": Q["a"] / 2, "b": Q["a"] / 2}
FAST = {"gamma": GAMMA, "critic_lr": 0.01}


@pytest.mark.long
@pytest.mark.parametrize(
    "credit",
    [
        algos.TokenGAE(**FAST),
        kit.slow(algos.StepPO(**FAST, lam=0)),
        algos.TokenGAE(**FAST, length_factor=1.5, frozen_attention=True, critic_steps=2),
    ],
    ids=["ppo", "steppo", "sao"],
)
def test_a_critic_converges_to_the_true_values(credit):
    async def read(turns, critic):
        values = await critic.values([*turns.values()])
        return {name: values[turn][0][0] for name, turn in turns.items()}

    assert converged(credit, read, 60) == pytest.approx(V, abs=0.05)


@pytest.mark.long
def test_archer_converges_to_the_true_values_of_states_and_actions():
    async def read(turns, critic):
        found = {}
        for name, turn in turns.items():
            values = await critic.values([probe := after(turn), turn])
            found |= {("q", name, h): values[probe][0][h] for h in (0, 1)}
            found |= {("v", name, h): values[turn][0][h] for h in (2, 3)}
        return found

    credit = algos.ArCHer(**FAST, critic_steps=8, tau=0.3, warmup_steps=99)
    for (kind, name, _), value in converged(credit, read, 30).items():
        assert value == pytest.approx({"q": Q, "v": V}[kind][name], abs=0.06), (kind, name)


@pytest.mark.long
def test_a_bootstrapped_critic_learns_the_value_of_going_on():
    class Endless(Doors):
        """Say a or b."""

        async def start(self, task):
            return "#" * 200

        async def respond(self, message):
            self.reward(float(message.content == "a"))
            return "#" * 200

    async def read(turns, critic):
        return {"start": (await critic.values([turns["a"]]))[turns["a"]][0][0]}

    def value(**more):
        credit = algos.StepPO(gamma=0.5, critic_lr=0.01, **more)
        return converged(credit, read, 40, env=Endless, max_turns=2)["start"]

    assert (value(), value(bootstrap=True)) == pytest.approx((0.75, 1), abs=0.08)


@pytest.mark.long
def test_the_judge_learns_which_actions_are_better_and_the_policy_never_sees_its_note():
    async def read(turns, judge):
        copies = {name: judge.informed(turn, "secret") for name, turn in turns.items()}
        note = kit.tokenizer().encode("secret", add_special_tokens=False)
        for name, copy in copies.items():
            assert len(copy.full_context()) == len(turns[name].full_context()) + len(note) + 2
        copies = {name: judge.informed(turn, "For reference: a") for name, turn in turns.items()}
        gains = await judge.gains([*copies.values()])
        return {name: gains[copy] for name, copy in copies.items()}

    credit = algos.SweetRL(critic_lr=0.01, warmup_steps=99, episode_pairs=32)
    gains = converged(credit, read, 20, out="run", model=coin("tilted", 1))
    assert gains["a"] > gains["b"] + 0.5 and gains["aa"] > gains["ab"] + 0.5
    assert "reference" not in Path("run/trees.jsonl").read_text()


def test_a_warm_up_moves_only_the_critic_and_raises_no_alarm(toy, caplog, capsys):
    _, rows = one_step(
        toy, "run", algo="sao", shaping="chord", steps=4, tasks_per_step=32, quiet=False
    )
    assert all(
        row["warming_up"] and row["critic_grad_norm"] and not row["trained_tokens"] for row in rows
    )
    assert "all 4 steps are within" in caplog.text
    assert "advantage" not in caplog.text and "only the critic learns" in capsys.readouterr().out


def test_new_actions_count_as_sampled_tokens(toy):
    credit = {"warmup_steps": 0, "critic_steps": 1, "critic_batch": 2, "actor_batch": 5}
    trees, (row,) = one_step(toy, "run", algo="archer-critic", credit=credit)
    played = sum(turn.sampled_tokens for tree in trees for turn in tree.turns())
    assert row["sampled_tokens"] == played + row["proposed_tokens"] >= played + 6
    assert (
        json.loads(Path("run/checkpoints/last/state.json").read_text())["sampled_tokens"]
        == row["sampled_tokens"]
    )


def test_a_damaged_critic_is_not_started_afresh(toy):
    one_step(toy, "run", algo="ppo")
    Path("run/checkpoints/last/critic.safetensors").unlink()
    with pytest.raises(forkgym.UsageError, match="is damaged"):
        one_step(toy, "run", algo="ppo", steps=2)


def test_a_target_network_that_was_not_asked_for_is_refused_before_any_step():
    critic = ValueLearner(Network(kit.model()), Learning(), 1, slow_copy=False, seed=0)
    turn = Turn(context_ids=[1], action_ids=[2])
    with pytest.raises(forkgym.UsageError, match="slow=True needs"):
        critic.values([turn], slow=True)
    with pytest.raises(forkgym.UsageError, match="follow needs"):
        critic.fit([Target(turn, 1.0)], follow=0.1)
    assert critic.network.version == 0
