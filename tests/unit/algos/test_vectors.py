"""Methods against the outputs of published implementations. Each file names its source."""

import asyncio
import json
import os
from pathlib import Path

import pytest
import torch

from forkgym import Message, Task
from forkgym.algos import GRPO, RLOO, Clipped, GiGPO
from forkgym.algos import parts as algos
from forkgym.algos.recipes import RECIPES
from forkgym.algos.shaping.stack import Shaped
from forkgym.core import Logits, TokenBatch, Tree, Turn
from forkgym.harness.training.shaping import with_verdicts
from tests.support import kit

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
        episode.setdefault("turns", [{"reward": episode.get("reward"), "action_tokens": 1}])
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


@pytest.mark.parametrize("case", list(cases("passk")))
def test_passk(case):
    assert_advantages(algos.PassAtK(**case["params"]), case, case["expected"]["advantage"])


def assert_tokens(paths, order, expected, case):
    """`expected` has a list for each episode, of all its tokens or of each turn's."""
    for number, path in zip(order, paths, strict=True):
        wanted = [v for each in expected[number] for v in (each if type(each) is list else [each])]
        found = [value for row in path.advantages for value in row]
        assert found == pytest.approx(wanted, abs=case["abs_tolerance"])


@pytest.mark.parametrize("case", list(cases("reinforce_pp")))
def test_reinforce_pp(case):
    trees, order = trees_of(case)
    paths = algos.ReinforcePlusPlus(**case["params"])(trees)
    assert_tokens(paths, order, case["expected"]["plain"], case)
    credit = algos.ReinforcePlusPlus(baseline=True)
    assert_advantages(credit, case, case["expected"]["with_baseline"])


@pytest.mark.parametrize("case", list(cases("spader")))
def test_spader(case):
    assert_advantages(algos.SPADER(**case["params"]), case, case["expected"]["advantage"])


@pytest.mark.parametrize("case", list(cases("spader_reward")))
def test_spader_reward(case):
    def reported(entities):  # an environment lists only the gold ones
        return {"details": {"found": [each for each in entities if each in case["gold"]]}}

    tree = kit.flat_tree(*([*map(reported, episode["found"])] for episode in case["episodes"]))
    tree.task["answers"] = case["gold"]
    names = {"alpha": "found_reward", "beta": "novelty_reward", "lambda": "novelty_decay"}
    credit = algos.SPADER(**{names[name]: value for name, value in case["params"].items()})
    for found, wanted in zip(credit.discoveries(tree), case["expected"]["reward"], strict=True):
        assert found == pytest.approx(wanted, abs=case["abs_tolerance"])


@pytest.mark.parametrize("case", list(cases("tempo")))
def test_tempo(case):
    trees, order = trees_of(case)
    for number, episode in zip(order, (e for tree in trees for e in tree.episodes()), strict=True):
        episode.last.action_ids = case["episodes"][number]["tokens"]
    assert_tokens(algos.TEMPO(**case["params"])(trees), order, case["expected"]["advantage"], case)


@pytest.mark.parametrize("case", list(cases("tree_grpo")))
def test_tree_grpo(case):
    trees, order = trees_of(case)
    for number, episode in zip(order, (e for tree in trees for e in tree.episodes()), strict=True):
        episode.last.marks["chain"] = case["episodes"][number]["tree"]
    paths = algos.TreeGRPO(**case["params"])(trees)
    assert_tokens(paths, order, [[value] for value in case["expected"]["advantage"]], case)


@pytest.mark.parametrize("case", list(cases("r3l")))
def test_r3l(case):
    trees, order = trees_of(case)
    for number, episode in zip(order, (e for tree in trees for e in tree.episodes()), strict=True):
        episode.last.marks["pivot"] = case["episodes"][number]["pivot"]
    for number, path in zip(order, algos.R3L(**case["params"])(trees), strict=True):
        trained = case["expected"]["trained"][number]
        assert [set(counts) for counts in path.counts] == [{each} for each in trained]
        found = [
            row[0] * counts[0] for row, counts in zip(path.advantages, path.counts, strict=True)
        ]
        wanted = case["expected"]["advantage"][number]
        assert found == pytest.approx(wanted, abs=case["abs_tolerance"])


