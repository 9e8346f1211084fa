"""A release's programs and stored runs keep working. A changed pin needs an upgrade step."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import forkgym
from forkgym.core import tree_format
from forkgym.harness.viewer.report import write_report
from tests import promised
from tests.support.ranks import assert_same


@pytest.mark.parametrize("describe", promised.DESCRIPTIONS)
def test_what_was_promised_holds_and_what_is_new_is_pinned(describe):
    pinned, now = promised.pinned(describe), set(describe())
    assert not pinned - now, "This breaks programs written against a release."
    assert not now - pinned, "To promise these for good, run: python -m tests.promised"


@pytest.fixture(params=sorted(promised.HOME.glob("format-*")), ids=lambda path: path.name)
def stored(request, tmp_path):
    """A training run of two steps, its evaluation, and its model, which were made in /ROOT."""
    shutil.copytree(request.param, tmp_path, symlinks=True, dirs_exist_ok=True)
    for file in (*tmp_path.rglob("*.toml"), *tmp_path.rglob("*.json")):
        file.write_text(file.read_text().replace("/ROOT", str(tmp_path)))


@pytest.mark.parametrize("run", ["train", "eval"])
def test_stored_trees_open_whole(stored, run):
    lines = Path(run, "trees.jsonl").read_text().splitlines()
    trees = [json.loads(tree_format.dumps(tree)) for tree in forkgym.read_trees(run)]
    assert trees == [*map(json.loads, lines)] != []
    write_report(run, "report.html", 10)
    assert "Again" in Path("report.html").read_text()


def test_a_stored_evaluation_has_its_summary_and_its_checkpoint_repeats_it(stored):
    before = json.loads(Path("eval/summary.json").read_text())
    after = forkgym.evaluate("eval/config.toml", out="eval", quiet=True)
    assert before.pop("estimates").items() <= after["estimates"].items()
    assert before.items() <= after.items()
    forkgym.evaluate("eval/config.toml", out="again", quiet=True)
    old, new = (
        [t for tree in forkgym.read_trees(r) for t in tree.turns()] for r in ("eval", "again")
    )
    assert [turn.action_ids for turn in new] == [turn.action_ids for turn in old]
    assert [t.logprobs[0] for t in new] == pytest.approx([t.logprobs[0] for t in old], abs=1e-4)
    forkgym.compare("eval", "again", quiet=True)


def test_a_stored_training_run_resumes_and_exports(stored):
    before = json.loads(Path("train/summary.json").read_text())
    after = forkgym.train("train/config.toml", steps=3, out="train", quiet=True)
    assert before.keys() <= after.keys() and after["eval_before"] == before["eval_before"]
    assert (before["updates"], after["updates"]) == (2, 3)
    forkgym.export("train", "model", "served", quiet=True)
    assert forkgym.evaluate(env="env.py:Ascii", model="served", limit=1, quiet=True)["errors"] == 0


@pytest.mark.slow
def test_a_stored_training_run_resumes_under_fsdp_as_in_one_process(stored):
    shutil.copytree("train", "sharded", symlinks=True)
    script = "import forkgym\nforkgym.train('train/config.toml', steps=5, out=%r, compute=%r)"
    Path("resume.py").write_text(script % ("sharded", {"parallel": "fsdp"}))
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]
    subprocess.run([sys.executable, *launcher, "--nproc-per-node=2", "resume.py"], check=True)
    assert forkgym.train("train/config.toml", steps=5, out="train", quiet=True)["updates"] > 2
    assert_same(Path("train"), Path("sharded"))


@pytest.mark.parametrize("key", ["learner.weight_decay", "growth.keep", "staleness"])
def test_a_setting_that_is_newer_than_a_run_counts_as_its_default(stored, key):
    file, (*section, name) = Path("train/config.toml"), key.split(".")
    file.write_text(re.sub(rf"(?m)^{name} = .*\n", "", file.read_text(), count=1))
    changed = {section[0]: {name: 1}} if section else {name: 1}
    with pytest.raises(forkgym.UsageError, match=f"{key} was 0"):
        forkgym.train(file, steps=3, out="train", quiet=True, **changed)
    assert forkgym.train(file, steps=3, out="train", quiet=True)["steps"] == 3
