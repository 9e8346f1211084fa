"""A stored score is shown only for the code, data and server that produced it."""

import importlib
import itertools
import json
import linecache
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import tomli_w

import forkgym
from forkgym import UsageError
from forkgym.core.loading import edits_ignored, load_object
from forkgym.harness.config.schema import EvalConfig
from forkgym.harness.runs import checkpoints, hashes, resume, sources
from forkgym.harness.runs.live_objects import survey
from tests.support import faulty_server
from tests.support.stored_runs import rows

QUIZ = '''
import forkgym

class Quiz(forkgym.Env):
    """Answer."""

    def __init__(self, **options):
        pass

    def load_tasks(self):
        return [{"n": n} for n in range(20)]

    def start(self, task):
        return "Go"

    @staticmethod
    def oracle(task, messages):
        return "a"

    def score(self, answer):
        return PAY
'''
FROM_GRADING = "from grading import grade\n" + QUIZ.replace("PAY", "grade()")
_cells = itertools.count()


@pytest.fixture(autouse=True)
def _own_modules(tmp_path, monkeypatch):
    """Tests give their modules the same names."""
    monkeypatch.setattr(sys, "path", [str(tmp_path), *sys.path])
    before = set(sys.modules)
    yield
    for name in set(sys.modules) - before:
        if str(tmp_path) in repr(vars(sys.modules[name]).get("__spec__")):
            del sys.modules[name]


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    importlib.invalidate_caches()


def grading(pay):
    return f"def grade():\n    return {pay}\n"


def score(env="quiz.py:Quiz", out="run", **settings):
    usual = {"model": "oracle", "limit": 2, "quiet": True}
    return forkgym.evaluate(env=env, out=out, **usual | settings)["mean_reward"]


def cell(text, notebook):
    """Run text as IPython does, which keeps each cell's source."""
    name = f"<cell-{next(_cells)}>"
    linecache.cache[name] = (len(text), None, text.splitlines(keepends=True), name)
    notebook["__name__"] = "__main__"
    exec(compile(text, name, "exec"), notebook)


def edit_record(run, change):
    file = Path(run, "config.toml")
    config = tomllib.loads(file.read_text())
    change(config["record"])
    file.write_text(tomli_w.dumps(config))


@pytest.mark.parametrize(
    ("files", "edited"),
    [
        ({"quiz.py": FROM_GRADING}, "grading.py"),
        ({"quiz.py": FROM_GRADING, "grading.py": "from deep import grade"}, "deep.py"),
        ({"quiz.py": QUIZ.replace("return PAY", "import late; return late.grade()")}, "late.py"),
        (
            {
                "quiz.py": FROM_GRADING.replace("grading", "kit.rules"),
                "kit/__init__.py": "",
                "kit/rules.py": "from . import deep\ngrade = deep.grade",
            },
            "kit/deep.py",
        ),
    ],
)
def test_an_edit_to_an_imported_module_is_noticed_and_runs(files, edited):
    write(files | {edited: grading(1)})
    assert score() == score() == 1
    write({edited: grading(0)})
    with pytest.raises(UsageError, match=rf"code differs \({Path(edited).name}\)"):
        score()
    assert score(out="other") == 0
    with pytest.raises(UsageError, match="cannot be compared"):
        forkgym.compare("run", "other")


def test_comments_and_formatting_change_nothing_but_a_docstring_does(caplog):
    write({"quiz.py": FROM_GRADING, "grading.py": grading(1)})
    score()
    tidied = "# A quiz.\n" + FROM_GRADING.replace("    ", "  ").replace('"Go"', "('Go')")
    write({"quiz.py": tidied, "grading.py": "def grade(): return 1  # always"})
    assert score() == score(out="other") == 1 and not caplog.text
    assert forkgym.compare("run", "other", quiet=True)["comparisons"][0]["other_settings"] == []
    write({"quiz.py": tidied.replace("Answer.", "Answer well.")})
    with pytest.raises(UsageError, match=r"code differs \(quiz\.py\)"):
        score()


def test_a_module_that_was_not_reloaded_is_not_taken_for_its_file(caplog):
    write({"quiz.py": FROM_GRADING, "grading.py": grading(1)})
    quiz = importlib.import_module("quiz")
    write({"grading.py": grading(0.5)})
    assert score(quiz.Quiz) == 1 and "reload it or restart Python" in caplog.text
    importlib.reload(sys.modules["grading"])
    with pytest.raises(UsageError, match="code differs"):
        score(importlib.reload(quiz).Quiz)


