"""Whole runs with each family's real architecture: training, resuming and exporting."""

import pytest
import torch
from safetensors.torch import load_file

import forkgym
from forkgym.engine import adapters
from forkgym.engine.settings import Compute
from forkgym.engine.weights import load_model
from forkgym.envs import read_tasks
from tests.support import kit
from tests.support.families import FAMILIES, MULTIMODAL, save_family
from tests.support.templates import OWN_FOLDER, TRL_FOLDER

LAST_ADAPTER = "checkpoints/last/adapter_model.safetensors"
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


def test_a_run_that_has_trained_its_experts_resumes_with_them(letters, monkeypatch):
    settings = letters | {"model": save_family("model", "qwen3_moe"), "algo": "grpo"}
    settings |= {"tasks_per_step": 2, "validation": {"tasks": 0}}
    with monkeypatch.context() as patch:  # the first release adapted every linear layer
        patch.setattr(adapters, "_default_targets", lambda *_: ["q_proj", "down_proj"])
        forkgym.train(**settings, out="whole", steps=2)
        forkgym.train(**settings, out="parts", steps=1)
    forkgym.train(**settings, out="parts", steps=2)
    assert any("experts" in name for name in load_file(f"parts/{LAST_ADAPTER}"))
    torch.testing.assert_close(
        load_file(f"parts/{LAST_ADAPTER}"), load_file(f"whole/{LAST_ADAPTER}")
    )


TEMPLATES = {
    "qwen3": "qwen3",
    "qwen3_5": "qwen3_5_think",
    "llama": "llama3_2",
    "gemma3": "gemma3",
    "gemma4": "gemma4",
    "mistral3": "mistral_medium_3_5",
    "glm4_moe": "glm4moe",
    "deepseek_v3": "deepseekv3_v5",
    "gpt_oss": "gptoss",
    "kimi": "named-by-id",
}


def with_its_template(family):
    name = f"{TEMPLATES[family]}.jinja"
    if family == "kimi":  # which has DeepSeek's architecture
        return save_family("model", "deepseek_v3", kit.tokenizer((OWN_FOLDER / name).read_text()))
    return save_family("model", family, kit.tokenizer((TRL_FOLDER / name).read_text()))


class Echo(forkgym.ToolEnv):
    """Fetch the word."""

    def load_tasks(self):
        return [{"number": number} for number in range(4)]

    def start(self, task):
        return f"What is word {task['number']}?"

    @forkgym.tool
    def fetch(self, number: int) -> str:
        """Fetch a word."""
        return "sun"

    def respond(self, message):
        self.reward(sum(map(ord, message.reasoning + message.content)) % 7)
        return "Go on."


@pytest.mark.parametrize("family", kit.routinely([*TEMPLATES], "gpt_oss"))
def test_a_family_learns_with_its_real_template(family):
    settings = {"env": Echo, "model": with_its_template(family), "steps": 1, "tasks_per_step": 1}
    settings |= {"max_turns": 2, "validation": {"tasks": 0}, "quiet": True}
    # A random model seldom ends its turn, so any letter of these does.
    sampling = {"max_tokens": 200, "stop": [*"abcdefghijklmnop"]}
    forkgym.train(**settings, out="rl", algo="grpo", growth={"episodes": 4}, sampling=sampling)
    (row,) = read_tasks("rl/metrics.jsonl")
    assert row["grad_norm"] > 0 and row["logprob_gap_max"] < 1e-3
    assert forkgym.check(model="model", quiet=True).passed
