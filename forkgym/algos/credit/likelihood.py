"""How likely the policy finds whole episodes, whoever played them."""

from collections.abc import Sequence

from forkgym.core.probes import Prober
from forkgym.core.tree import Episode, Turn


def mean_logprobs(episodes: Sequence[Episode], prober: Prober) -> dict[Turn, float]:
    """Each episode's mean log-probability a token under the current weights, by its last turn."""
    totals = prober.reply_logprobs([turn for episode in episodes for turn in episode.turns])
    means = {}
    for episode in episodes:
        tokens = sum(turn.action_length for turn in episode.turns)
        means[episode.last] = sum(totals[turn] for turn in episode.turns) / tokens
    return means
