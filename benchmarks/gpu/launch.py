"""Run `forkgym train --gpus` on all cards: divided, shared, and then resumed on one card fewer.

A rehearsal lists two cards that are not there, and samples with the built-in sampler on the CPU.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import tomli_w
import torch

from benchmarks.gpu import learning
from benchmarks.gpu.report import Report, Row, require, skip
from benchmarks.random_models import make_model, make_tokenizer
from forkgym.envs import read_tasks
from forkgym.harness.backends.cards import visible_cards

_STEPS = 2
_MOST_GAP = 0.06
_MOST_LEFT_BYTES = 2**28
_LISTED_CARDS = "#!/bin/sh\necho '0, GPU-0, 81920, 81920'\necho '1, GPU-1, 81920, 81920'\n"


def run(device: str, report: Report) -> None:
    _write_run(device)
    if device == "cpu":
        _list_cards_that_are_not_there()
    cards = len(visible_cards())
    with report.case(checks="the launcher sees the cards that torch sees") as row:
        row["cards"] = cards
        require(device == "cpu" or cards == torch.cuda.device_count(), "It sees other cards.")
    with report.case(checks="all cards learn", gpus=cards) as row:
        _train(row, "local", cards, _STEPS, "--backend", "local")
    if device == "cpu":
        return
    if importlib.util.find_spec("vllm") is None:
        skip("vLLM is not installed beside forkgym.")
    with report.case(checks="divided", gpus=cards) as row:
        _train(row, "divided", cards, _STEPS, "--set", "staleness=1")
    with report.case(checks="shared", gpus=cards) as row:
        _train(row, "shared", cards, _STEPS)
    with report.case(checks="resumed", gpus=cards - 1) as row:
        _train(row, "shared", cards - 1, 2 * _STEPS)


def _write_run(device: str) -> None:
    make_model(learning.SHAPE, torch.device("cpu"), torch.bfloat16).save_pretrained("model")
    make_tokenizer(learning.TEMPLATE).save_pretrained("model")
    stop = [chr(code) for code in range(ord("a"), ord("e"))]
    settings = {
        "env": f"{learning.__file__}:Letters",
        "model": "model",
        "algo": "dr_grpo",
        "tasks_per_step": 8,
        "max_context": 256,
        "max_turns": 2,
        "sampling": {"max_tokens": 32, "stop": stop},
        "validation": {"tasks": 0},
        "compute": {"device": "cpu" if device == "cpu" else "auto"},
    }
    Path("run.toml").write_text(tomli_w.dumps(settings))


def _list_cards_that_are_not_there() -> None:
    program = Path("nvidia-smi").resolve()
    program.write_text(_LISTED_CARDS)
    program.chmod(0o755)
    os.environ["PATH"] = f"{program.parent}{os.pathsep}{os.environ['PATH']}"
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)


def _train(row: Row, out: str, gpus: int, steps: int, *flags: str) -> None:
    free = [card.free for card in visible_cards()]
    command = [sys.executable, "-m", "forkgym", "train", "run.toml", "--out", out]
    command += ["--gpus", str(gpus), "--steps", str(steps), *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    row["chosen"] = done.stdout.partition("Training ")[0]
    require(not done.returncode, done.stderr[-4000:])
    require("starts again" not in done.stderr, done.stderr[-4000:])

    metrics = read_tasks(f"{out}/metrics.jsonl")
    require([each["step"] for each in metrics] == [*range(1, steps + 1)], "Steps are missing.")
    require(not any(each["errors"] for each in metrics), "Some episodes ended in errors.")
    row["logprob_gap"] = max(each.get("logprob_gap", 0) for each in metrics)
    require(row["logprob_gap"] < _MOST_GAP, "The sampler and the learner disagree.")
    left = max(before - card.free for before, card in zip(free, visible_cards(), strict=True))
    require(left < _MOST_LEFT_BYTES, "Something still holds a card's memory.")