def test_a_run_keeps_the_scorer_that_it_began_with():
    write({"grading.py": grading(1)})
    load_object("grading.py:grade")
    with edits_ignored():
        write({"grading.py": grading(0)})
        assert load_object("grading.py:grade")() == 1
    assert load_object("grading.py:grade")() == 0


def test_an_environment_does_not_get_the_grader_beside_another():
    for pay, folder in enumerate("ab"):
        write({f"{folder}/quiz.py": FROM_GRADING, f"{folder}/grading.py": grading(pay)})
    assert score("a/quiz.py:Quiz") == 0
    with pytest.raises(UsageError, match="has the same name as"):
        score("b/quiz.py:Quiz", "other")


NOTEBOOK = """
import re
SECRET, CONFIG, API_KEY, cache = 1, {"pay": 1, "steps": 5}, "one", {}
PATTERN = re.compile("a")

def grade(answer):
    cache[len(cache)] = API_KEY
    return min(SECRET, CONFIG["pay"]) * bool(PATTERN.match(answer))
""" + QUIZ.replace("PAY", "grade(answer)")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return grade(answer)", "return -grade(answer)"),
        ("min(", "max("),
        ("= 1, {", "= 0, {"),
        ('"pay": 1', '"pay": 0'),
        ('compile("a")', 'compile("b")'),
        ("Answer.", "Answer well."),
    ],
)
@pytest.mark.parametrize("run", [cell, exec])
def test_a_redefined_class_does_not_get_the_earlier_score(run, old, new):
    notebook = {}
    for text in (NOTEBOOK, "# Again.\n" + NOTEBOOK):
        run(text, notebook)
        assert score(notebook["Quiz"]) == 1
    run(NOTEBOOK.replace(old, new), notebook)
    with pytest.raises(UsageError, match="code differs"):
        score(notebook["Quiz"])


def test_a_cache_a_key_and_unread_settings_are_no_part_of_a_notebooks_environment():
    cell(NOTEBOOK, notebook := {})
    score(notebook["Quiz"])
    cell("API_KEY = 'two'; CONFIG['steps'] = 9", notebook)
    assert notebook["cache"] and score(notebook["Quiz"]) == score(notebook["Quiz"], "other")
    forkgym.compare("run", "other", quiet=True)


@pytest.mark.parametrize("given", ["closure({})", "partial(max, {})", "Scorer({})", "lambda: {}"])
def test_an_object_among_the_arguments_is_compared_by_what_it_holds(given):
    write({"quiz.py": QUIZ.replace("PAY", "1")})
    definitions = """
from dataclasses import dataclass
from functools import partial
closure = lambda pay: lambda: pay

@dataclass
class Scorer:
    pay: float
"""
    cell(definitions, notebook := {})

    def with_scorer(pay):
        cell(f"scorer = {given.format(pay)}", notebook)
        return score(env_args={"scorer": notebook["scorer"]})

    assert with_scorer(1) == with_scorer(1)
    with pytest.raises(UsageError, match="code differs"):
        with_scorer(2)


def test_the_far_end_of_a_long_chain_of_objects_counts():
    def hashes_with(end):
        for _ in range(5000):
            end = {"next": end}
        return survey({"chain": end}).hashes

    assert hashes_with(1) == hashes_with(1) != hashes_with(2)


def test_a_scripts_environment_resumes_when_only_its_settings_are_edited():
    def run(limit, pay):
        call = f"forkgym.evaluate(env=Quiz, model='oracle', out='run', concurrency={limit})"
        write({"script.py": f"KINDS = {{*'abcdef'}}\n{QUIZ}\n{call}".replace("PAY", pay)})
        return subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)

    run(1, "len(KINDS)")
    assert "20 of 20 tasks are in" in run(2, "len(KINDS)").stdout
    assert "code differs (Quiz.score)" in run(2, "-len(KINDS)").stderr


def test_an_installed_environments_version_counts_and_a_librarys_is_told(monkeypatch, caplog):
    def install(name, version):
        metadata = f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        write({f"site-packages/{name}-1.dist-info/METADATA": metadata})

    write({"site-packages/theirs.py": QUIZ.replace("PAY", "1"), "site-packages/helper.py": ""})
    write({"quiz.py": "import helper, theirs\nclass Quiz(theirs.Quiz): pass"})
    install("theirs", 1)
    install("helper", 1)
    monkeypatch.syspath_prepend(Path("site-packages").absolute())
    score()
    install("helper", 2)
    assert score() == 1 and "the version of helper differs" in caplog.text
    install("theirs", 2)
    with pytest.raises(UsageError, match=r"code differs \(theirs\)"):
        score()


