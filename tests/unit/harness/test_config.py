import re
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.algos.parts import PARTS, SHAPERS
from forkgym.algos.recipes import RECIPES
from forkgym.algos.symptoms import SYMPTOMS
from forkgym.harness import resolve
from forkgym.harness.config.config_file import read_config
from forkgym.harness.config.values import parse_assignments
from forkgym.harness.training.build import build
from tests.support import kit


def config(*assignments, file=None):
    given = parse_assignments(["env=e", "model=m", *assignments])
    checked, objects = resolve.train_config(file, given)
    return build(checked, objects)[1]


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("stesp=1", "Did you mean 'steps'"),
        ("lr=1", "Did you mean 'learner.lr'"),
        ("learner.lora_rnk=1", "Did you mean 'learner.lora_rank'"),
        ("loss.eps_hi=1", "Did you mean 'loss.eps_high'"),
        ("algo=gigp", "Did you mean 'gigpo'"),
        ("growth=tre", "Did you mean 'tree'"),
        ("steps=true", "true or false"),
        ("steps=-1", "greater than or equal to 0"),
        ("learner.lr=nan", "finite"),
        ("sampling.top_p=0.9", "own distribution"),
        ("backend=openai", "no token ids"),
        ("backend=vllm", "needs --base-url"),
        ("base_url=localhost:8000", "must look like"),
        ("loss.length_constant=9", "length_constant"),
        ("steps", "KEY=VALUE"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(UsageError, match=message):
        config(assignment)


def test_a_password_in_the_url_is_refused_without_being_repeated():
    with pytest.raises(UsageError) as caught:
        config("base_url=http://me:hunter2@localhost/v1")
    assert "hunter2" not in str(caught.value)


def test_flags_beat_the_file_and_the_files_paths_are_its_own(tmp_path):
    Path("conf").mkdir()
    text = 'data = "t.jsonl"\nsteps = 5\n[learner]\nlr = 0.5\n[growth]\nname = "tree"\nwidth = 3'
    Path("conf/a.toml").write_text(text)
    made = config("learner.lora_rank=2", "steps=6", "eval_data=v.jsonl", file="conf/a.toml")
    assert (made.steps, made.learner.lr, made.learner.lora_rank) == (6, 0.5, 2)
    assert (made.data, made.eval_data) == (
        str(tmp_path / "conf/t.jsonl"),
        str(tmp_path / "v.jsonl"),
    )
    assert made.growth == {"name": "tree", "chains": 2, "rounds": 1, "width": 3, "keep": 0}
    assert config("growth.name=flat", file="conf/a.toml").growth == {
        "name": "flat",
        "episodes": 16,
        "spare": 0,
    }


def test_a_server_means_vllm_for_training_and_a_chat_endpoint_for_evaluation():
    given = {"env": "e", "model": "m", "base_url": "http://localhost:1"}
    assert resolve.train_config(None, given)[0].backend == "vllm"
    assert resolve.eval_config({}, given)[0].backend == "openai"


def test_evaluating_a_training_config_takes_its_held_out_file():
    Path("a.toml").write_text('env = "e"\nmodel = "m"\ndata = "t"\neval_data = "v"\nout = "run"')
    made, *_ = resolve.eval_config(read_config("a.toml"), {})
    assert (Path(made.data).name, made.out) == ("v", None)


def test_values_on_the_command_line():
    values = parse_assignments(["a.b=1e-3", "a.c=False", "d=007", "e=x=y", 'f=["\\n"]'])
    assert values == {"a": {"b": 1e-3, "c": False}, "d": "007", "e": "x=y", "f": ["\n"]}


def test_a_hash_sign_starts_no_comment_and_a_column_is_named_as_typed():
    values = parse_assignments(["a=12#3", "b=1, c=2", "columns.answer=3.10", 'columns.id="7"'])
    assert values == {"a": "12#3", "b": "1, c=2", "columns": {"answer": "3.10", "id": "7"}}


def test_a_flag_changes_or_adds_one_entry_of_a_list(tmp_path):
    Path("conf").mkdir()
    Path("conf/a.toml").write_text(
        'wrappers = [{name = "turn_limit", turns = 9}]\n'
        'mix = [{env = "a", data = "a.csv"}, {env = "b", weight = 2}]'
    )
    flags = ["wrappers.0.turns=3", "wrappers.1.name=format_penalty", "mix.1.data=b.csv"]
    flags += ["mix.0.wrappers.0.name=format_penalty", "model=m"]
    made, _ = resolve.train_config("conf/a.toml", parse_assignments(flags))
    assert made.wrappers == [{"name": "turn_limit", "turns": 3}, {"name": "format_penalty"}]
    first, second = made.mix
    assert (first.data, first.wrappers) == (str(tmp_path / "conf/a.csv"), made.wrappers[1:])
    assert (second.env, second.weight, second.data) == ("b", 2, str(tmp_path / "b.csv"))
    with pytest.raises(UsageError, match=r"no mix\.3.* next new one is mix\.2"):
        resolve.train_config("conf/a.toml", parse_assignments(["mix.3.env=c"]))


def test_numbered_flags_make_a_list_without_a_file():
    made = config("wrappers.1.name=b", "wrappers.0.name=a")
    assert made.wrappers == [{"name": "a"}, {"name": "b"}]
    with pytest.raises(UsageError, match="wrappers: there is no entry 0"):
        config("wrappers.1.name=b")


def test_only_paths_among_an_environments_arguments_are_taken_from_the_files_folder(tmp_path):
    Path("conf/script").mkdir(parents=True)
    Path("conf/t.csv").touch()
    Path("conf/a.toml").write_text('[env_args]\nuser = "script"\ndata.train = "t.csv"')
    expected = {"user": "script", "data": {"train": str(tmp_path / "conf/t.csv")}}
    assert read_config("conf/a.toml")["env_args"] == expected


def test_an_unknown_argument_of_the_environment_is_named():
    with pytest.raises(UsageError, match="Did you mean 'hops'"):
        forkgym.evaluate(env="forkgym/Directory-v0", model="oracle", env_args={"hop": 3})


def test_the_table_of_methods_and_the_manual_name_every_recipe_and_part():
    methods = (kit.ROOT / "docs/methods.md").read_text()
    assert [name for name in RECIPES if f"`{name}`" not in methods] == []
    pages = ["algorithms", "bonuses", "critics", "curricula", "losses", "probes", "supervision"]
    pages += ["teachers"]
    manual = "".join((kit.ROOT / f"docs/{page}.md").read_text() for page in pages)
    names = [*SHAPERS, *(name for parts in PARTS.values() for name in parts)]
    assert [name for name in names if not re.search(f"[`=]{name}`", manual)] == []


def test_a_part_in_the_wrong_place_is_refused():
    async def grow(tasks, rollouts): ...

    with pytest.raises(UsageError, match=r"credit .* must take \(trees\)"):
        build(*resolve.train_config(None, {"env": "e", "model": "m", "credit": grow}))


def test_a_training_config_is_evaluated_as_it_validates():
    stored = read_config(kit.ROOT / "examples/gigpo.toml")
    assert resolve.eval_config(stored, {})[0].sampling.temperature == 0
    assert (
        resolve.eval_config(stored, {"sampling": {"temperature": 1}})[0].sampling.temperature == 1
    )


def test_a_new_name_replaces_a_part_but_not_an_environments_argument():
    flags = ["schedule.name=a", "schedule.x=1", "schedule.name=b"]
    assert parse_assignments(flags) == {"schedule": {"name": "b"}}
    merged = parse_assignments([f"env_args.{flag}" for flag in flags])
    assert merged == {"env_args": {"schedule": {"name": "b", "x": 1}}}


def test_each_recipe_stands_under_one_symptom_and_the_guide_names_the_first_three():
    assert sorted(name for names in SYMPTOMS.values() for name in names) == sorted(RECIPES)
    methods = (kit.ROOT / "docs/methods.md").read_text()
    for symptom, names in SYMPTOMS.items():
        assert f"| {symptom} | `{'`, `'.join(names[:3])}` |" in methods
