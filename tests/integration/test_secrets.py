"""No key is stored, shown or exported, and a run whose key was left out can still be used."""

import json
import shutil
import sys
import tomllib
from pathlib import Path

import openai
import pytest
import tomli_w

import forkgym
from forkgym import ForkgymError, UsageError
from forkgym.core import redaction
from forkgym.harness.viewer.report import write_report
from tests.support.envs import Letters
from tests.support.faulty_server import chat, serve

KEY, ROTATED = "first-1a2b3c4d5e6f", "second-6f5e4d3c2b1a"


class Keyed(Letters):
    given = frozenset()

    def __init__(self, service):
        Keyed.given |= {service["api_key"]}


class Leaky(forkgym.ToolEnv):
    """Ask."""

    def __init__(self, api_key, fails=False):
        if fails:
            raise ValueError(f"{api_key} is refused")
        self.api_key = api_key

    def load_tasks(self):
        return [{"id": "graded"}, {"id": "ungraded"}]

    def start(self, task):
        self.is_graded = task.id == "graded"
        return "Go"

    @forkgym.tool
    def crash(self) -> str:
        """Crash."""
        raise OSError(f"401 for {self.api_key}")

    @forkgym.tool
    def complain(self) -> str:
        """Complain."""
        return f"Bad key {self.api_key}"

    def score(self, answer):
        if not self.is_graded:
            raise forkgym.EnvError(f"The grader refused {self.api_key}")
        return 1


def script(task, messages):
    return ("crash()", "complain()", "Done")[sum(m.role == "assistant" for m in messages)]


@pytest.fixture(autouse=True)
def _knows_no_secret(monkeypatch):
    monkeypatch.setattr(redaction, "_known", set())


def files_with_a_key(*paths):
    files = [file for path in map(Path, paths) for file in (path, *path.rglob("*"))]
    contents = {file: file.read_bytes() for file in files if file.is_file()}
    assert contents
    return [f for f, held in contents.items() if KEY.encode() in held or ROTATED.encode() in held]


def with_key(key):
    return {"env_args": {"service": {"api_key": key}}, "quiet": True}


def test_a_trained_run_holds_no_key_and_asks_for_it(letters):
    settings = letters | {"env": Keyed, "tasks_per_step": 1, "growth": {"episodes": 2}}
    settings |= {"validation": {"tasks": 2}, "out": "run"}
    for steps, key in ((1, KEY), (2, ROTATED)):
        service = {"api_key": key, "region": "eu"}
        forkgym.train(**settings, env_args={"service": service}, steps=steps)
    forkgym.export("run", "model", "served", quiet=True)
    write_report("run", "report.html", 10)
    assert files_with_a_key("run", "served", "report.html") == []

    for use in (
        lambda: forkgym.evaluate(model="run"),
        lambda: forkgym.evaluate(env=Keyed, model="served"),
        lambda: forkgym.train("run/config.toml", env=Keyed),
    ):
        with pytest.raises(UsageError, match=r"Give --set env_args\.service\.api_key=VALUE\."):
            use()
    # A key is no reason to leave the run's held-out tasks for others.
    assert forkgym.evaluate(model="run", **with_key(KEY))["tasks"] == 2
    assert forkgym.evaluate(env=Keyed, model="served", limit=1, **with_key(KEY))["tasks"] == 1
    assert Keyed.given == {KEY, ROTATED}

    # As an earlier version stored it.
    config = tomllib.loads((file := Path("run/config.toml")).read_text())
    config["env_args"]["service"]["api_key"] = KEY
    file.write_text(tomli_w.dumps(config))
    forkgym.export("run", "model", "earlier", quiet=True)
    forkgym.train(**settings, env_args={"service": service}, steps=2)
    assert files_with_a_key("run", "earlier") == []


def test_a_key_in_an_exception_or_a_result_reaches_neither_the_model_nor_the_trees(caplog):
    redaction._warn_once.cache_clear()
    summary = forkgym.evaluate(env=Leaky, env_args={"api_key": KEY}, model=script, out="run")
    graded, _ = forkgym.read_trees("run")
    crashed, complained, _ = graded.episodes()[0].turns
    assert crashed.observation[0].content.endswith("401 for <secret>")
    assert complained.observation[0].content == "Bad key <secret>"
    assert summary["first_error"].endswith("The grader refused <secret>")
    assert files_with_a_key("run") == [] and "held one of your keys" in caplog.text


def test_a_command_without_a_run_masks_its_errors_too():
    with pytest.raises(UsageError, match="<secret> is refused"):
        forkgym.export(Leaky, "tasks", "tasks.jsonl", env_args={"api_key": KEY, "fails": True})


def test_an_earlier_run_is_viewed_exported_and_compared_without_its_key():
    forkgym.evaluate(env=Leaky, env_args={"api_key": KEY}, model=script, out="run", quiet=True)
    shutil.copytree("run", "earlier")
    for name in ("config.toml", "trees.jsonl", "summary.json"):
        file = Path("earlier", name)
        file.write_text(file.read_text().replace("<secret>", KEY))
    Path("earlier/scores.jsonl").unlink()  # its offsets have moved
    redaction._known.clear()
    write_report("earlier", "report.html", 10)
    redaction._known.clear()
    forkgym.export("earlier", "messages", "rows.jsonl", quiet=True)
    shutil.copy("run/scores.jsonl", "earlier")
    forkgym.compare("run", "earlier", out="compared.json", quiet=True)
    assert files_with_a_key("report.html", "rows.jsonl", "compared.json") == []
    assert "Bad key <secret>" in Path("rows.jsonl").read_text()


def test_an_agents_command_and_its_tools_results_are_stored_without_keys(monkeypatch):
    def agent(task, base_url):
        call = {"id": "1", "type": "function", "function": {"name": "find", "arguments": "{}"}}
        messages = [
            {"role": "user", "content": "Go"},
            {"role": "assistant", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": f"Bad key {KEY}"},
        ]
        with openai.OpenAI(base_url=base_url, api_key="none") as client:
            client.chat.completions.create(model="m", messages=messages)
        return 1

    monkeypatch.setenv("SEARCH_API_KEY", KEY)
    command = [sys.executable, "-c", "import sys; sys.exit(sys.argv[2])", "--token", ROTATED]
    sent = []
    with serve(lambda path, body: sent.append(body) or chat("Done")) as url:
        settings = {"data": [{"id": 0}], "model": "m", "base_url": url, "quiet": True}
        assert forkgym.evaluate(agent=agent, out="function", **settings)["mean_reward"] == 1
        with pytest.raises(ForkgymError, match="status 1: <secret>"):
            forkgym.evaluate(agent=command, out="command", **settings)
    assert "Bad key <secret>" in json.dumps(sent)
    assert files_with_a_key("function", "command") == []
