"""Worked examples of the notes, and of the losses and shapers that read a teacher."""

import math

import pytest
import torch

from forkgym import Message
from forkgym.algos import parts
from forkgym.core import Logits, TokenBatch, Tree, Turn
from forkgym.core.task import Task


def batch(size, *, reduced=None, **given):
    values = {"logprobs": [0.0] * size, "advantages": [0.0] * size, "weights": [1.0] * size}
    values |= dict.fromkeys(("turn_ids", "path_ids", "group_ids"), [0] * size) | given
    values = {"old": values["logprobs"], "sampled": values["logprobs"]} | values
    return TokenBatch(**{k: torch.tensor(v) for k, v in values.items()}, reduced=reduced or {})


def logs(*chances):
    return [math.log(chance) for chance in chances]


def reduce(part, *distributions):
    """The part's reduction of one token, and its gradient for the student's logits."""
    own, *others = (torch.tensor([logs(*each)]) for each in distributions)
    (reduction,) = part.reductions.values()
    value = reduction(Logits(own.requires_grad_(), torch.tensor([0]), *others))
    return value.item(), torch.autograd.grad(value, own)[0][0].tolist()


def test_the_divergences_of_one_token():
    student, teacher = (0.5, 0.5), (0.9, 0.1)
    # KL(teacher, student) = 0.9 ln 1.8 + 0.1 ln 0.2 = 0.36806, and the reverse is 0.51083.
    mix = parts.Divergence(form="kl_mix", beta=0.25)
    assert reduce(mix, student, teacher)[0] == pytest.approx(0.40375, abs=1e-5)
    assert reduce(parts.CriPO(), student, teacher)[0] == pytest.approx(0.36806, abs=1e-5)
    # The mixture is (0.7, 0.3), from which the teacher is 0.11632 and the student 0.08718.
    assert reduce(parts.Divergence(), student, teacher)[0] == pytest.approx(0.10175, abs=1e-5)
    # 0.9 ln 1.8 is cut to 0.05, and 0.1 ln 0.2 = -0.16094 stays.
    value, slopes = reduce(parts.DASH(cap=0.05), student, teacher)
    assert value == pytest.approx(-0.11094, abs=1e-5)
    # So the cap lowers the teacher's favourite, which is why it is off by default.
    assert slopes == pytest.approx([0.05, -0.05])
    assert reduce(parts.DASH(), student, teacher)[1] == pytest.approx([-0.4, 0.4])


def test_tokens_without_a_teacher_enter_no_divisor():
    given = batch(3, taught=[True, True, False], reduced={"divergence": torch.tensor([1.0, 2, 9])})
    assert parts.Divergence()(given).item() == pytest.approx(1.5)


def test_dash_sums_each_turn_from_its_end_through_gates_without_a_gradient():
    d = torch.tensor([0.0, 0.2, 0.4, 1.0], requires_grad=True)
    loss = parts.DASH()(batch(4, turn_ids=[0, 0, 0, 1], reduced={"divergence": d}))
    # The first turn's mean is 0.2, so its first gates are sigmoid(1) = 0.73106 and 0.5.
    sums = [0.73106 * 0.4, 0.2 + 0.5 * 0.4, 0.4, 1.0]
    assert loss.item() == pytest.approx(sum(sums) / 4, abs=1e-5)
    (slopes,) = torch.autograd.grad(4 * loss, d)
    assert slopes.tolist() == pytest.approx([1, 1.73106, 1.86553, 1], abs=1e-5)


def test_direct_opd_weighs_the_teachers_shift_over_the_students_likeliest_tokens():
    student, teacher, start = (0.6, 0.3, 0.1), (0.4, 0.1, 0.5), (0.2, 0.4, 0.4)
    value, slopes = reduce(parts.DirectOPD(candidates=2), student, teacher, start)
    # The rewards are ln 2 and -2 ln 2, with weights of 2/3 and 1/3.
    assert value == pytest.approx(0, abs=1e-6)
    assert slopes == pytest.approx([0.46210, -0.46210, 0], abs=1e-5)
    shift = batch(1, reduced={"teacher_shift": torch.tensor([0.3])})
    assert parts.DirectOPD(kl_coef=0)(shift).item() == pytest.approx(-0.3)


