"""`WholeWeights` gives what `save_pretrained` writes."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from forkgym.engine import weights, whole_weights
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.whole_weights import WholeWeights
from tests.support.families import FAMILIES, save_family

_USUAL = ("qwen3_moe", "gemma3", "qwen3_5")  # experts, tied and with a tower, and a text part


def load(folder, lora_rank=0):
    return weights.load_model(str(folder), Compute(device="cpu"), Learning(lora_rank=lora_rank))


def stored(folder):
    return {k: v for file in Path(folder).glob("*.safetensors") for k, v in load_file(file).items()}


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=() if f in _USUAL else pytest.mark.slow) for f in FAMILIES]
)
@pytest.mark.parametrize("lora_rank", [0, 4])
def test_names_and_values_are_those_of_save_pretrained(family, lora_rank):
    model = load(save_family("model", family), lora_rank)
    model.save_pretrained("theirs")
    expected, whole = stored("theirs"), WholeWeights(model)
    found = [*whole.tensors()]
    assert len(found) == len(expected)
    torch.testing.assert_close(dict(found), expected, rtol=0, atol=0)
    halved = [(name, each.shape, each.dtype) for name, each in whole.tensors(torch.bfloat16)]
    assert whole.specs(torch.bfloat16) == halved

    whole.save(Path("ours"))
    torch.testing.assert_close(stored("ours"), expected, rtol=0, atol=0)
    assert {f.name for f in Path("ours").iterdir()} == {f.name for f in Path("theirs").iterdir()}
    for file in Path("theirs").glob("*.json"):
        assert json.loads(Path("ours", file.name).read_text()) == json.loads(file.read_text())


def test_a_large_model_is_saved_in_small_files_and_a_router_stays_exact(monkeypatch):
    monkeypatch.setattr(whole_weights, "_FILE_BYTES", (1, 2**30))
    model = load(save_family("model", "deepseek_v3"))
    model.model.layers[1].mlp.gate.e_score_correction_bias.fill_(1.001)
    WholeWeights(model).save(Path("halved"), torch.bfloat16)
    assert len([*Path("halved").glob("*.safetensors")]) > 8
    assert json.loads(Path("halved/config.json").read_text())["dtype"] == "bfloat16"
    expected = {
        name: each if ".mlp.gate." in name else each.bfloat16().float()
        for name, each in model.state_dict().items()
    }
    torch.testing.assert_close(load("halved").state_dict(), expected, rtol=0, atol=0)
