"""A call syntax that a user has written, through training, export and a chat endpoint."""

import json
import shutil
from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from tests.support import kit
from tests.support.faulty_server import chat, serve
from tests.support.toy import Agree

SYNTAX = f"{kit.ROOT}/examples/own_syntax.py:ActionLines"
CALL = 'ACTION read_skill {"name": "a"}'


class Reads(Agree):
    """Read, then agree."""

    @staticmethod
    def oracle(task, messages):
        return "yes." if messages[-1].role == "tool" else kit.call("read_skill", {"name": "a"})


def test_an_endpoint_is_prompted_for_it_and_its_calls_are_run():
    def answer(path, body):
        assert "To use one, write: ACTION" in body["messages"][0]["content"]
        return chat("yes." if len(body["messages"]) > 2 else CALL)

    with serve(answer) as url:
        settings = {"chat": {"syntax": SYNTAX}, "limit": 2, "out": "run", "quiet": True}
        summary = forkgym.evaluate(env=Agree, model="m", base_url=url, **settings)
    assert (summary["success_rate"], summary["tool_calls"]) == (1, 2)
    forkgym.export("run", "sft", "rows.jsonl", quiet=True)
    assert json.dumps(CALL) in Path("rows.jsonl").read_text()


@pytest.fixture
def taught(tiny):
    shutil.copy(SYNTAX.rpartition(":")[0], "syntax.py")
    small = {"steps": 1, "tasks_per_step": 1, "validation": {"tasks": 0}, "quiet": True}
    small["sampling"] = {"max_tokens": 1}
    forkgym.sft(env=Reads, model=tiny, chat={"syntax": "syntax.py:ActionLines"}, out="run", **small)


def test_it_is_taught_and_kept_but_never_imported_for_a_stranger(taught, monkeypatch, tmp_path):
    (tree,) = forkgym.read_trees("run")
    assert kit.tokenizer().decode(tree.roots[0].action_ids).startswith(CALL)
    forkgym.export("run", "model", "served", quiet=True)
    for model in ("run", "served"):
        forkgym.evaluate(env=Reads, model=model, split="train", limit=1, out=f"{model}-scores")
        (tree,) = forkgym.read_trees(f"{model}-scores")
        assert "ACTION name" in kit.tokenizer().decode(tree.roots[0].context_ids)

    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "another user"))
    Path("syntax.py").write_text("open('ran', 'w')")
    for model in ("run", "served"):
        with pytest.raises(UsageError, match=r"chat\.syntax = .* could run code"):
            forkgym.evaluate(env="forkgym/Directory-v0", model=model, limit=1, quiet=True)
    for format in ("model", "sft"):
        with pytest.raises(UsageError, match="would run code"):
            forkgym.export("run", format, "again", quiet=True)
    assert not Path("ran").exists()


def test_trust_holds_for_one_command(taught, monkeypatch, tmp_path):
    monkeypatch.setenv("FORKGYM_CACHE", str(tmp_path / "another user"))
    settings = {"env": "forkgym/Directory-v0", "model": "run", "limit": 1, "quiet": True}
    forkgym.evaluate(**settings, trust=True)
    with pytest.raises(UsageError, match="could run code"):
        forkgym.evaluate(**settings)
    with pytest.raises(UsageError, match="would run code"):
        forkgym.export("run", "sft", "rows.jsonl", quiet=True)
    forkgym.evaluate(**settings, chat={"syntax": "syntax.py:ActionLines"})
    forkgym.export("run", "model", "served", quiet=True)
    assert Path("served/agent.json").exists()


def test_two_syntaxes_can_be_compared_and_an_edited_one_does_not_resume(tiny):
    shutil.copy(SYNTAX.rpartition(":")[0], "syntax.py")
    settings = {"env": Agree, "model": tiny, "limit": 2, "sampling": {"max_tokens": 1}}
    own = settings | {"chat": {"syntax": "syntax.py:ActionLines"}, "out": "own"}
    forkgym.evaluate(**own)
    forkgym.evaluate(**settings, chat={"syntax": "python"}, out="python")
    assert forkgym.compare("python", "own")["comparisons"][0]["mean_reward"]["difference"] == 0
    Path("syntax.py").write_text(Path("syntax.py").read_text().replace("ACTION", "DO"))
    with pytest.raises(UsageError, match="the call syntax's file differs"):
        forkgym.evaluate(**own)


@pytest.mark.parametrize(
    ("syntax", "message"),
    [("hermez", "Give auto, hermes"), ("collections:Counter", "must have a `name`")],
)
def test_what_is_no_syntax_is_refused(tiny, syntax, message):
    with pytest.raises(UsageError, match=message):
        forkgym.evaluate(env=Agree, model=tiny, chat={"syntax": syntax}, limit=1, quiet=True)
