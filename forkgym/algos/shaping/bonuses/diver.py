"""DIVER, which pays a success for differing from the other successes of its group."""

import itertools
import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar, Literal

from pydantic import Field

from forkgym.algos.shaping.bonuses.bonus import Bonus, Earnings, Fade, is_payable
from forkgym.core.tree import Episode, Tree, calls_made

_ORDER_WEIGHTS = (0.02, 0.1, 0.15, 0.25, 0.38)
"""The authors' weights for runs of 1 to 5 words."""
_Ngrams = list[Counter[tuple[str, ...]]]


class DIVER(Bonus):
    """DIVER (arXiv 2509.26209) pays a success 1 minus its mean BLEU with the group's others.

    We compare the calls that worked, and not the prose. Only successes are compared and paid, since
    giving up is the easiest way to differ.
    """

    label: ClassVar[str] = "diver"

    weight: float = Field(0.1, gt=0)
    """The authors' 0.001 would vanish beside a reward of 1, since nothing standardises it here."""
    max_chars: int = Field(1000, ge=1)
    """How much of the text of an episode's calls is compared."""
    gate: Literal["successes", "all_succeed"] = "all_succeed"
    steps: int | None = Field(100, ge=1)
    fade: Fade = "abrupt"

    def earnings(self, tree: Tree, episodes: Sequence[Episode]) -> list[Earnings]:
        words = {episode.last: self._words(episode) for episode in episodes if episode.solved}
        ngrams = {last: _ngrams(own) for last, own in words.items() if own}
        distances = dict.fromkeys(ngrams, 0.0)
        for one, other in itertools.combinations(ngrams, 2):
            likeness = (_bleu(ngrams[one], ngrams[other]) + _bleu(ngrams[other], ngrams[one])) / 2
            distances[one] += 1 - likeness
            distances[other] += 1 - likeness
        scale = self.weight / max(len(ngrams) - 1, 1)
        return [{e.last: scale * distances.get(e.last, 0.0)} for e in episodes]

    def _words(self, episode: Episode) -> list[str]:
        """The words in the names and the arguments of an episode's first calls."""
        text = " ".join(
            f"{call.name} {json.dumps(call.arguments, sort_keys=True, ensure_ascii=False)}"
            for turn in filter(is_payable, episode.turns)
            for call in calls_made(turn)
        )
        return re.findall(r"\w+", text[: self.max_chars])


def _ngrams(words: Sequence[str]) -> _Ngrams:
    """For each length from 1 to 5, how often each run of so many words occurs."""
    return [
        Counter(tuple(words[start : start + length]) for start in range(len(words) - length + 1))
        for length in range(1, len(_ORDER_WEIGHTS) + 1)
    ]


def _bleu(candidate: _Ngrams, reference: _Ngrams) -> float:
    """BLEU without smoothing.

    Runs that are longer than the candidate are left out, or two equal short calls would score 0.
    """
    brevity = min(1.0, math.exp(1 - reference[0].total() / candidate[0].total()))
    return brevity * math.prod(
        math.pow((own & other).total() / own.total(), weight)
        for own, other, weight in zip(candidate, reference, _ORDER_WEIGHTS, strict=True)
        if own
    )
