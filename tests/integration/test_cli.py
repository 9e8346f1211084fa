"""The command line, in real processes."""

import json
import os
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
import tomli_w

import forkgym
from tests.support import kit
from tests.support.stored_runs import assert_same_run, rows

DIRECTORY = ("--env", "forkgym/Directory-v0")


def assert_refused(result, cause):
    assert result.returncode == 2, result.stderr
    assert cause in result.stderr and len(result.stderr.splitlines()) == 1, result.stderr


def test_eval_writes_a_run_folder():
    result = kit.cli(
        "eval", *DIRECTORY, "--model", "oracle", "--limit", 5, "--samples", 2, "--out", "o"
    )
    assert result.returncode == 0 and "success 1.00" in result.stdout
    summary = json.loads(Path("o/summary.json").read_text())
    counts = {"tasks": 5, "episodes": 10, "errors": 0, "truncated": 0, "success_rate": 1}
    assert counts.items() <= summary.items()
    assert [tree.task.id for tree in forkgym.read_trees("o")] == [f"test-{n}" for n in range(5)]


def test_list_and_play():
    assert {"forkgym/Directory-v0", "gigpo", "tree"} <= set(kit.cli("list").stdout.split())
    typed = 'echo("[bold]\\u001b[2J")\nadd(amount=1)\\\nadd(amount=2)\n3\n'
    Path("t.jsonl").write_text("{}")
    shown = kit.cli("play", "--env", f"{kit.ENVS}:Counter", "--data", "t.jsonl", input=typed).stdout
    assert "tool: [bold]\\u001b[2J" in shown and "Success. Total reward: 1.5" in shown


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["eval", "--env", "Directory-v0", "--model", "oracle"], "mean 'forkgym/Directory-v0'"),
        (["eval", "--env", "none.py:Env", "--model", "oracle"], "none.py"),
        (["eval", *DIRECTORY], "--model"),
        (["eval", *DIRECTORY, "--model", "oracle", "--data", "broken"], "broken, line 2"),
        (["train", "broken"], "not valid TOML"),
        (
            ["train", *DIRECTORY, "--model", "no/such-model"],
            "Cannot load the model 'no/such-model'",
        ),
    ],
)
def test_bad_input_gets_one_line_and_leaves_no_run(arguments, cause):
    Path("broken").write_text('{"a": 1}\n{"a"')
    assert_refused(kit.cli(*arguments, env=os.environ | {"HF_HUB_OFFLINE": "1"}), cause)
    assert not list(Path().glob("runs/*"))


def test_a_dead_server():
    with socket.socket() as bound:  # ours, and not listening
        bound.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{bound.getsockname()[1]}/v1"
        result = kit.cli("eval", *DIRECTORY, "--model", "m", "--base-url", url)
    assert_refused(result, f"Cannot reach a server at {url}")


@pytest.mark.long
def test_a_prompt_over_the_context_can_be_mended_in_the_same_folder(letters):
    arguments = ("--env", letters["env"], "--model", letters["model"], "--out", "run")
    assert_refused(kit.cli("train", *arguments, "--set", "max_context=9"), "the context holds 9")
    assert forkgym.train(**letters, steps=1, out="run")["steps"] == 1


def test_when_every_episode_fails_the_status_is_1():
    Path("t.jsonl").write_text('{"wrong": "field"}')
    result = kit.cli("eval", *DIRECTORY, "--model", "oracle", "--data", "t.jsonl")
    assert result.returncode == 1 and "KeyError: 'question'" in result.stderr
    assert "Traceback" not in result.stderr


@pytest.mark.long
def test_ctrl_c_and_kill_lose_nothing_that_was_saved(letters):
    del letters["quiet"]
    Path("c.toml").write_text(tomli_w.dumps(letters | {"growth": "tree", "checkpoint_every": 2}))

    def interrupt(sign, after):
        process = subprocess.Popen(
            kit.command("train", "c.toml", "--steps", 10**6, "--out", "run"),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            # A shell's background jobs inherit an ignored SIGINT.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        try:
            steps = (line for line in process.stdout if line.startswith("step"))
            for _ in range(after):
                next(steps)
            time.sleep(0.01 * after)
            process.send_signal(sign)
            return process.communicate(timeout=60)[0], process.returncode
        finally:
            process.kill()

    output, status = interrupt(signal.SIGINT, 3)
    assert status == 1 and "Traceback" not in output and "To resume" in output
    saved = json.loads(Path("run/checkpoints/last/state.json").read_text())["step"]
    assert saved == len(rows("run/metrics.jsonl")) >= 3
    interrupt(signal.SIGKILL, 3)
    steps = Path("run/metrics.jsonl").read_text().count("\n") + 2
    for out in ("run", "whole"):
        forkgym.train("c.toml", steps=steps, out=out, quiet=True)
    assert_same_run("whole", "run")


def test_a_flag_unsets_a_key_and_the_oracle_needs_no_server():
    lines = ['env = "forkgym/Directory-v0"', "limit = 3", 'base_url = "http://127.0.0.1:9/v1"']
    Path("eval.toml").write_text("\n".join([*lines, "env_args.test_tasks = 5"]))
    done = kit.cli("eval", "eval.toml", "--model", "oracle", "--set", "limit=<none>")
    assert "success 1.00" in done.stdout and "episodes 5" in done.stdout
