"""Against a real vLLM server with SmolLM2. Set FORKGYM_VLLM_URL to use one that is running."""

import os
import signal
import socket
import subprocess
import time
import urllib.request

import pytest

import forkgym
from forkgym import UsageError
from forkgym.algos.parts import PARTS
from forkgym.core import Path
from forkgym.envs import read_tasks
from tests.support import kit

pytestmark = [pytest.mark.vllm, pytest.mark.timeout(1200)]
GIGPO = kit.ROOT / "examples/gigpo.toml"


@pytest.fixture(autouse=True)
def _float32_on_any_cpu(monkeypatch):
    """As the server is, so that log-probabilities can be compared closely."""
    monkeypatch.setattr("forkgym.engine.precision.cpu_multiplies_bfloat16", lambda: False)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    if running := os.environ.get("FORKGYM_VLLM_URL"):
        yield running
        return
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    log = tmp_path_factory.mktemp("vllm") / "log"
    command = [kit.ROOT / "examples/serve_vllm_cpu.sh", kit.SMOL, str(port)]
    command += ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    with log.open("w") as file:
        server = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        while not alive(f"http://127.0.0.1:{port}/health"):
            assert server.poll() is None, log.read_text()[-4000:]
            time.sleep(1)
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGKILL)
        server.wait()


def alive(url):
    try:
        with urllib.request.urlopen(url, timeout=5):
            return True
    except OSError:
        return False


def evaluate(**settings):
    summary = forkgym.evaluate(GIGPO, **{"limit": 4, "quiet": True} | settings)
    assert summary["errors"] == 0
    return [turn for tree in forkgym.read_trees(summary["out"]) for turn in tree.turns()]


def test_training_agrees_with_the_server_and_resumes_and_its_result_is_served(url):
    settings = {"base_url": url, "sampling": {"temperature": 0.8}, "tasks_per_step": 3}
    settings |= {"validation": {"tasks": 4}, "out": "run", "quiet": True}
    forkgym.train(GIGPO, steps=1, **settings)
    summary = forkgym.train(GIGPO, steps=3, **settings)
    updates = [row for row in read_tasks("run/metrics.jsonl") if row["trained_tokens"]]
    assert len(updates) == summary["updates"] >= 2
    assert all(row["logprob_gap_max"] < 1e-3 and not row["missing_logprobs"] for row in updates)

    greedy = {"model": "run", "sampling": {"temperature": 0}}
    served, local = evaluate(backend="vllm", base_url=url, **greedy), evaluate(**greedy)
    for theirs, ours in zip(served, local, strict=True):
        assert theirs.action_ids == ours.action_ids
        assert theirs.logprobs == pytest.approx(ours.logprobs, abs=1e-3)
    with urllib.request.urlopen(f"{url}/models") as listing:
        assert b"forkgym-" not in listing.read()


@pytest.mark.parametrize("sampling", [{"top_logprobs": 3}, {"stop": ['="']}, {"max_tokens": 3}])
def test_both_samplers_end_a_turn_alike(url, sampling):
    settings = {"sampling": {"temperature": 0} | sampling, "max_turns": 1}
    served, local = evaluate(backend="vllm", base_url=url, **settings), evaluate(**settings)
    for theirs, ours in zip(served, local, strict=True):
        assert (theirs.action_ids, theirs.message, theirs.reason) == (
            ours.action_ids,
            ours.message,
            ours.reason,
        )
        for a, b in zip(theirs.top_logprobs, ours.top_logprobs, strict=True):
            assert dict(a) == pytest.approx(dict(b), abs=1e-3)


def test_the_chat_endpoint_with_text_calls_plays_as_the_token_backend_does(url):
    greedy = {"sampling": {"temperature": 0}, "base_url": url}
    chat, tokens = evaluate(chat={"syntax": "python"}, **greedy), evaluate(backend="vllm", **greedy)
    assert [turn.message for turn in chat] == [turn.message for turn in tokens]
    assert any(turn.message.tool_calls for turn in chat)


def test_the_chat_endpoint_accepts_native_calls(url):
    assert all(turn.sampled_tokens and not turn.action_ids for turn in evaluate(base_url=url))


@pytest.mark.parametrize("backend", ["vllm", "openai"])
def test_the_servers_context_limit(url, backend):
    settings = {"backend": backend, "base_url": url, "chat": {"syntax": "python"}, "max_turns": 1}
    task = {"question": "Find the manager of Kim.", "answer": "x", "facts": {}, "lookups": []}
    (turn,) = evaluate(data=[task], sampling={"max_tokens": 1000, "temperature": 0}, **settings)
    assert turn.message.tool_calls
    with pytest.raises(UsageError, match="No task's prompt fits"):
        evaluate(data=[task | {"question": "word " * 2000}], **settings)


