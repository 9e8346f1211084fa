"""Every loss and shaper through the learner, and worked examples of those without vectors."""

import dataclasses
import math
import random

import pytest
import torch

from forkgym import Message, ToolCall
from forkgym.algos import parts as algos
from forkgym.algos.parts import PARTS, SHAPERS
from forkgym.algos.shaping.stack import Shaped
from forkgym.core import Logits, Path, TokenBatch, Turn
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from tests.support import kit
from tests.support.batches import batch
from tests.support.gradients import random_paths, take_gradients

CLIPPED = algos.Clipped()
# Settings under which each rule has something to do in a small batch of a random model.
OBJECTIVES = {
    **{name: (loss(), []) for name, loss in PARTS["loss"].items() if name != "direct_opd"},
    # Direct-OPD needs an adapter for a teacher, and has this test in test_teacher.py.
    "kl_mix": (algos.Divergence(form="kl_mix"), []),
    **{
        f"scope {s}": (algos.Clipped(scope=s), [])
        for s in ("sentence", "turn", "episode", "prefix")
    },
    **{
        f"aggregation {name}": (algos.Clipped(aggregation=name, kl_coef=0.1), [])
        for name in ("sequence_mean", "constant", "balanced")
    },
    **{f"kl {k}": (algos.Reinforce(kl_coef=0.5, kl_estimator=k), []) for k in ("k1", "k2", "k3+")},
    "dual clip": (algos.Clipped(dual_clip=1.1), []),
    "tn_gspo": (algos.Clipped(scope="episode", call_damping=0.5), []),
    "decoupled": (
        algos.Clipped(correction="token", correction_cap=1.1, correction_mode="mask"),
        [],
    ),
    "truncated": (algos.CISPO(correction="episode"), []),
    "vespo by turn": (algos.VESPO(scope="turn", correction="token"), []),
    "judge": (algos.Preference(turn_means=True), []),
    "forking_tokens": (algos.Clipped(aggregation="sequence_mean"), [algos.ForkingTokens()]),
    "entropy_advantage": (CLIPPED, [algos.EntropyAdvantage()]),
    "archer_clip": (CLIPPED, [algos.ArcherClip(kl_low_entropy=0.3, kl_high_entropy=0.1)]),
    "stare": (CLIPPED, [algos.STARE(target=9, two_sided=True, w_pos=1.5)]),
    "lp_reg": (CLIPPED, [algos.LpReg(low_fraction=0.5, min_p=0.01)]),
    "miner": (CLIPPED, [algos.Miner(budget=0.5)]),
    "rl_zvp": (CLIPPED, [algos.RLZVP()]),
    "aent": (CLIPPED, [algos.AEnt(coef=0.5)]),
    "distill": (CLIPPED, [algos.Distillation()]),
    "distilled_rl": (CLIPPED, [algos.DistilledRL()]),
    "rlrt": (CLIPPED, [algos.RLRT()]),
    "cripo": (CLIPPED, [algos.CriPO(weight=1)]),
    "chord": (CLIPPED, [algos.CHORD(mu_peak=0.5)]),
}
OBJECTIVES["all at once"] = (CLIPPED, [own[0] for _, own in OBJECTIVES.values() if own])

_GEPO = algos.GEPO(deviations=0)
_GEPO.load_state_dict({"history": [9.0, 81.0]})
TOKEN_WEIGHTS = {
    "span_weights": algos.SpanWeights(reasoning=2),
    "steer": algos.STEER(),
    "ulorl": algos.UloRL(target=9, mastered=0.015),
    "gepo": _GEPO,
    "gtpo": algos.GTPO(share=1),
    "grpo_s": algos.GTPO(share=1, scope="episode"),
    "rsi_s": algos.RSI(),
    "less": algos.LESS(min_tokens=1),
    "perplexity": algos.Perplexity(alpha=0.3),
    "position": algos.Position(),
    "rapo": algos.RAPO(coef=0.5),
    "critical_kl": algos.CriticalKL(coef=0.5),
}
OBJECTIVES |= {name: (CLIPPED, [shaper]) for name, shaper in TOKEN_WEIGHTS.items()}
OBJECTIVES["dhpo by entropy"] = (algos.DHPO(mixing="entropy", correction="token"), [])


