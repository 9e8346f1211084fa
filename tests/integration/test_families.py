"""Whole runs with each family's real architecture: training, resuming and exporting."""

import pytest
import torch

import forkgym
from forkgym.engine.settings import Compute
from forkgym.engine.weights import load_model
from forkgym.envs import read_tasks
from tests.support import kit
from tests.support.families import FAMILIES, MULTIMODAL, save_family

CASES = [(family, 8) for family in FAMILIES] + [(family, 0) for family in MULTIMODAL]
ROUTINE = [("qwen3_5", 8), ("glm4_moe", 8), ("mistral3", 0)]


@pytest.mark.parametrize("case", kit.routinely(CASES, *ROUTINE), ids=str)
def test_a_run_resumes_and_its_export_acts_as_its_checkpoint(case, letters):
    family, rank = case
    settings = letters | {"model": save_family("model", family), "out": "run", "algo": "grpo"}
    settings |= {"learner": {"lora_rank": rank, "lr": 0.003}, "validation": {"tasks": 0}}
    for steps in (1, 2):
        forkgym.train(**settings, tasks_per_step=2, steps=steps)
    rows = read_tasks("run/metrics.jsonl")
    assert len(rows) == 2
    assert all(row["grad_norm"] > 0 and row["logprob_gap_max"] < 1e-3 for row in rows)

    forkgym.export("run", "model", "served", quiet=True)
    base, checkpoint, exported = (
        load_model(name, Compute(device="cpu")).eval()(torch.tensor([[5, 6, 7]])).logits
        for name in ("model", "run/checkpoints/last", "served")
    )
    assert (exported - checkpoint).abs().max() < 1e-4 < 1e-2 < (exported - base).abs().max()
