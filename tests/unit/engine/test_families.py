"""Each family's real architecture, loaded from a folder as a run loads it."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from forkgym import UsageError
from forkgym.engine import weights
from forkgym.engine.critic import ValueLearner
from forkgym.engine.model_report import report_on
from forkgym.engine.network import Network
from forkgym.engine.settings import Compute, Learning
from forkgym.engine.trial_adapter import exaggerate_adapter
from tests.support import kit
from tests.support.families import FAMILIES, MULTIMODAL, save_family
from tests.support.gradients import assert_exact
from tests.unit.engine.test_sampler import PROMPTS, assert_scores_match, sample, sampler

UNPACKED = {"gpt_oss", "qwen3_5", "qwen3_5_moe"}


def load(folder, **learning):
    return weights.load_model(str(folder), Compute(device="cpu"), Learning(**learning)).eval()


def trained(folder, **learning):
    """The model with an adapter that matters, so that each of its weights has a gradient."""
    exaggerate_adapter(model := load(folder, **learning))
    return model


def logits(model):
    return model(torch.tensor([[5, 6, 7, 8]])).logits.detach()


def adapted(model):
    return {name for name, module in model.named_modules() if hasattr(module, "lora_A")}


def edit_config(folder, **values):
    file = Path(folder, "config.json")
    file.write_text(json.dumps(json.loads(file.read_text()) | values))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_learner_and_the_sampler_agree_with_plain_transformers_and_with_the_report(family):
    model, packs = trained(save_family("model", family)), family not in UNPACKED
    assert_exact(model, 2, packs=packs, budgets=[40])
    assert_scores_match(model, PROMPTS, sample(sampler(model), PROMPTS, max_tokens=4))

    Path("model/model.safetensors").unlink()
    report = report_on("model")
    assert (report.packs, report.refusal) == (packs, None)
    assert report.is_multimodal == (family in MULTIMODAL)
    assert report.architecture == type(model.get_base_model()).__name__
    assert report.trained_parameters == model.get_nb_trainable_parameters()[0]


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_exactly_the_weights_that_text_reaches_are_trained(family):
    folder = save_family("model", family)
    whole = transformers.AutoModelForImageTextToText.from_pretrained(folder)
    kit.plain_logprobs(whole, [5, 6], [7]).sum().backward()
    reached = {name for name, weight in whole.named_parameters() if weight.grad is not None}
    full = load(folder, lora_rank=0)
    assert {name for name, weight in full.named_parameters() if weight.requires_grad} == reached
    assert len(reached) < len([*whole.parameters()])
    for modules in ((), ("q_proj",)):
        names = adapted(load(folder, lora_modules=modules).get_base_model())
        assert names and {f"{name}.weight" for name in names} <= reached


@pytest.mark.parametrize("family", ["gemma3", "gemma4", "mistral3", "qwen3_vl"])
def test_a_model_that_writes_an_images_token_does_not_crash(family):
    key = "image_token_index" if family in ("gemma3", "mistral3") else "image_token_id"
    edit_config(folder := save_family("model", family), **{key: 4})
    model = trained(folder)
    assert_scores_match(model, PROMPTS, sample(sampler(model), PROMPTS, max_tokens=2))


def test_a_name_that_only_the_vision_tower_has_is_refused_by_training_and_by_the_report():
    folder = save_family("model", "gemma3")
    with pytest.raises(UsageError, match="no module named 'fc1'") as raised:
        load(folder, lora_modules=("fc1",))
    assert report_on(folder, Learning(lora_modules=("fc1",))).refusal == str(raised.value)


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe", "deepseek_v3"])
def test_routed_experts_get_no_adapter_also_when_it_is_loaded_again(family):
    # With many layers, peft would shorten a list of whole names to ones that mean experts too.
    model = trained(save_family("model", family, num_hidden_layers=6))
    weights.save_weights(model, Path("adapter"))
    again = load("adapter")
    assert adapted(again) == adapted(model)
    assert not any(".experts" in name or name.endswith("kv_b_proj") for name in adapted(model))
    assert any("shared_experts" in name for name in adapted(model)) == (family != "qwen3_moe")
    torch.testing.assert_close(logits(again), logits(model))
    assert report_on("adapter").trained_parameters == model.get_nb_trainable_parameters()[0]


def test_keys_that_serve_as_values_get_no_adapter():
    folder = save_family("model", "gemma4", attention_k_eq_v=True, num_kv_shared_layers=0)
    layers = {name.split(".")[-3] for name in adapted(load(folder)) if name.endswith("k_proj")}
    assert layers == {"0", "2"}


@pytest.mark.filterwarnings("ignore:Found .*adapter keys")
@pytest.mark.parametrize("family", ["qwen3_5", "qwen3_5_moe"])
def test_qwen3_5s_adapter_has_the_names_of_its_checkpoint_and_still_opens_in_peft(family):
    model = trained(folder := save_family("model", family))
    model.save_pretrained("adapter")  # as a user's weight sync does
    saved = load_file("adapter/adapter_model.safetensors")
    modules = {name.removeprefix("base_model.model.").partition(".lora_")[0] for name in saved}
    in_checkpoint = {name.removesuffix(".weight") for name in load_file("model/model.safetensors")}
    assert len(modules & in_checkpoint) == len(adapted(model))
    kit.tokenizer().save_pretrained("adapter")  # or peft would ask the hub for one
    plain = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    torch.testing.assert_close(logits(plain), logits(model), atol=1e-4, rtol=0)

    peft.PeftModel.save_pretrained(model, "only_pefts_names")
    for name in ("adapter", "only_pefts_names"):
        weights.restore_weights(resumed := load(folder), Path(name))
        torch.testing.assert_close(logits(resumed), logits(model))
        torch.testing.assert_close(logits(load(name)), logits(model))


def on_every_layer(folder):
    """An adapter that also covers vision towers and routed experts, as peft's own default does."""
    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model = peft.get_peft_model(base, config).eval()
    kit.plain_logprobs(model, [5, 6], [7]).sum().backward()
    torch.optim.SGD(model.parameters(), lr=0.01).step()
    model.save_pretrained("adapter")
    return model