@pytest.mark.parametrize(
    ("env_args", "edited"),
    [
        ({"answers": "files/a.txt"}, "files/a.txt"),
        ({"folder": "files"}, "files/deep/new.txt"),
        ({"server": {"command": ["python", "files/server.py"]}}, "files/tools.py"),
        ({"server": {"command": "python -m files.server"}}, "files/server.py"),
    ],
)
def test_files_that_the_arguments_name_count_but_not_outputs(env_args, edited):
    write({"quiz.py": QUIZ.replace("PAY", "1"), "files/a.txt": "1", "my.log": "1"})
    write({"files/server.py": "import tools", "files/tools.py": "1"})
    env_args = env_args | {"log_file": "my.log", "separator": "/"}
    score(env_args=env_args)
    write({"my.log": "2"})
    score(env_args=env_args)
    write({edited: "2"})
    with pytest.raises(UsageError, match="differs"):
        score(env_args=env_args)
    score(env_args=env_args, out="other")
    with pytest.raises(UsageError, match="cannot be compared"):
        forkgym.compare("run", "other")


def test_a_suite_shows_no_score_of_an_edited_grader():
    write({"quiz.py": FROM_GRADING, "grading.py": grading(1)})
    suite = {"envs": [{"env": "quiz.py:Quiz"}], "model": "oracle", "out": "suite", "quiet": True}
    forkgym.evaluate(**suite)
    write({"grading.py": grading(0)})
    (row,) = forkgym.evaluate(**suite)["runs"]
    assert "grading.py" in row["failure"] and "mean_reward" not in row


@pytest.mark.parametrize(
    "change",
    [
        lambda record: record["sources"]["graders"].update({"envs/builtin/tool_use": "other"}),
        lambda record: record.pop("sources"),
    ],
)
def test_scores_of_another_built_in_grader_are_kept_aside_and_played_again(change, caplog):
    score("forkgym/Directory-v0")
    edit_record("run", change)
    trees = Path("run/trees.jsonl")
    trees.write_text(stale := trees.read_text().replace('"reward":1.0', '"reward":7.0'))
    assert '"reward":7.0' in stale
    assert score("forkgym/Directory-v0") == score("forkgym/Directory-v0") == 1
    assert Path("run/earlier-1/trees.jsonl").read_text() == stale and "earlier-1" in caplog.text
    assert not Path("run/earlier-2").exists()
    with pytest.raises(UsageError, match="grading code"):
        forkgym.compare("run", "run/earlier-1")


def test_only_the_built_in_graders_in_use_count():
    def graders(*makers, **settings):
        config = EvalConfig(env="any", model="oracle", **settings)
        return set(sources.describe(config, makers, {}).get("graders", ()))

    write({"plain.py": QUIZ, "judged.py": "from forkgym.envs import Rubric\n" + QUIZ})
    assert graders("plain.py:Quiz") == set()
    assert graders("judged.py:Quiz") == graders(wrappers=[{"name": "rubric"}]) == {"envs/wrappers"}
    math = graders(forkgym.envs.Math)
    assert {"envs/builtin/math", "envs/sandbox/guest", "math_verify"} <= math
    assert "envs/builtin/web" not in math


def test_the_server_that_a_variable_names_counts(monkeypatch):
    write({"quiz.py": QUIZ.replace("PAY", "1")})
    with faulty_server.serve(lambda *_: faulty_server.chat("a")) as url:
        monkeypatch.setenv("OPENAI_BASE_URL", url)
        score(model="m", backend="openai")
        monkeypatch.setenv("OPENAI_BASE_URL", f"{url}/other")
        with pytest.raises(UsageError, match="OPENAI_BASE_URL differs"):
            score(model="m", backend="openai")


def test_every_byte_of_a_model_counts_and_so_does_its_tokenizer():
    write({"model/tokenizer.json": "{}"})
    weights = Path("model/model.safetensors")
    weights.write_bytes(bytes(2**25))
    first, sampled = hashes.model_identity("model"), resume.fingerprint(Path("model"))
    write({"model/keep.txt": "", "model/optimizer.safetensors": "1"})
    assert hashes.model_identity("model") == first
    Path("model/optimizer.safetensors").unlink()
    with weights.open("r+b") as file:
        file.seek(100_000)
        file.write(b"1")
    second = hashes.model_identity("model")
    assert resume.fingerprint(Path("model")) == sampled and second != first
    write({"model/tokenizer.json": "[]"})
    assert hashes.model_identity("model") != second


