"""Tiny random models of each family's real architecture, in folders like the published ones."""

import copy

import torch
import transformers

from tests.support import kit

# The heads are as narrow as vLLM's kernels for CPUs allow.
_SIZES = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 8192,
    "initializer_range": 0.1,
    "pad_token_id": None,
}
_SLIDING = {"sliding_window": 12, "layer_types": ["sliding_attention", "full_attention"]}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_SHARED_EXPERTS = _EXPERTS | {
    "n_routed_experts": 4,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "scoring_func": "sigmoid",
}
_LATENT_ATTENTION = {
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 32,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
}
_QWEN_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_interleaved": True}
_QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "rope_parameters": _QWEN_ROPE | {"mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
}
_YARN = {"rope_type": "yarn", "rope_theta": 1e4, "original_max_position_embeddings": 16}
_YARN["factor"] = _SIZES["max_position_embeddings"] / 16
_MINISTRAL3 = {
    "model_type": "ministral3",
    # Queries grow with their position, here from the 16th token on.
    "rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1},
}
_GEMMA4 = _SLIDING | {
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "global_head_dim": 64,
    "hidden_size_per_layer_input": 16,
    "final_logit_softcapping": 30.0,
    "initializer_range": 0.05,
}
_VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
_QWEN_VISION = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "depth": 1,
    "num_heads": 2,
    "out_hidden_size": 64,
    "num_position_embeddings": 16,
}

TEXT = {
    "qwen3": {},
    "qwen3_moe": _EXPERTS | {"num_experts": 4},
    "llama": {},
    "gemma3_text": _SLIDING,
    "mistral": {"sliding_window": None},
    "glm4_moe": _SHARED_EXPERTS,
    "deepseek_v3": _SHARED_EXPERTS | _LATENT_ATTENTION,
    "gpt_oss": _SLIDING
    | {"num_local_experts": 4, "num_experts_per_tok": 2, "rope_parameters": _YARN},
}
"""The options of each family whose checkpoints hold only a text model, by its `model_type`."""

MULTIMODAL = {
    "qwen3_5": (_QWEN3_5, _QWEN_VISION),
    "qwen3_5_moe": (
        _QWEN3_5 | _EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 32},
        _QWEN_VISION,
    ),
    "qwen3_vl": (
        {"rope_parameters": _QWEN_ROPE | {"mrope_section": [6, 5, 5]}},
        _QWEN_VISION | {"deepstack_visual_indexes": [0]},
    ),
    "gemma3": (_SLIDING, _VISION | {"image_size": 224, "vision_use_head": False}),
    "gemma4": (_GEMMA4, _VISION | {"num_key_value_heads": 2, "head_dim": 32}),
    "mistral3": (_MINISTRAL3, _VISION | {"image_size": 64}),
}
"""For each family whose checkpoints also see, the options of its text model and vision tower."""

FAMILIES = [*TEXT, *MULTIMODAL]


def save_family(folder, family, tokenizer=None, **options):
    """Save a tiny random model of one of `FAMILIES` with a tokenizer, and return the folder.

    The vocabulary and the end of a sequence are the tokenizer's, by default `kit.tokenizer()`.
    `options` go to the config of the text model.
    """
    tokenizer = tokenizer or kit.tokenizer()
    tokenizer.save_pretrained(folder)
    config = _config(family, tokenizer, options)
    torch.manual_seed(0)
    if family in MULTIMODAL:
        model = transformers.AutoModelForImageTextToText.from_config(config)
    else:
        model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(folder)
    return str(folder)


def _config(family, tokenizer, options):
    sizes = _SIZES | {
        "vocab_size": len(tokenizer),
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
    }
    if family in TEXT:
        text = copy.deepcopy(sizes | TEXT[family] | options)
        return transformers.AutoConfig.for_model(family, **text)
    text, vision = copy.deepcopy(MULTIMODAL[family])
    if family == "gemma4":
        text |= {"vocab_size_per_layer_input": len(tokenizer), "pad_token_id": 0}
    parts = {"text_config": sizes | text | options, "vision_config": vision}
    return transformers.AutoConfig.for_model(family, **parts)
