"""Runs that were stored when the default budgets were 256 tokens."""

from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from forkgym.harness import resolve
from tests.support.envs import Counter
from tests.support.faulty_server import chat, serve


def test_an_evaluation_resumes_with_the_budget_that_it_had():
    budgets, is_down = [], True

    def answer(path, body):
        budgets.append(body["max_tokens"])
        return (503, "down") if is_down and "second" in str(body) else chat("3")

    with serve(answer) as url:
        rows = [{"prompt": "first"}, {"prompt": "second"}]
        run = {"env": Counter, "data": rows, "model": "m", "base_url": url, "out": "run"}
        forkgym.evaluate(**run, sampling={"max_tokens": 256}, context={"summary_tokens": 256})
        is_down = False
        budgets.clear()
        assert forkgym.evaluate(**run)["errors"] == 0 and budgets == [256]
        with pytest.raises(UsageError, match="max_tokens was 256 and is 8192"):
            forkgym.evaluate(**run, sampling={"max_tokens": 8192})


def test_training_keeps_its_three_budgets():
    Path("run").mkdir()
    Path("run/config.toml").write_text("""
        sampling.max_tokens = 256
        context.summary_tokens = 256
        growth = { name = "r3l", reflection_tokens = 256 }
        record = { format = 1, kind = "train" }
    """)
    config, _ = resolve.train_config(None, {"env": "e", "model": "m", "algo": "r3l", "out": "run"})
    assert (config.sampling.max_tokens, config.context.summary_tokens) == (256, 256)
    assert config.growth == {"reflection_tokens": 256}