def test_a_hub_models_revision_counts_and_the_earlier_one_resumes(letters, tiny, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(Path("hub").absolute()))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def publish(revision):
        write({"hub/models--my--tiny/refs/main": revision})
        return shutil.copytree(tiny, f"hub/models--my--tiny/snapshots/{revision}")

    settings = letters | {"model": "my/tiny", "limit": 1, "out": "run"}
    snapshot = publish("a" * 40)
    first = forkgym.evaluate(**settings)
    publish("b" * 40)
    with pytest.raises(UsageError, match=f"snapshots/{'a' * 40}"):
        forkgym.evaluate(**settings)
    assert forkgym.evaluate(**settings | {"model": snapshot}) == first


def test_a_mended_grader_keeps_the_steps_but_chooses_best_anew(letters):
    write({"quiz.py": FROM_GRADING, "grading.py": grading(9)})
    settings = letters | {"env": "quiz.py:Quiz", "tasks_per_step": 1, "out": "run"}
    settings |= {"keep_checkpoints": 1, "validation": {"tasks": 1}}
    forkgym.train(**settings, steps=1)
    write({"grading.py": grading(1)})
    forkgym.train(**settings, steps=2)
    summary = forkgym.train(**settings, steps=3)
    assert [row["mean_reward"] for row in rows("run/metrics.jsonl")] == [9, 1, 1]
    assert (summary["eval_best"]["mean_reward"], summary["eval_before"]["step"]) == (1, 1)
    assert [row["step"] for row in rows("run/validation.jsonl")] == [1, 2, 3]
    assert [row["mean_reward"] for row in rows("run/earlier-1/validation.jsonl")] == [9, 9]
    assert checkpoints.steps(Path("run")) == [1, 3]
    assert json.loads(Path("run/checkpoints/best/state.json").read_text())["step"] == 3
    (group,) = forkgym.compare("run", metric="train/mean_reward", quiet=True)["groups"]
    assert [point["mean"] for point in group["points"]] == [1, 1]


def test_a_finished_run_is_not_shown_as_that_of_an_edited_loss(letters, caplog):
    loss = "def loss(batch):\n    return -(batch.advantages * batch.logprobs).mean()"
    write({"mine.py": loss})
    settings = letters | {"loss": "mine.py:loss", "tasks_per_step": 1, "validation": {"tasks": 0}}
    forkgym.train(**settings, steps=1, out="run")
    write({"mine.py": loss.replace("mean", "sum")})
    with pytest.raises(UsageError, match=r"algorithm's code differs \(mine\.py\)"):
        forkgym.train(**settings, steps=1, out="run")
    forkgym.train(**settings, steps=1, out="other")
    assert len(forkgym.compare("run", "other", quiet=True)["groups"]) == 2
    assert forkgym.train(**settings, steps=2, out="run")["steps"] == 2
    assert "keeps its 1 steps, although the algorithm's code" in caplog.text


TOLERANT = """
import forkgym

SLACK = 0
CALLS = 0

class Quiz(forkgym.Env):
    tolerance = 0

    def start(self, task):
        global CALLS
        CALLS += 1
        return "?"

    def score(self, answer):
        return float(self.tolerance + SLACK)
"""


@pytest.mark.parametrize("name", ["SLACK", "tolerance"])
def test_a_constant_that_is_set_from_outside_is_noticed(name):
    Path("tolerant.py").write_text(TOLERANT)
    kind = load_object("tolerant.py:Quiz")
    settings = {"env": kind, "model": "oracle", "limit": 1, "out": "run", "quiet": True}
    kind.oracle = staticmethod(lambda *_: "1")
    assert forkgym.evaluate(**settings) == forkgym.evaluate(**settings)
    setattr(sys.modules[kind.__module__] if name == "SLACK" else kind, name, 1)
    with pytest.raises(UsageError, match="the environment's code differs"):
        forkgym.evaluate(**settings)


@pytest.mark.parametrize(
    ("key", "is_watched"), [("gold", True), ("expected_outputs", True), ("transcript_dir", False)]
)
def test_a_folder_is_watched_unless_it_is_named_like_an_output(key, is_watched):
    Path("gold").mkdir()
    config = EvalConfig(env="x", model="oracle", env_args={key: "gold"})
    assert ("files" in sources.describe(config, [], {})) == is_watched
