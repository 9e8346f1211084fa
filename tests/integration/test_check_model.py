"""`forkgym check --model`, on folders that have no weights."""

from pathlib import Path

import pytest

import forkgym
from forkgym import UsageError
from tests.support import kit
from tests.support.families import save_family
from tests.support.templates import TRL_FOLDER


def findings(family, template):
    tokenizer = kit.tokenizer((TRL_FOLDER / f"{template}.jinja").read_text())
    Path(save_family("model", family, tokenizer), "model.safetensors").unlink()
    report = forkgym.check(model="model", quiet=True)
    return report.passed, {each.check: (each.status, each.text) for each in report.findings}


def test_it_names_the_syntax_the_markers_the_ends_and_what_packs():
    passed, found = findings("gpt_oss", "gptoss")
    assert passed
    assert "one to a reply: harmony" in found["calls"][1]
    assert "analysis" in found["reasoning"][1]
    assert all(end in found["turns"][1] for end in ("<|call|>", "<|return|>"))
    assert found["packing"][0] == "note"


def test_a_template_whose_calls_are_refused_fails_with_the_reason():
    passed, found = findings("gemma4", "diffusion_gemma")
    assert not passed
    assert found["calls"][0] == "failed" and "chat.syntax" in found["calls"][1]
    assert "as a text model" in found["training"][1]
    assert found["packing"][0] == "ok"
    assert forkgym.check(model="model", chat={"syntax": "python"}, quiet=True).passed


@pytest.mark.parametrize(
    ("given", "cause"),
    [({}, "or give --model"), ({"model": "m", "data": [{}]}, "need an environment")],
)
def test_it_needs_something_to_check(given, cause):
    with pytest.raises(UsageError, match=cause):
        forkgym.check(**given)
