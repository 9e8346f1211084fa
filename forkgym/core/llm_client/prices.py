"""The cost of one model call, from the counts of tokens in its reply."""

from dataclasses import dataclass
from typing import Any

from forkgym.core.llm_client.notices import warn_once
from forkgym.core.llm_client.settings import ServerSettings


@dataclass(frozen=True)
class Usage:
    """The tokens of one call, by kind. No token is of two kinds."""

    input: int
    """The prompt's tokens that were neither read from a cache nor written to one."""
    cached_input: int
    cache_write: int
    output: int
    """The reply's tokens, without its reasoning."""
    reasoning: int

    @classmethod
    def read(cls, usage: dict[str, Any]) -> "Usage":
        """Read the `usage` of a chat completion, whose totals include their details."""
        prompt = _count(usage, "prompt_tokens")
        details = usage.get("prompt_tokens_details") or {}
        # The second name is DeepSeek's.
        cached = _count(details, "cached_tokens") or _count(usage, "prompt_cache_hit_tokens")
        cached = min(cached, prompt)
        cache_write = min(_count(details, "cache_write_tokens"), prompt - cached)

        completion = _count(usage, "completion_tokens")
        reasoning = _count(usage.get("completion_tokens_details") or {}, "reasoning_tokens")
        # Some servers count reasoning only in the total.
        generated = max(completion, _count(usage, "total_tokens") - prompt)
        reasoning = min(max(reasoning, generated - completion), generated)
        return cls(
            input=prompt - cached - cache_write,
            cached_input=cached,
            cache_write=cache_write,
            output=generated - reasoning,
            reasoning=reasoning,
        )

    @property
    def prompt(self) -> int:
        return self.input + self.cached_input + self.cache_write

    def cost(self, prices: ServerSettings) -> float:
        """The call's cost. A kind of token without its own price counts as input or output."""
        input_price = prices.input_price or 0
        output_price = prices.output_price or 0
        if self.cache_write and prices.cache_write_price is None:
            warn_once(
                "Warning: tokens that are written to the prompt cache are counted at input_price. "
                "Providers charge more for them, so set cache_write_price."
            )
        total = (
            self.input * input_price
            + self.cached_input * _own_or(prices.cached_input_price, input_price)
            + self.cache_write * _own_or(prices.cache_write_price, input_price)
            + self.output * output_price
            + self.reasoning * _own_or(prices.reasoning_price, output_price)
        )
        return total / 1e6


def _count(counts: dict[str, Any], name: str) -> int:
    return int(counts.get(name) or 0)


def _own_or(own: float | None, usual: float) -> float:
    return usual if own is None else own
