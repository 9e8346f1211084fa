"""A teacher in other contexts than its student's gives the gradient of two plain passes."""

import copy
import dataclasses
import random

import peft
import pytest
import torch

from forkgym import UsageError
from forkgym.algos import parts
from forkgym.algos.shaping.stack import Shaped
from forkgym.core import Logits, Path, TokenBatch, Turn
from forkgym.engine import head
from forkgym.engine.learner import PackedLearner
from forkgym.engine.network import Network
from forkgym.engine.settings import Learning
from tests.support import kit
from tests.support.gradients import random_paths, take_gradients

LOSSES = {
    "divergence": parts.Divergence(),
    "dash": parts.DASH(cap=0.002),
    "shapers": Shaped(parts.Clipped(), [parts.DistilledRL(), parts.RLRT(), parts.CriPO(weight=1)]),
    "distill": Shaped(parts.Clipped(), [parts.Distillation()]),
    "direct_opd": parts.DirectOPD(candidates=5, kl_coef=0),
}


def moved(seed, scale=0.05):
    model, draws = kit.model(), torch.Generator().manual_seed(seed)
    for weight in model.parameters():
        weight.data += scale * torch.randn(weight.shape, generator=draws)
    return model


def noted_paths():
    """Each path has a note of its own, though many share their tokens. A third have no note."""
    rng, paths = random.Random(0), []
    for number, path in enumerate(random_paths(4)):
        turns = [copy.copy(turn) for turn in path.turns]
        note = rng.choices(range(3, 64), k=rng.randint(1, 9))
        informed = {
            turn: Turn(context_ids=note + turn.full_context(), action_ids=turn.action_ids)
            for turn in turns
        }
        paths.append(
            dataclasses.replace(path, turns=turns, informed=informed if number % 3 else {})
        )
    return paths


def logits_of(model, turn):
    ids = turn.full_context() + turn.action_ids
    return model(torch.tensor([ids])).logits[0, -len(turn.action_ids) - 1 : -1]


def plain_loss(paths, loss, student, teachers):
    """Each turn by itself through transformers: once for the student, and once for a teacher."""
    logits, rows = [], []
    for p, path in enumerate(paths):
        for t, turn in enumerate(path.turns):
            own, informed = logits_of(student, turn), path.informed.get(turn)
            others = [
                (logits_of(each, informed) if informed else own).detach() for each in teachers
            ]
            logits.append(torch.stack([own, *others])[:, path.counts[t]])
            facts = (float(path.weight), 100 * p + t, p, path.group, informed is not None)
            tokens = zip(turn.action_ids, path.advantages[t], path.counts[t], strict=True)
            rows += [(id, float(advantage), *facts) for id, advantage, counts in tokens if counts]
    own, *others = torch.cat(logits, dim=1)
    ids, *fields = map(torch.tensor, zip(*rows, strict=True))
    others = [each.detach() for each in others]
    now, teacher = (each.log_softmax(-1)[range(len(ids)), ids] for each in (own, others[0]))
    names = ("advantages", "weights", "turn_ids", "path_ids", "group_ids", "taught")
    batch = TokenBatch(
        logprobs=now,
        old=now.detach(),
        sampled=now.detach(),
        teacher=teacher,
        reduced={name: f(Logits(own, ids, *others)) for name, f in loss.reductions.items()},
        **dict(zip(names, fields, strict=True)),
    )
    return loss(batch.only(ids >= 0))


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        *[(kind, name) for kind in ("self", "start") for name in ("divergence", "shapers")],
        *[("start", "dash"), ("other", "divergence"), ("other", "distill")],
        ("adapter", "direct_opd"),
    ],
)
def test_the_gradient_is_that_of_two_plain_passes_for_any_packs(kind, name, monkeypatch):
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 7 * kit.model().config.vocab_size)
    paths, loss = noted_paths(), LOSSES[name]
    start, now, other = moved(0), moved(1), moved(2)
    teachers = {"self": [now], "start": [start]}.get(kind, [other])
    if kind == "adapter":
        lora = peft.LoraConfig(target_modules=["v_proj", "lm_head"], init_lora_weights=False)
        other = peft.get_peft_model(other, lora).requires_grad_(False)
        teachers = [other, moved(2)]
    (value := plain_loss(paths, loss, now, teachers)).backward()
    expected = take_gradients(now)
    assert all(gradient.any() for gradient in expected.values())

    for packing, budget in ((False, 1), (True, 24), (True, 10_000)):
        model = moved(0)
        teacher = kind if kind in ("self", "start") else Network(other)
        network = Network(model, packing=packing)
        learner = PackedLearner(network, Learning(pack_tokens=budget), teacher=teacher)
        model.load_state_dict(now.state_dict())
        metrics = learner.backward(paths, loss)
        assert metrics["loss"] == pytest.approx(value.item(), rel=1e-3, abs=1e-6)
        for key, gradient in take_gradients(model).items():
            assert (gradient - expected[key]).norm() <= 5e-4 * expected[key].norm(), (key, budget)
        assert all(map(torch.equal, model.parameters(), now.parameters()))


def test_logits_exist_only_one_chunk_at_a_time(monkeypatch):
    model = moved(0)
    monkeypatch.setitem(head.LOGITS_PER_CHUNK, "cpu", 7 * model.config.vocab_size)
    learner, rows = PackedLearner(Network(model), Learning(), teacher="start"), []
    with model.lm_head.register_forward_hook(lambda *each: rows.append(each[2].shape[-2])):
        learner.backward(noted_paths(), parts.Divergence())
    assert max(rows) == 7


@pytest.mark.parametrize("packing", [True, False])
def test_a_batch_without_any_note_changes_no_weight(packing):
    paths = [dataclasses.replace(path, informed={}) for path in random_paths(4)]
    learner = PackedLearner(Network(moved(0), packing=packing), Learning(), teacher="start")
    metrics = learner.update(paths, parts.Divergence())
    assert (metrics["loss"], metrics["grad_norm"], learner.network.version) == (0, 0, 0)


def test_episodes_without_a_note_do_not_lower_the_reported_divergence():
    def metrics_of(paths):
        learner = PackedLearner(Network(moved(0)), Learning(), teacher="start")
        return learner.backward(paths, Shaped(parts.Divergence(), [parts.AEnt()]))

    paths = noted_paths()
    whole, noted = metrics_of(paths), metrics_of([path for path in paths if path.informed])
    assert whole["divergence"] == pytest.approx(noted["divergence"], rel=1e-3)
    assert whole["clamped_entropy"] != pytest.approx(noted["clamped_entropy"], rel=1e-6)
    assert "divergence" not in metrics_of([path for path in paths if not path.informed])


def test_one_turn_cannot_have_two_notes():
    turn, first, second = (Turn(context_ids=[n], action_ids=[4]) for n in (5, 6, 7))
    path = Path.per_turn([turn], [1.0])
    paths = [dataclasses.replace(path, informed={turn: each}) for each in (first, second)]
    learner = PackedLearner(Network(moved(0)), Learning(), teacher="self")
    with pytest.raises(UsageError, match="same context"):
        learner.backward(paths, parts.Divergence())
