"""What a search concludes from the replies that it has drawn, and how it shares out new draws."""

import math
import random
from collections.abc import Hashable, Sequence

from forkgym.core.task import digest
from forkgym.core.tree import CUT_OFF, Turn


def effect_of(turn: Turn) -> Hashable:
    """A key that two replies share if they do the same.

    Replies with calls are compared by their calls, since long ones never repeat word for word.
    """
    if turn.message is None or turn.reason in CUT_OFF:
        return "lost"
    calls = turn.message.tool_calls
    if turn.kind == "action" and calls and not any(call.error for call in calls):
        return digest([(call.name, call.arguments) for call in calls])
    return turn.message.text or turn.message.content or tuple(turn.action_ids)


def chances(draws: Sequence[Turn]) -> dict[Hashable, float]:
    """Estimate the chance of each effect, from independent draws at one state.

    A reply counts once, with its probability over the chance that it is drawn at all (Horvitz and
    Thompson, 1952). That is the known probability of a likely reply, and one draw's share for a
    rare one.
    """
    weights: dict[Hashable, float] = {}
    seen = set()
    for turn in draws:
        tokens = tuple(turn.action_ids)
        if None in turn.logprobs or not tokens:
            weight = 1 / len(draws)
        elif tokens in seen:
            continue
        else:
            probability = min(1.0, math.exp(sum(filter(None, turn.logprobs))))
            is_drawn = 1 - (1 - probability) ** len(draws)
            weight = probability / is_drawn if probability > 1e-9 else 1 / len(draws)
        seen.add(tokens)
        effect = effect_of(turn)
        weights[effect] = weights.get(effect, 0.0) + weight
    total = sum(weights.values())
    return {effect: weight / total for effect, weight in weights.items()}


def rounded(chance: float) -> float:
    """Round a chance to about 2%, so that runs repeat exactly.

    The last digits of a log-probability depend on which requests shared its batch, and so on
    timing. It is the logarithm that is rounded, since a common share such as 1/16 lies exactly
    halfway between two decimals.
    """
    if not chance:
        return 0.0
    return float(f"{2 ** (round(32 * math.log2(chance)) / 32):.3g}")


def allotted(weights: Sequence[float], draws: int, rng: random.Random) -> list[tuple[int, float]]:
    """Share out the draws in proportion to the weights, by systematic resampling.

    Returns:
        For each weight, the number of draws that it gets, and the number that it gets on average.
    """
    total = sum(weights)
    position = rng.random()
    shares = []
    for weight in weights:
        expected = draws * weight / total
        shares.append((math.floor(position + expected) - math.floor(position), expected))
        position += expected
    return shares