@pytest.mark.parametrize("case", list(cases("treerl")))
def test_treerl(case):
    tree, turns = Tree(Task()), {None: None}
    for node in case["nodes"]:
        is_leaf = "reward" in node
        turn = Turn(
            parent=turns[node["parent"]],
            action_ids=[1] * node["action_tokens"],
            message=Message("assistant"),
            reward=node.get("reward", 0.0),
            terminated=is_leaf,
            dropped="not drawn" if is_leaf and node["id"] not in case["selected_leaves"] else None,
        )
        turns[node["id"]] = tree.add(turn)
    names = {turn: str(id) for id, turn in turns.items()}
    paths, expected = algos.TreeRL(**case["params"])([tree]), case["expected"]["advantage"]
    assert len(paths) == len(case["selected_leaves"])
    assert {names[turn] for path in paths for turn in path.turns} == set(expected)
    for path in paths:
        for turn, found in zip(path.turns, path.advantages, strict=True):
            wanted = [expected[names[turn]]] * len(turn.action_ids)
            assert found == pytest.approx(wanted, abs=case["abs_tolerance"])


@pytest.mark.parametrize("case", list(cases("rose")))
def test_rose(case):
    tree, turns = Tree(Task()), []
    for rank, episode in enumerate(case["episodes"]):
        turn = Turn(
            rank=rank,
            action_ids=[1] * episode["length"],
            reuses=None if episode["parent"] is None else turns[episode["parent"]],
            reused=episode["fork_at"],
            message=Message("assistant"),
            reward=episode["reward"],
            terminated=True,
        )
        turns.append(tree.add(turn))
    paths = algos.ROSE(**case["params"])([tree])
    assert_tokens(paths, range(len(turns)), case["expected"]["advantage"], case)


class Shifting:
    """A learner whose update moves each turn's log-probabilities by given amounts."""

    def __init__(self, shifts):
        self.shifts, self.given, self.indices = shifts, {}, []

    def score(self, turns, loss=None):
        return {turn: torch.tensor(self.shifts[turn]) * (turn in self.given) for turn in turns}

    def update(self, paths, loss, old=None, *, moved=False):
        self.given |= {path.turns[0]: path.advantages[0] for path in paths}
        self.indices.append({len(path.turns[0].lineage()) for path in paths})
        return {}


@pytest.mark.parametrize("case", list(cases("seeupo")))
def test_seeupo(case):
    for episode in case["episodes"]:
        for turn in episode["turns"]:
            reward = episode["reward"] * (turn is episode["turns"][-1])
            turn |= {"action_tokens": len(turn["log_ratio"]), "reward": reward}
    assert_advantages(algos.SeeUPO(), case, case["expected"]["base_advantage"])
    trees, order = trees_of(case)
    paths = dict(zip(order, algos.SeeUPO()(trees), strict=True))
    learner = Shifting(
        {
            turn: given["log_ratio"]
            for number, path in paths.items()
            for turn, given in zip(path.turns, case["episodes"][number]["turns"], strict=True)
        }
    )
    algos.LastTurnFirst(**case["params"])([*paths.values()], None, learner)
    longest = max(len(path.turns) for path in paths.values())
    assert learner.indices == [{t} for t in range(longest, 0, -1)]
    for number, path in paths.items():
        for turn, wanted in zip(path.turns, case["expected"]["advantage"][number], strict=True):
            spread = [wanted] * len(turn.action_ids)
            assert learner.given[turn] == pytest.approx(spread, abs=case["abs_tolerance"])


