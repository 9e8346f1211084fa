"""A random model that always replies with a valid call of the tool `search`.

Every reply follows one script: some words of thought, then a call whose query is more words. Each
place in the script has words of its own, so the last token says which place comes next. The first
few dimensions of the embedding mark that place, no layer writes to them, and the output layer
reads them to rule out every other place's tokens. The random layers choose among the words that
remain, so replies differ, and the model costs what any other of its shape does.

All replies have the same length. That spares TRL the padding and the wait for a batch's longest
reply, which real replies would cost it.
"""

import math
from pathlib import Path

import torch

from benchmarks.random_models import (
    END_OF_TURN,
    FIXED_TOKENS,
    Shape,
    make_model,
    make_tokenizer,
    make_words,
)

_BEFORE_QUERY = '\n{"name": "search", "arguments": {"query": "'
_AFTER_QUERY = '"}}\n'
_QUERY_WORDS = 4
_FIXED_PLACES = 5
# So far below the other logits that the probability is exactly 0. A merely tiny one could be a
# denormal number, with which some processors multiply very slowly.
_RULED_OUT = -2000.0


def save_caller(
    folder: Path, shape: Shape, reply_tokens: int, template: str, device: torch.device
) -> None:
    """Write the model and its tokenizer. The weights are in bfloat16, as real ones are."""
    words = make_words(shape["vocab_size"] - FIXED_TOKENS - 2)
    tokenizer = make_tokenizer(template, [*words, _BEFORE_QUERY, _AFTER_QUERY])
    *word_ids, before_query, after_query = range(256, 256 + len(words) + 2)
    opening, closing, end = tokenizer.convert_tokens_to_ids(
        ["<tool_call>", "</tool_call>", END_OF_TURN]
    )
    word_places = reply_tokens - _FIXED_PLACES
    choices = [word_ids[place::word_places] for place in range(word_places)]
    query, thought = choices[:_QUERY_WORDS], choices[_QUERY_WORDS:]
    script = [*thought, [opening], [before_query], *query, [after_query], [closing], [end]]

    # With tied weights, a token that may follow another could also come before it.
    model = make_model(shape | {"tie_word_embeddings": False}, device, torch.bfloat16)
    _impose(script, model)
    model.generation_config.eos_token_id = end
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)


@torch.no_grad()
def _impose(script: list[list[int]], model) -> None:
    """Make the model's n-th token of a reply one of `script[n]`."""
    places = len(script)
    embedding, output = model.get_input_embeddings().weight, model.get_output_embeddings().weight
    # A mark of this size stays well above 0 when a hidden state is normalised.
    mark = math.sqrt(model.config.hidden_size)

    next_place = torch.zeros(len(embedding), dtype=torch.long)  # a prompt's end starts the script
    for place, ids in enumerate(script):
        next_place[ids] = (place + 1) % places
    embedding[:, :places] = mark * torch.nn.functional.one_hot(next_place, places).to(embedding)

    for layer in model.model.layers:
        layer.self_attn.o_proj.weight[:places] = 0
        layer.mlp.down_proj.weight[:places] = 0

    output[:, :places] = _RULED_OUT / mark
    for place, ids in enumerate(script):
        output[ids, place] = 0