def test_all_are_among_the_cases():
    """Those that pay rewards never meet a pack. Their examples are in test_shaping.py."""
    assert {name for name, shaper in SHAPERS.items() if not hasattr(shaper, "pay")} < {*OBJECTIVES}


def decode(ids):
    return "." if ids[0] % 3 == 0 else "a"


def varied(paths, mixed):
    for place, path in enumerate(paths):
        path.verdict = [1, -1][path.group]
        path.success_rate = [1.0, 0.25][path.group]
        path.demonstration = mixed and place % 4 == 3
        if path.demonstration:  # as a run gives them; a turn with no advantage is not computed
            path.advantages = [[1.0] * len(row) for row in path.advantages]
        for turn in path.turns:
            turn.spans = [("reasoning", 0, 1), ("call:0", 2, 4)]
            turn.message = Message(
                "assistant", tool_calls=(ToolCall("f"),) * (len(turn.context_ids) % 3)
            )
    return paths


def plain_batch(paths, loss, model, old, reference, teacher):
    """Each turn of each path by itself, through transformers alone."""
    rows, sentence, scored = [], 0, []
    for p, path in enumerate(paths):
        for t, turn in enumerate(path.turns):
            ids, first = turn.full_context() + turn.action_ids, len(turn.full_context()) - 1
            tensor = torch.tensor([ids], device=model.device)
            now, *others = (each(tensor).logits[0] for each in (model, old, reference, teacher))
            now.retain_grad()
            scored.append((now, [first + i for i, count in enumerate(path.counts[t]) if count]))
            for i, token in enumerate(turn.action_ids):
                logits = [now[first + i], *(other[first + i].detach() for other in others)]
                sentence += i == 0 or decode([turn.action_ids[i - 1]]) == "."
                facts = {
                    "sampled": turn.logprobs[i],
                    "advantages": float(path.advantages[t][i]),
                    "weights": float(path.weight),
                    "turn_ids": 100 * p + t,
                    "path_ids": p,
                    "group_ids": path.group,
                    "sentence_ids": sentence,
                    "calls": float(sum(len(each.message.tool_calls) for each in path.turns)),
                    "verdicts": path.verdict,
                    "success_rates": path.success_rate,
                    "tokens": token,
                    "spans": {0: 1, 2: 2, 3: 2}.get(i, 0),
                    "demonstrated": path.demonstration,
                }
                rows += [(torch.stack(logits), token, facts)] * path.counts[t][i]
    logits, tokens, facts = zip(*rows, strict=True)
    logits, tokens = torch.stack(logits, dim=1), torch.tensor(tokens, device=model.device)
    chosen = logits.log_softmax(-1)[:, range(len(tokens)), tokens]
    reduced = {
        k: f(Logits(logits[0], tokens, logits[3].detach())) for k, f in loss.reductions.items()
    }
    reduced |= {k: f(Logits(logits[1].detach(), tokens)) for k, f in loss.old_reductions.items()}
    batch = TokenBatch(
        logprobs=chosen[0],
        **dict(zip(("old", "reference", "teacher"), chosen[1:].detach(), strict=True)),
        entropy=torch.distributions.Categorical(logits=logits[0]).entropy(),
        reduced=reduced,
        **{
            name: torch.tensor([row[name] for row in facts], device=model.device)
            for name in facts[0]
        },
    )
    return batch.only(tokens >= 0), scored


def moved(seed, scale, device):
    model, draws = kit.model(), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += scale * torch.randn(weight.shape, generator=draws)
    return model.to(device)


