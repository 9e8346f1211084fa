"""What a model's token ids mean, for growth rules that fork inside an action."""

from collections.abc import Callable, Sequence
from typing import Any

from forkgym.agents.rendering.renderer import Renderer


class ModelVocabulary:
    """The `Vocabulary` of a real model, from its tokenizer and its input embeddings."""

    def __init__(self, renderer: Renderer, embed: Callable[[Sequence[int]], Any]) -> None:
        tokenizer = renderer.tokenizer
        added = tokenizer.added_tokens_decoder
        self.size = len(tokenizer)
        self.special = {*renderer.stop_ids, *(id for id, token in added.items() if token.special)}
        self.layout = renderer.template.layout
        self._renderer = renderer
        self._embed = embed

    def decode(self, ids: Sequence[int]) -> str:
        return self._renderer.decode(list(ids))

    def embed(self, ids: Sequence[int]) -> Any:
        return self._embed(ids)