def assert_critic(credit, case):
    trees, order = trees_of(case)
    episodes = dict(zip(order, (e for tree in trees for e in tree.episodes()), strict=True))
    values = {}
    for number, episode in episodes.items():
        for t, turn in enumerate(episode.turns):
            given = case["episodes"][number]["turns"][t]
            turn.context_ids = [number, t] + [0] * given.get("observation_tokens", 0)
            values[number, t] = given.get("values") or [given["value"]]
    critic = kit.GivenValues(lambda turn: values[*turn.context_ids[:2]])
    paths = asyncio.run(credit(trees, critic))
    fitted = {(*t.turn.context_ids[:2], t.place): t.value for t in critic.targets}
    assert len(fitted) == sum(map(len, values.values()))
    for (number, t, place), value in fitted.items():
        wanted = case["expected"]["value_target"][number][t]
        wanted = wanted[place] if isinstance(wanted, list) else wanted
        assert value == pytest.approx(wanted, abs=case["abs_tolerance"])
    return paths, order


@pytest.mark.parametrize("case", list(cases("ppo_gae")))
def test_ppo_gae(case):
    credit = algos.TokenGAE(gamma=case["params"]["gamma"], lam=case["params"]["lambda"])
    assert_tokens(*assert_critic(credit, case), case["expected"]["advantage"], case)


@pytest.mark.parametrize("case", list(cases("steppo")))
def test_steppo(case):
    credit = algos.StepPO(gamma=case["params"]["gamma"], lam=case["params"]["lambda"])
    paths, _ = assert_critic(credit, case)
    assert_advantages(lambda _: paths, case, case["expected"]["advantage"])


def with_kl(params):
    return Clipped(kl_estimator=params.pop("estimator"), kl_coef=1, **params), []


def tn_gspo(params):
    own = {"call_damping": params.pop("c"), "call_power": params.pop("alpha")}
    return Clipped(scope="episode", **own, **params), []


def corrected(params):
    level = {"token": "token", "sequence": "episode"}[params.pop("level", "token")]
    own = {
        "correction_cap": params.pop("weight_cap"),
        "correction_mode": params.pop("weight_mode", "clamp"),
    }
    return Clipped(correction=level, **own, **params), []


def shaped_by(shaper):
    def make(params):
        own = shaper(**{name: params.pop(name) for name in params.keys() & shaper.model_fields})
        return Clipped(**params), [own]

    return make


def stare(params):
    # The batch's entropies are all 1.
    return shaped_by(algos.STARE)({"target": 2 if params.pop("gate_on") else 0.5} | params)


def lp_reg(params):
    return shaped_by(algos.LpReg)({"eps_low": 1, "eps_high": params.pop("ratio_max") - 1} | params)


def chord(params):
    step = params.pop("step")
    loss, (mixer,) = shaped_by(algos.CHORD)(params)
    for _ in range(step):
        mixer.adapt({})
    return loss, [mixer]


def plain(loss, **more):
    return lambda params: (loss(**params, **more), [])


LOSSES = {
    **dict.fromkeys(("ppo-token-mean", "ppo-sequence-mean", "ppo-constant"), plain(Clipped)),
    **dict.fromkeys(("kl-k1", "kl-k2", "kl-k3", "kl-k3-plus"), with_kl),
    **dict.fromkeys(("decoupled-ppo", "truncated-is"), corrected),
    "gspo": plain(Clipped, scope="episode"),
    "luspo": lambda params: (RECIPES["luspo"]["loss"].model_copy(update=params), []),
    "tn-gspo": tn_gspo,
    "cispo": plain(algos.CISPO),
    "vespo": plain(algos.VESPO),
    "ctpo": plain(algos.CTPO),
    "cppo": plain(algos.CPPO),
    "dcpo": plain(algos.DCPOLoss),
    "sao": plain(algos.SAO),
    "distill-jsd": plain(algos.Divergence),
    "forking-token": shaped_by(algos.ForkingTokens),
    "archer": shaped_by(algos.ArcherClip),
    "miner": shaped_by(algos.Miner),
    "aent": shaped_by(algos.AEnt),
    "stare": stare,
    "lp-reg": lp_reg,
    "chord": chord,
}