def test_a_checkpoint_with_an_idle_adapter_on_the_vision_tower_resumes():
    stored = on_every_layer(folder := save_family("model", "gemma3"))
    weights.restore_weights(model := load(folder), Path("adapter"))
    torch.testing.assert_close(logits(model), logits(stored), atol=1e-4, rtol=0)

    old, new = (
        ValueLearner(Network(each), Learning(), 2, slow_copy=True, seed=seed)
        for seed, each in enumerate((stored, load(folder)))
    )
    weights.save_critic(old, Path("adapter"))
    weights.restore_critic(new, Path("adapter"))
    assert all(torch.equal(each, old.parameters[name]) for name, each in new.parameters.items())


def test_a_checkpoint_with_trained_experts_opens_and_is_never_restored_without_them():
    stored = on_every_layer(folder := save_family("model", "qwen3_moe"))
    torch.testing.assert_close(logits(load("adapter")), logits(stored), atol=1e-4, rtol=0)
    with pytest.raises(UsageError, match="which the model does not adapt"):
        weights.restore_weights(load(folder), Path("adapter"))


def test_gpt_oss_in_mxfp4_is_expanded():
    stored = load_file(file := f"{save_family('model', 'gpt_oss')}/model.safetensors")
    for name in [name for name in stored if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = (experts, outputs, inputs // 32)
        # Each half of a byte is the code of 1.0, and each block is scaled by 2 ** (123 - 127).
        stored[f"{name}_blocks"] = torch.full((*blocks, 16), 0x22, dtype=torch.uint8)
        stored[f"{name}_scales"] = torch.full(blocks, 123, dtype=torch.uint8)
    save_file(stored, file)
    edit_config("model", quantization_config={"quant_method": "mxfp4"})
    assert_exact(trained("model"), 2, packs=False, budgets=[300])
    weights.save_weights(load("model", lora_rank=0), Path("full"))
    assert (load("full", lora_rank=0).model.layers[0].mlp.experts.down_proj == 1 / 16).all()
    assert (report_on("model").quantization, report_on("full").quantization) == ("mxfp4", None)


@pytest.mark.parametrize("family", ["deepseek_v3", "mistral3", "qwen3_5"])
def test_a_checkpoint_in_fp8_is_expanded(family):
    stored = load_file(file := f"{save_family('model', family)}/model.safetensors")
    chosen = [name for name in stored if ".mlp." in name and name.endswith("_proj.weight")]
    small = {name: (stored[name] * 4).to(torch.float8_e4m3fn) for name in chosen}
    save_file(stored | {name: each.float() / 4 for name, each in small.items()}, file)
    expected = logits(load("model"))
    blocks = {name: [size // 32 for size in each.shape] for name, each in small.items()}
    scales = {f"{name}_scale_inv": torch.full(shape, 1 / 4) for name, shape in blocks.items()}
    save_file(stored | small | scales, file)
    edit_config("model", quantization_config={"quant_method": "fp8", "weight_block_size": [32, 32]})
    torch.testing.assert_close(logits(load("model")), expected)
    weights.save_weights(load("model", lora_rank=0), Path("full"))
    torch.testing.assert_close(logits(load("full")), expected)


def test_kimi_k2_is_loaded_as_deepseek_v3_without_its_own_code():
    expected = logits(load(folder := save_family("model", "deepseek_v3")))
    own_code = {"AutoConfig": "absent.Config", "AutoModelForCausalLM": "absent.Model"}
    edit_config(folder, model_type="kimi_k2", auto_map=own_code)
    torch.testing.assert_close(logits(load(folder)), expected)
    assert report_on(folder).architecture == "DeepseekV3ForCausalLM"


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma3"])
def test_no_part_of_a_config_can_name_kernels_to_download(family):
    folder = save_family("model", family)
    kernels = {"attn_implementation": "them/kernel", "experts_implementation": "them/kernel"}
    config = json.loads(Path(folder, "config.json").read_text())
    parts = {part: config[part] | kernels for part in ("text_config", "vision_config")}
    edit_config(folder, **kernels, **parts)
    assert logits(load(folder)).isfinite().all() and not report_on(folder).refusal


OTHERS = {
    "falcon": {"num_attention_heads": 4},
    "mamba2": {"num_heads": 8, "head_dim": 8, "n_groups": 1, "state_size": 8, "chunk_size": 8},
    "recurrent_gemma": {"num_attention_heads": 4, "lru_width": 32, "intermediate_size": 64},
}


@pytest.mark.parametrize("family", OTHERS)
def test_older_and_recurrent_architectures_train_and_sample(family):
    sizes = {"vocab_size": 64, "hidden_size": 32, "num_hidden_layers": 3}
    config = transformers.AutoConfig.for_model(family, **sizes, **OTHERS[family])
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained("model")
    model = trained("model")
    assert_exact(model, 2, packs=False, budgets=[300])
    assert_scores_match(model, PROMPTS, sample(sampler(model), PROMPTS, max_tokens=4))
    assert report_on("model").packs is False


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        ({"model_type": "t5"}, "no causal language model"),
        ({"model_type": "next_months"}, "Cannot load the model"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "Cannot load the model"),
    ],
)
def test_the_report_gives_the_error_with_which_loading_would_stop(config, reason):
    edit_config(folder := save_family("model", "llama"), **config)
    with pytest.raises(UsageError, match=reason) as raised:
        load(folder)
    assert report_on(folder).refusal == str(raised.value)


@pytest.mark.parametrize("family", kit.UNPACKABLE)
def test_the_report_gives_the_reason_that_training_gives_for_not_packing(family, caplog):
    (model := kit.model(family, **kit.UNPACKABLE[family])).config.save_pretrained("model")
    Network(model)
    assert f"for this model: {report_on('model').packing_obstacle}." in caplog.text