@pytest.mark.parametrize("device", kit.DEVICES)
@pytest.mark.parametrize("name", OBJECTIVES)
def test_packing_and_splitting_change_no_gradient_and_observations_get_none(name, device):
    loss = Shaped(*OBJECTIVES[name])
    paths = varied(
        random_paths(4), mixed=name in ("chord", "ampo", "nudge", "laser", "all at once")
    )
    turns = list(dict.fromkeys(turn for path in paths for turn in path.turns))
    reference, old, now, sampler, teacher = (
        moved(seed, scale, device) for seed, scale in enumerate([0.02, 0, 0.01, 0.005, 0.1])
    )
    for turn in turns:
        turn.logprobs = kit.plain_logprobs(sampler, turn.full_context(), turn.action_ids).tolist()
    batch, scored = plain_batch(paths, loss, now, old, reference, teacher)
    (value := loss(batch)).backward(retain_graph=True)
    expected = take_gradients(now)
    # The learner's gradient must equal this one, in which only counted action tokens have a part.
    for logits, counted in scored:
        assert logits.grad is None or {*logits.grad.any(-1).nonzero()[:, 0].tolist()} <= {*counted}
    assert all(gradient.any() for gradient in expected.values())
    if name != "clipped":  # the rule has had an effect
        assert abs(value - CLIPPED(batch)) > 1e-5

    for packing, budget in ((False, 1), (True, 40), (True, 10_000)):
        model = moved(0, 0.02, device)
        learner = PackedLearner(
            Network(model, packing=packing),
            Learning(pack_tokens=budget),
            reference=True,
            teacher=Network(teacher) if "teacher" in " ".join(loss.needs) else None,
            decode=decode,
        )
        model.load_state_dict(old.state_dict())
        before = learner.score(turns, loss)
        model.load_state_dict(now.state_dict())
        metrics = learner.backward(paths, loss, before)
        for key, gradient in take_gradients(model).items():
            assert (gradient - expected[key]).norm() <= 2e-4 * expected[key].norm(), (key, budget)
        assert metrics["loss"] == pytest.approx(value.item(), rel=1e-3, abs=1e-6)


@pytest.mark.parametrize("shaper", [algos.ForkingTokens(), algos.STARE(target=9, top_fraction=0.3)])
def test_tokens_that_tie_are_chosen_alike_however_they_are_packed(shaper):
    """A group's first tokens all have one distribution, up to rounding between packs."""
    rng = random.Random(0)
    turns = [
        Turn(context_ids=[5] * 30, action_ids=[7, *rng.choices(range(64), k=n)]) for n in range(12)
    ]
    paths = [Path.per_turn([turn], [1 + rng.random()]) for turn in turns]
    for path in paths:
        path.counts[0][1:] = [False] * (len(path.counts[0]) - 1)
    found = []
    for budget in (9, 45, 10_000):
        learner = PackedLearner(Network(kit.model()), Learning(pack_tokens=budget))
        found.append(learner.backward(paths, Shaped(CLIPPED, [shaper]))["loss"])
    assert found == pytest.approx([found[0]] * 3, abs=1e-6)


def test_balanced_aggregation():
    loss = algos.Clipped(aggregation="balanced")
    # Of four episodes one is positive, two are negative with a token mean of 1.25, and one is 0.
    first = ([3.0, 3.0, -1.0, -1.0, -1.0, -2.0, 0.0], [0, 0, 1, 1, 1, 2, 3])
    assert loss(batch(*first)) == pytest.approx(-3 / 4 + 1.25 * 2 / 4)
    # One episode with three quarters of its tokens positive, as a second group.
    both = batch(first[0] + [1.0, 2.0, 3.0, -4.0], first[1] + [4] * 4, group_ids=[0] * 7 + [1] * 4)
    assert loss(both) == pytest.approx((-0.125 + (-2 * 3 / 4 + 4 / 4)) / 2)


def test_a_sentence_has_one_ratio():
    given = batch([1.0] * 3, [0] * 3, logprobs=[0.1, -0.3, 0.15], sentence_ids=[0, 0, 1])
    expected = -(2 * math.exp(-0.1) + math.exp(0.15)) / 3
    assert algos.Clipped(scope="sentence")(given) == pytest.approx(expected)


