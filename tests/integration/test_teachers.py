"""A teacher with a note, through `forkgym.train`."""

import shutil
import tomllib
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.algos.schedules.passes import Passes
from tests.support import kit, recipes
from tests.support.toy import Agree, one_step


def paths_of_a_step(toy, **settings):
    seen = []

    def schedule(paths, loss, learner):
        seen.extend(paths)
        return Passes()(paths, loss, learner)

    _, (row,) = one_step(toy, "run", schedule=schedule, **settings)
    return seen, row


def test_the_teacher_reads_the_note_after_the_task_and_the_student_never(toy):
    from transformers import AutoTokenizer

    decode = AutoTokenizer.from_pretrained(toy["model"]).decode
    paths, row = paths_of_a_step(toy, algo="opsd", tasks_per_step=8)
    assert row["taught_share"] == 1 and row["divergence"] > 0 and row["grad_norm"] > 0
    assert any(len(path.turns) == 2 for path in paths)
    for path in paths:
        for turn in path.turns:
            own, informed = decode(turn.full_context()), path.informed[turn]
            assert "For reference" not in own and informed.action_ids == turn.action_ids
            assert decode(informed.full_context()) == own.replace("Go", "Go\n\nFor reference: a")


def test_forks_that_share_a_turn_may_have_different_notes(toy):
    def note(tree, episode):
        return f"Reward {episode.reward}, {episode.last.action_ids}" if episode.last.rank else None

    settings = {"algo": "tree_grpo", "teacher": "self", "shaping": ["distill", "cripo"]}
    paths, row = paths_of_a_step(toy, **settings, note=note, tasks_per_step=4)
    turns = [turn for path in paths for turn in path.turns]
    assert any(turn.children and turn.children[0].parent is not turn for turn in turns), "a copy"
    assert 0 < row["taught_share"] < 1 and row["grad_norm"] > 0 and row["logprob_gap_max"] < 1e-4


def test_a_note_that_does_not_fit_teaches_nothing_and_the_run_says_so(toy, caplog):
    _, rows = one_step(toy, "run", algo="opsd", note=lambda tree, episode: "x" * 50_000, steps=3)
    assert [(row["overlong_notes"], row["grad_norm"]) for row in rows] == [(2, 0)] * 3
    assert "too long for the teacher" in caplog.text and "taught nothing" in caplog.text


@pytest.mark.long
@pytest.mark.parametrize("algo", ["rlrt", "cripo", "distilled_rl"])
def test_a_shapers_teacher_changes_the_gradient(toy, algo, request):
    settings = recipes.to_step(algo, request) | {"tasks_per_step": 12}
    _, (taught,) = one_step(toy, "taught", **settings)
    _, (plain,) = one_step(
        toy,
        "plain",
        algo="grpo",
        loss={"aggregation": "token_mean", "kl_coef": 0},
        tasks_per_step=12,
    )
    assert taught["mean_reward"] == plain["mean_reward"] and taught.get("taught_share", 1) > 0
    assert taught["grad_norm"] != pytest.approx(plain["grad_norm"], rel=1e-5)


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"compute": {"dtype": "bfloat16"}, "learner": {"lora_rank": 2, "recompute": True}},
        {"compute": {"dtype": "bfloat16"}, "learner": {"lora_rank": 0, "pack_tokens": 100}},
        {"schedule": {"name": "last_turn_first"}},
        {"schedule": {"minibatches": 2, "epochs": 2}},
        {"growth": {"name": "jump_start"}},
    ],
)
def test_a_note_combines_with_other_settings(toy, settings):
    _, rows = one_step(toy, "run", algo="opsd", tasks_per_step=4, steps=2, **settings)
    assert all(row["taught_share"] == 1 and row["grad_norm"] > 0 for row in rows)


def test_a_divergence_runs_on_demonstrations(toy):
    settings = {"growth": {"name": "demonstrated"}, "credit": {"name": "imitate"}}
    _, (row,) = one_step(toy, "run", algo="kl_mix", teacher="start", note="privileged", **settings)
    assert row["taught_share"] == 1 and row["grad_norm"] > 0


@pytest.mark.parametrize("given", ["./self", Path("self"), "self"])
def test_a_folder_named_self_is_reached_by_its_path(toy, given):
    shutil.copytree(toy["model"], "self")
    one_step(toy, "run", algo="opsd", teacher=given)
    stored = tomllib.loads(Path("run/config.toml").read_text())["teacher"]
    assert stored == ("self" if given == "self" else str(Path("self").resolve()))


def test_another_recipe_drops_the_note_and_its_teacher(toy):
    one_step(toy, "first", algo="opsd")
    forkgym.train("first/config.toml", env=Agree, algo="rloo", out="second", quiet=True)
    assert "teacher" not in tomllib.loads(Path("second/config.toml").read_text())


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"algo": "gkd", "teacher": "self"}, r"write \./self"),
        ({"algo": "grpo", "note": "sibling"}, "would have no effect"),
        ({"algo": "opsd", "note": "sibling"}, "plays none"),
        ({"algo": "opsd", "note": {"fields": ["answer"]}}, "note.fields"),
        ({"algo": "opsd", "env": f"{kit.ENVS}:Letters"}, "no `privileged`.*note.fields"),
        ({"algo": "opsd", "note": lambda tree: ""}, r"must take \(tree, episode\)"),
        ({"algo": "opsd", "note": lambda tree, episode: 1}, "text or None"),
        ({"algo": "dash", "credit": {"name": "grpo"}}, "reads no advantages"),
        ({"algo": "rlrt", "credit": {"name": "archer"}}, "outside any episode"),
        ({"algo": "distilled_rl", "schedule": "last_turn_first"}, "cuts into turns"),
        ({"algo": "direct_opd", "teacher": "start", "note": "privileged"}, "LoRA adapter"),
    ],
)
def test_what_could_not_teach_is_refused(toy, settings, complaint):
    with pytest.raises(UsageError, match=complaint):
        one_step(toy, "run", **settings)