def flat(rows):
    return torch.tensor([value for row in rows for value in row], dtype=torch.float64)


def credited(inputs):
    """For a case that gives rewards: GRPO's advantages, and the harness's verdicts."""
    groups = {group: [] for group in inputs["group"]}
    for group, reward in zip(inputs["group"], inputs["rewards"], strict=True):
        groups[group].append([reward])
    assert inputs["group"] == sorted(inputs["group"])
    trees = [kit.flat_tree(*episodes) for episodes in groups.values()]
    paths = with_verdicts(trees, GRPO()(trees))
    return {
        "advantages": [p.advantages[0][0] for p in paths],
        "verdicts": [p.verdict for p in paths],
    }


def batch_of(inputs, loss):
    """The batch, and the input that the gradient is taken by."""
    masks = inputs["action_mask"]
    inputs = (
        inputs | (credited(inputs) if "rewards" in inputs else {}) | {"path": range(len(masks))}
    )
    whole = {
        name: flat(
            row if type(row) is list else [row] * len(mask)
            for row, mask in zip(rows, masks, strict=True)
        )
        for name, rows in inputs.items()
    }
    leaf = whole.get("logprobs", whole.get("logits")).requires_grad_()
    given = {name: values[whole["action_mask"].bool()] for name, values in whole.items()}
    ones, ids = given["action_mask"], given["path"].unique(return_inverse=True)[1]
    old = given.get("old_logprobs", given.get("logprobs", -ones).detach())
    logits = Logits(given.get("logits"), ids, given.get("teacher_logits"))
    reduced = {name: reduce(logits) for name, reduce in loss.reductions.items()}
    return leaf, TokenBatch(
        logprobs=given.get("logprobs", -ones),
        old=old,
        sampled=given.get("sampler_logprobs", old),
        advantages=given.get("advantages", 0 * ones),
        weights=ones,
        turn_ids=ids,
        path_ids=ids,
        group_ids=given.get("group", ids).long(),
        reference=given.get("ref_logprobs"),
        entropy=given.get("entropies", ones),
        reduced=reduced | {"proxy": given.get("proxy_logprobs", ones)},
        calls=given.get("tool_calls"),
        verdicts=given.get("verdicts"),
        demonstrated=given.get("is_expert", 0 * ones).bool(),
    )


@pytest.mark.parametrize("case", list(cases(*(f"loss-{name}" for name in LOSSES))))
def test_loss(case):
    name, expected = case["file"].removeprefix("loss-"), case["expected"]
    loss, shapers = LOSSES[name](dict(case["params"]))
    # With one turn in each episode, the two pooled scopes are the same.
    for each in [loss, *[loss.model_copy(update={"scope": "turn"})] * (name in ("gspo", "vespo"))]:
        leaf, batch = batch_of(case["inputs"], whole := Shaped(each, shapers))
        (gradient,) = torch.autograd.grad(value := whole(batch), leaf)
        torch.testing.assert_close(value, flat([[expected["loss"]]])[0], **case["tolerance"])
        wanted = flat(expected.get("grad_logprobs") or expected["grad_logits"])
        torch.testing.assert_close(gradient, wanted, **case["tolerance"])
    counted = flat(case["inputs"]["action_mask"]).bool()
    for key, field in {"advantages": "advantages", "selected": "weights"}.items():
        if key in expected:
            found = getattr(shapers[0](batch), field)
            torch.testing.assert_close(found, flat(expected[key])[counted], **case["tolerance"])


def test_every_file_of_vectors_is_read():
    source = Path(__file__).read_text()
    names = {path.stem.removeprefix("loss-") for path in FOLDER.glob("*.json")}
    assert [name for name in names if f'"{name}"' not in source] == []