def test_preference():
    given = batch(
        [1.0, 1.0, -1.0], [0, 0, 1], logprobs=[-1.0, -2.0, -4.0], reference=[-2.0, -4.0, -3.0]
    )
    expected = math.log1p(math.exp(-0.1 * (1 + 2 + 1))) + 0.01 * 1.5
    assert algos.Preference()(given) == pytest.approx(expected)
    judged = algos.Preference(imitation=0, turn_means=True)(given)
    assert judged == pytest.approx(math.log1p(math.exp(-0.1 * (1.5 + 1))))


def test_entropy_advantage_keeps_signs():
    given = batch([1.0, -1.0, -1.0, 0.0], [0] * 4, entropy=[0.5, 0.5, 9.0, 9.0])
    assert algos.EntropyAdvantage()(given).advantages.tolist() == pytest.approx(
        [1.2, -0.8, -0.5, 0]
    )


def test_rl_zvp_changes_only_groups_of_equal_rewards():
    given = batch(
        [0.0, 0.0, 0.0, 0.0, 0.0, 0.7],
        [0, 0, 1, 1, 2, 3],
        entropy=[1.0, 2.0, 1.0, 3.0, 5.0, 4.0],
        verdicts=[1, 1, -1, -1, -1, 0],
    )
    assert algos.RLZVP()(given).advantages.tolist() == pytest.approx([0.1, 0.2, -0.2, 0, 0, 0.7])


def test_a_teachers_advantage_is_clipped_and_added():
    given = batch([0.5, 0.0], [0, 0], logprobs=[-2.0, -1.0], teacher=[-1.0, -40.0])
    assert algos.Distillation()(given).advantages.tolist() == [1.5, -10]


def test_the_proxy_of_lp_reg_drops_the_tail():
    logits = torch.tensor([[0.9, 0.09, 0.01]] * 2).log()
    proxy = algos.LpReg().old_reductions["proxy"](Logits(logits, torch.tensor([1, 2])))
    assert proxy.exp().tolist() == pytest.approx([0.09 / 0.99, 0])


def test_a_shapers_terms_reach_a_loss_of_ones_own():
    given = dataclasses.replace(
        batch([1.0] * 2, [0] * 2), reduced={"clamped_entropy": torch.tensor([1.0, 3.0])}
    )
    assert Shaped(lambda b: b.advantages.sum(), [algos.AEnt(coef=0.1)])(given) == pytest.approx(1.8)


@pytest.mark.parametrize("name", OBJECTIVES)
def test_extreme_ratios_give_a_finite_gradient(name):
    given = batch(
        [1.0, -1.0, 1.0, -1.0, -1.0, 0.0],
        [0, 0, 1, 1, 2, 2],
        logprobs=[0.0, 0.0, -200.0, -200.0, -300.0, -1.0],
        old=[-200.0, -200.0, 0.0, 0.0, 0.0, -1.0],
        sampled=[0.0, -400.0, -200.0, 0.0, 0.0, -1.0],
        **dict.fromkeys(("reference", "teacher"), [-100.0] * 6),
        **dict.fromkeys(("entropy", "calls"), [0.0] * 6),
        verdicts=[1] * 6,
        **dict.fromkeys(("tokens", "spans"), [2] * 6),
        success_rates=[1.0] * 6,
        sentence_ids=[*range(6)],
        demonstrated=[False] * 6,
    )
    logprobs = given.logprobs.requires_grad_()
    reduced = dict.fromkeys(("divergence", "clamped_entropy", "cripo_kl"), -logprobs)
    reduced |= {"proxy": given.old * 0}
    reduced |= dict.fromkeys(("scaled_entropy", "start_kl", "start_certainty"), -logprobs / 300)
    reduced |= {"start_logprob": given.reference}
    reduced |= {"mean_logprob": logprobs, "old_mean_logprob": given.old}
    loss = Shaped(*OBJECTIVES[name])(dataclasses.replace(given, reduced=reduced))
    assert loss.isfinite() and torch.autograd.grad(loss, logprobs)[0].isfinite().all()
