"""Models with random weights and a tokenizer made on the spot, which need no download."""

import itertools
import string
from collections.abc import Sequence
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

Shape = dict[str, Any]
"""Arguments of `transformers.Qwen3Config`."""

QWEN3_1_7B: Shape = {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 28,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
}
TINY: Shape = {
    "vocab_size": 512,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
END_OF_TURN = "<|im_end|>"
_CONTROL_TOKENS = ["<|endoftext|>", "<|im_start|>", END_OF_TURN]
_TOOL_TAGS = ["<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]
FIXED_TOKENS = 256 + len(_CONTROL_TOKENS) + len(_TOOL_TAGS)
"""How many tokens `make_tokenizer` has beside the pieces that it is given."""


def make_model(shape: Shape, device: torch.device, dtype: torch.dtype) -> Any:
    """Build a Qwen3 model, with the same weights for the same arguments.

    The weights are drawn on the device, since a CPU takes many seconds for a billion of them.
    """
    config = transformers.Qwen3Config(max_position_embeddings=40_960, **shape)
    torch.manual_seed(0)
    with device:
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def make_words(count: int) -> list[str]:
    """List made-up words of four letters, each with the space before it."""
    spellings = itertools.product(string.ascii_lowercase, repeat=4)
    return [" " + "".join(letters) for letters in itertools.islice(spellings, count)]


def make_tokenizer(template: str, pieces: Sequence[str] = ()) -> Any:
    """Build a tokenizer with Qwen's control tokens, a token for each byte, and one for each piece.

    A piece that is a word is also encoded as its token. Any other piece can only be sampled.
    """
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    for piece in pieces:
        [(spelling, _)] = whole.pre_tokenize_str(piece)
        tokens.append(spelling)
    vocabulary = {token: number for number, token in enumerate(tokens)}
    core = Tokenizer(models.BPE(vocabulary, merges=[], ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(_CONTROL_TOKENS)
    core.add_tokens(_TOOL_TAGS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        eos_token=END_OF_TURN,
        pad_token="<|endoftext|>",
        chat_template=template,
    )