def test_distilled_rl_scales_positive_advantages_and_keeps_their_geometric_mean():
    given = batch(
        4,
        advantages=[2.0, 2.0, -1.0, 1.0],
        path_ids=[0, 0, 1, 2],
        logprobs=logs(0.1, 0.4, 0.5, 0.5),
        teacher=logs(0.9, 0.3, 0.1, 0.1),
        taught=[True, True, True, False],
    )
    # The ratios 9 and 0.75 are clipped to 3 and 0.75, whose geometric mean is 1.5.
    assert parts.DistilledRL()(given).advantages.tolist() == pytest.approx([4, 1, -1, 1])


def test_rlrt_favours_what_the_teacher_finds_unlikely_and_fades():
    given = batch(
        4,
        advantages=[2.0, 2.0, 2.0, -1.0],
        logprobs=logs(0.8, 0.1, 0.6, 0.8),
        teacher=logs(0.2, 0.8, 0.5, 0.2),
    )
    shaper = parts.RLRT(decay_steps=2)
    for expected in ([2.5, 1.5, 2.2, -1], [2.25, 1.75, 2.1, -1], [2, 2, 2, -1], [2, 2, 2, -1]):
        assert shaper(given).advantages.tolist() == pytest.approx(expected)
        shaper.adapt({})


def test_cripo_pays_for_the_taught_tokens_of_highest_kl():
    divergences = torch.tensor([1.0, 4, 2, 3, 9])
    given = batch(5, taught=[True] * 4 + [False], reduced={"cripo_kl": divergences})
    assert parts.CriPO(share=0.5)(given).penalties.tolist() == pytest.approx([0, 0.4, 0, 0.3, 0])


def group(*replies):
    """A tree of one-turn episodes, from each one's text and its unmet criteria."""
    tree = Tree(Task(id="t", answer="42"))
    for rank, (text, unmet) in enumerate(replies):
        turn = Turn(rank=rank, message=Message("assistant", text), action_ids=[1] * len(text))
        turn.terminated, turn.reward = True, float(not unmet)
        turn.details = {"unmet_criteria": unmet}
        tree.add(turn)
    return tree


def notes(rule, tree):
    return [rule(tree, episode) for episode in tree.kept()]


def test_a_siblings_note_is_the_shortest_success_and_never_the_episode_itself():
    tree = group(("lengthy", []), ("brief", []), ("no", ["x"]))
    shown = [note.splitlines()[1] for note in notes(parts.SiblingNote(), tree)]
    assert shown == ["Action: brief", "Action: lengthy", "Action: brief"]
    only_successes = notes(parts.SiblingNote(episodes_with_note="successes"), tree)
    assert [*map(bool, only_successes)] == [True, True, False]
    assert notes(parts.SiblingNote(), group(("yes", []), ("no", ["x"])))[0] is None


def test_a_contrast_has_a_success_and_the_commonest_failure():
    tree = group(("right", []), ("rare", ["x"]), ("usual", ["x"]), ("usual", ["x"]))
    first, *others = notes(parts.ContrastNote(), tree)
    assert first is None
    for note in others:
        assert [line for line in note.splitlines() if "Action" in line] == [
            "Action: right",
            "Action: usual",
        ]


def test_a_note_of_criteria_names_the_episodes_own_or_those_that_all_missed():
    tree = group(("a", ["cite", "rhyme"]), ("b", ["rhyme"]))
    assert notes(parts.CriteriaNote(), tree)[0].endswith(":\n- cite\n- rhyme")
    assert notes(parts.CriteriaNote(unmet_by_all=True), tree)[0].endswith(":\n- rhyme")
    assert (
        notes(parts.CriteriaNote(unmet_by_all=True), group(("a", ["x"]), ("b", []))) == [None] * 2
    )


def test_a_privileged_note_is_the_environments_text_or_the_named_fields():
    tree = group(("a", []))
    arguments = (tree, tree.kept()[0], lambda task: "secret")
    assert parts.PrivilegedNote()(*arguments) == "For reference: secret"
    assert parts.PrivilegedNote(fields=("answer",))(*arguments) == 'For reference: {"answer": "42"}'
