import json
import shutil
import tomllib
from pathlib import Path

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import forkgym
from forkgym import UsageError
from forkgym.algos import GRPO, Flat
from forkgym.harness import resolve
from forkgym.harness.runs import checkpoints
from forkgym.harness.runs.claim import claim
from tests.support import kit
from tests.support.stored_runs import assert_same_run, played, rows


@pytest.mark.long
@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "grpo", "learner": {"lr": 3e-2}},
        {"algo": "rloo", "learner": {"lr": 1e-2, "lora_rank": 0}, "schedule": {"minibatches": 2}},
        {"algo": "gigpo", "learner": {"lr": 3e-2}, "growth": "tree", "loss": {"scope": "turn"}},
    ],
    ids=lambda settings: settings["algo"],
)
def test_a_random_model_learns_and_the_result_loads_everywhere(letters, tiny, settings):
    options = {"steps": 26, "tasks_per_step": 8, "validation": {"samples": 16}, "out": "run"}
    options["seed"] = 7
    summary = forkgym.train(**letters, **settings, **options)
    assert summary == json.loads(Path("run/summary.json").read_text())
    assert (
        summary["eval_before"]["mean_reward"] < 0.4 and summary["eval_after"]["mean_reward"] > 0.75
    )
    assert max(row.get("logprob_gap_max", 0) for row in rows("run/metrics.jsonl")) < 1e-3
    held = {task["id"] for task in rows("run/validation_tasks.jsonl")}
    assert len(held) == 4 and not held & {tree.task["id"] for tree in forkgym.read_trees("run")}

    again = forkgym.evaluate(model="run", samples=16, out="eval", quiet=True)
    assert again["mean_reward"] == summary["eval_after"]["mean_reward"]

    folder = "run/checkpoints/last"
    if settings["learner"].get("lora_rank") == 0:
        model = AutoModelForCausalLM.from_pretrained(folder)
    else:
        model = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tiny), folder)
    turn = next(forkgym.read_trees("eval")).roots[0]
    assert "Go" in AutoTokenizer.from_pretrained(folder).decode(turn.context_ids)
    scores = kit.plain_logprobs(model, turn.context_ids, turn.action_ids)
    assert scores.tolist() == pytest.approx(turn.logprobs, abs=1e-3)


@pytest.mark.parametrize("rank", [4, 0])
def test_two_steps_and_two_more_are_four_steps(letters, rank):
    settings = letters | {"learner": {"lr": 1e-2, "lora_rank": rank}, "growth": "tree"}
    forkgym.train(**settings, steps=4, out="whole")
    forkgym.train(**settings, steps=2, out="halves", concurrency=1)
    with open("halves/trees.jsonl", "a") as file:
        file.write('{"format": 1, "cut short')
    forkgym.train(**settings, steps=4, out="halves")
    assert_same_run("whole", "halves")
    assert [row["step"] for row in rows("halves/metrics.jsonl")] == [1, 2, 3, 4]


def test_a_crash_while_saving_leaves_the_checkpoint_before(letters, monkeypatch):
    forkgym.train(**letters, steps=3, out="whole")
    forkgym.train(**letters, steps=1, out="crashed")
    with monkeypatch.context() as patch, pytest.raises(OSError, match="disk full"):
        patch.setattr(
            "forkgym.harness.runs.atomic.flush_folder",
            lambda _: (_ for _ in ()).throw(OSError("disk full")),
        )
        forkgym.train(**letters, steps=3, out="crashed")
    assert checkpoints.steps(Path("crashed"))[-1] == 1
    forkgym.train(**letters, steps=3, out="crashed")
    assert_same_run("whole", "crashed")


def test_a_users_own_parts_run_and_their_state_is_resumed(letters):
    class Counting:
        calls = 0

        def __call__(self, trees):
            self.calls += 1
            return GRPO()(trees)

        def state_dict(self):
            return {"calls": self.calls}

        def load_state_dict(self, state):
            self.calls = state["calls"]

    Path("mine.py").write_text("def reinforce(b):\n    return -(b.advantages * b.logprobs).mean()")
    settings = letters | {"growth": Flat(episodes=3), "loss": "mine.py:reinforce", "out": "run"}
    forkgym.train(**settings, credit=Counting(), steps=2)
    summary = forkgym.train(**settings, credit=(credit := Counting()), steps=3)
    assert credit.calls == 3 and summary["updates"] > 0
    assert rows("run/metrics.jsonl")[0]["episodes"] == 12


