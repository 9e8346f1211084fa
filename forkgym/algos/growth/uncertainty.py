"""How unsure the policy was at a token, from the candidates that the sampler recorded."""

import math

from forkgym.core.errors import UsageError
from forkgym.core.tree import Turn

MOST_CANDIDATES = 20
"""The most top log-probabilities that vLLM gives for a token. An entropy here sums over these
candidates alone, and so is less than that of the whole distribution."""


def candidates(turn: Turn, token: int, count: int = MOST_CANDIDATES) -> list[tuple[int, float]]:
    """The `count` likeliest (id, log-probability) pairs at one of a turn's action tokens."""
    if len(turn.top_logprobs) != len(turn.action_ids):
        raise UsageError(
            "The growth rule needs each token's candidates: set sampling.top_logprobs."
        )
    return turn.top_logprobs[token][:count]


def entropy(turn: Turn, token: int, count: int = MOST_CANDIDATES) -> float:
    """The entropy at one of a turn's action tokens, summed over its `count` top candidates."""
    return -sum(math.exp(logprob) * logprob for _, logprob in candidates(turn, token, count))