def test_a_model_that_the_server_lacks(url):
    with pytest.raises(UsageError, match="has no model 'other'"):
        evaluate(base_url=url, model="other")


def test_the_default_recipe_searches_on_the_server_without_a_guide(url):
    settings = {"algo": "auto", "guide": {"source": "none"}, "validation": {"tasks": 0}}
    # A plan is not sampled, and so has no log-probabilities to compare.
    growth = {"search": {"most_draws": 4}, "planner": False}
    settings |= {"growth": growth, "steps": 2, "tasks_per_step": 3}
    quickstart = kit.ROOT / "examples/quickstart.toml"
    forkgym.train(quickstart, base_url=url, out="run", quiet=True, **settings)
    rows = read_tasks("run/metrics.jsonl")
    assert all(row["errors"] == 0 for row in rows) and any(row["forks"] for row in rows)
    gaps = [row["logprob_gap_max"] for row in rows if "logprob_gap_max" in row]
    assert gaps and max(gaps) < 1e-3


@pytest.mark.parametrize(
    "growth",
    sorted(
        {*PARTS["growth"]} - {"auto", "flat", "graft", "every_turn", "demonstrated", "labelled"}
    ),
)
def test_each_growth_rule_samples_what_the_learner_expects(url, growth):
    small = {
        "dynamic": {"episodes": 3, "rounds": 2},
        "open": {"chains": 4},
        "search": {"least_draws": 3, "most_draws": 3},
        "go_explore": {"episodes": 2},
        "best_first": {"width": 2, "expansions": 2},
        "soup": {"episodes": 2, "mixed": 1},
        "deepsearch_buffer": {"width": 2, "leaves": 2},
        "jump_start": {"episodes": 2},
        "lte": {"episodes": 2},
        "ampo": {"episodes": 2},
        "synplan": {"tries": 2},
        "nudge": {"episodes_per_hint": 2},
        "rgr": {"episodes": 2},
        "mintrl": {"episodes": 1, "reviewed": 2},
        "tree": {},
        "treerl": {"chains": 1},
        "arpo": {"episodes": 4, "chains": 2},
        "trace": {"episodes": 2, "continuations": 2},
        "murphy": {"width": 2},
        "t2po": {"episodes": 2},
        "r3l": {"attempts": 2, "reflection_tokens": 8},
        "rose": {"episodes": 3, "restart": 0},
        "fr3e": {"chains": 1, "points": 2, "width": 2},
        "cure": {"chains": 2, "width": 2},
        "deepsearch": {"width": 2, "leaves": 2},
        "conditioned": {"episodes": 3},
    }[growth]

    def everything(trees):  # so that every token is compared, whatever the rewards
        episodes = [episode for tree in trees for episode in tree.episodes()]
        return [Path.per_episode(episode, 1.0) for episode in episodes]

    forkgym.train(
        kit.ROOT / "examples/directory_hard.toml",
        base_url=url,
        growth={"name": growth, **small},
        credit=everything,
        steps=1,
        tasks_per_step=1,
        validation={"tasks": 0},
        out="run",
        quiet=True,
    )
    (row,) = read_tasks("run/metrics.jsonl")
    assert row["errors"] == 0 and row["logprob_gap_max"] < 1e-3
    assert row["forks"] or growth not in ("treerl", "rose", "fr3e", "cure", "deepsearch")


@pytest.mark.parametrize(
    "settings",
    [
        {"algo": "steppo", "tasks_per_step": 6},
        {
            "algo": "archer-critic",
            "credit": {"warmup_steps": 0, "critic_steps": 1, "critic_batch": 2, "actor_batch": 3},
        },
    ],
    ids=lambda settings: settings["algo"],
)
def test_a_critics_adapter_stays_out_of_the_server(url, settings):
    usual = {"steps": 2, "tasks_per_step": 2, "validation": {"tasks": 0}, "quiet": True}
    forkgym.train(
        kit.ROOT / "examples/directory_hard.toml", base_url=url, out="run", **usual | settings
    )
    for row in read_tasks("run/metrics.jsonl"):
        assert row["critic_grad_norm"] > 0 and row["grad_norm"] > 0
        assert row["logprob_gap_max"] < 1e-3