@pytest.mark.long
def test_the_best_checkpoint_is_kept_beside_the_latest(letters):
    def unlearn(batch):
        return (batch.advantages * batch.logprobs).mean()

    options = {"validation": {"every": 3, "samples": 16}, "learner": {"lr": 3e-2}, "out": "run"}
    summary = forkgym.train(
        **letters, loss=unlearn, steps=9, tasks_per_step=16, keep_checkpoints=1, **options
    )
    scores = {row["step"]: row["mean_reward"] for row in rows("run/validation.jsonl")}
    assert list(scores) == [0, 3, 6, 9] and summary["eval_best"]["step"] == 0
    assert checkpoints.steps(Path("run")) == [0, 9]
    best = forkgym.evaluate(model="run/checkpoints/best", samples=16, quiet=True)
    assert best["mean_reward"] == scores[0] > scores[9]


def test_a_token_limit_counts_the_whole_run(letters):
    # A step samples 4 tasks x 8 episodes x 2 turns of one token, and rarely of two.
    run = letters | {"algo": "grpo", "steps": 100, "out": "run", "validation": {"tasks": 0}}
    first = forkgym.train(**run, token_limit=100)
    assert (first["steps"], first["stopped_by"]) == (2, "token_limit")
    assert forkgym.train(**run, token_limit=160)["steps"] == 3


def test_a_time_limit_ends_a_run_as_usual(letters):
    summary = forkgym.train(**letters, steps=10**6, time_limit=1)
    assert summary["stopped_by"] == "time_limit"
    assert summary["eval_after"]["step"] == summary["steps"]


def test_training_goes_on_from_another_runs_adapter(letters):
    first = forkgym.train(**letters, steps=3, learner={"lr": 3e-2}, out="first")
    second = forkgym.train(**letters | {"model": "first"}, steps=1, out="second")
    assert second["eval_before"] == first["eval_after"] | {"step": 0}
    with pytest.raises(UsageError, match="the adapter has 8"):
        forkgym.train(**letters | {"model": "first"}, learner={"lora_rank": 4})


def test_a_folder_with_other_results_or_without_its_steps_is_never_written_to(letters):
    forkgym.train(**letters, steps=1, out="run")
    before = {path: path.read_bytes() for path in Path("run").glob("*.*") if path.is_file()}
    for changed, message in [
        ({"learner": {"lr": 0.5}}, r"learner\.lr was"),
        ({"data": [{"prompt": "a"}, {"prompt": "b"}]}, "the tasks differ"),
        ({"steps": 0}, "1 steps already"),
    ]:
        with pytest.raises(UsageError, match=message):
            forkgym.train(**letters, out="run", **changed)
    with pytest.raises(UsageError, match="forkgym train"):
        forkgym.evaluate(**letters, out="run")
    config, _ = resolve.train_config("run/config.toml", {"out": "run"})
    with claim(config, "train"), pytest.raises(UsageError, match="Another run"):
        forkgym.train(**letters, out="run")
    assert before == {path: path.read_bytes() for path in before}

    shutil.copytree("run", "copy", ignore=shutil.ignore_patterns("step-*"))
    for changed in ({}, {"seed": 1}):
        with pytest.raises(UsageError, match="another --out"):
            forkgym.train(**letters, out="copy", **changed)
    assert Path("copy/checkpoints/last/adapter_model.safetensors").exists()


def test_the_stored_config_is_complete_and_repeats_the_run(letters):
    forkgym.train(**letters, algo="gigpo", loss={"dual_clip": None}, steps=2, out="first")
    stored = tomllib.loads(Path("first/config.toml").read_text())
    assert (stored["credit"]["gamma"], stored["learner"]["lr"]) == (0.95, 1e-4)
    assert stored["record"]["versions"]["torch"] == torch.__version__
    forkgym.train("first/config.toml", out="second", quiet=True)
    assert_same_run("first", "second")
    assert tomllib.loads(Path("second/config.toml").read_text())["loss"]["dual_clip"] == "<none>"


def test_a_run_that_learnt_nothing_says_so(letters, capsys):
    summary = forkgym.train(
        **letters | {"sampling": {"max_tokens": 1}, "quiet": False}, steps=2, max_turns=1
    )
    assert summary["updates"] == 0 and "never changed" in capsys.readouterr().out


def test_a_validation_that_a_crash_cut_short_is_made_up(letters):
    forkgym.train(**letters, steps=2, validation={"every": 2}, out="run")
    state = json.loads((path := Path("run/checkpoints/step-2/state.json")).read_text())
    path.write_text(json.dumps(state | {"validations": state["validations"][:1]}))
    forkgym.train(**letters, steps=4, validation={"every": 2}, out="run")
    assert [
        v["step"] for v in checkpoints.read_state(Path("run/checkpoints/last")).validations
    ] == [0, 2, 4]


def test_a_credit_rule_may_be_a_generator(letters):
    assert (
        forkgym.train(**letters, credit=lambda trees: iter(GRPO()(trees)), steps=1)["updates"] == 1
    )


@pytest.mark.parametrize(
    ("kind", "part"),
    [("loss", lambda batch: batch.logprobs), ("credit", lambda _: None), ("growth", lambda *_: [])],
)
def test_a_malformed_part_is_named(letters, kind, part):
    with pytest.raises(UsageError, match=f"A {kind}"):
        forkgym.train(**letters, **{kind: part})


def test_a_moved_run_with_a_cut_log_resumes_and_stays_readable(letters, tiny, caplog):
    letters["tasks_per_step"] = 4
    forkgym.train(**letters, steps=1, out="run")
    Path("run/trees.jsonl").write_bytes(Path("run/trees.jsonl").read_bytes()[:-9])
    moved = letters | {
        "model": shutil.copytree(tiny, "model"),
        "env": shutil.copy(kit.ENVS, "envs.py") + ":Letters",
    }
    forkgym.train(**moved, steps=2, out="run")
    assert "has lost lines" in caplog.text and len(played("run")) == 3 + 4


@pytest.mark.parametrize(
    "name", ["validation.jsonl", "validation_tasks.jsonl", "scores.jsonl", "spending.txt"]
)
def test_a_users_file_with_the_name_of_a_runs_own_is_not_overwritten(letters, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("my own")
    for command in (forkgym.train, forkgym.evaluate):
        with pytest.raises(UsageError, match=f"has a {name} but no config.toml"):
            command(**letters, out="mine")
    assert Path("mine", name).read_text() == "my own"


@pytest.mark.parametrize("name", ["summary.json", "table.md"])
def test_a_suite_overwrites_no_file_of_the_users(letters, name):
    Path("mine").mkdir()
    Path("mine", name).write_text("[1]")
    with pytest.raises(UsageError, match="is no suite's"):
        forkgym.evaluate(env=letters["env"], models=[{"model": letters["model"]}], out="mine")
    assert Path("mine", name).read_text() == "[1]"


def test_a_checkpoint_that_another_run_is_built_on_is_kept(letters):
    small = letters | {"tasks_per_step": 1, "validation": {"tasks": 0}}
    full = small | {"learner": {"lora_rank": 0}, "checkpoint_every": 1, "keep_checkpoints": 1}
    forkgym.train(**full, steps=1, out="full")
    forkgym.train(**small | {"model": "full"}, steps=1, out="adapter")
    forkgym.train(**full, steps=3, out="full")
    assert checkpoints.steps(Path("full")) == [1, 3]
    assert forkgym.evaluate(**letters | {"model": "adapter"}, split="train")["errors"] == 0
    mode = Path("full/checkpoints/step-3/config.json").stat().st_mode
    assert Path("full/checkpoints/step-3/model.safetensors").stat().st_mode == mode


def test_best_and_last_are_found_in_a_copy_without_links(letters):
    forkgym.train(**letters, steps=2, validation={"tasks": 2, "every": 1}, out="run")
    shutil.unpack_archive(shutil.make_archive("run", "zip", "run"), "copy")
    shutil.rmtree("copy/checkpoints/last", ignore_errors=True)
    for link in ("best", "last"):
        found = resolve.with_model_found({"model": f"copy/checkpoints/{link}"})["model"]
        step = Path("run/checkpoints", link).readlink()
        assert Path(found).samefile(Path("copy/checkpoints", step))
