"""Decide from a server's log-probabilities whether it samples from the learner's weights.

One short probe cannot decide: in bfloat16, rounding is as large as an early update, and a single
token can be far off. So a probe only votes, and a suspicious one is followed by more. This is
Wald's sequential test, in which a probe counts once however large its errors are.

Suppose that an honest server's probe is suspicious with a chance of at most `p`, whatever came
before it. By the gambler's ruin, that server then fails a check with a chance of at most
`(r - 1) / (r ** (LEAD + 1) - 1)`, where `r = (1 - p) / p`. For `p = 1/3` this is 8 in a million.
"""

import statistics
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from forkgym.core.errors import MismatchError

PROBE_TOKENS = 16
LEAD = 16
"""A server fails when its suspicious probes outnumber its innocent ones by this many."""
MAX_PROBES = 64
"""A server that is still in doubt after this many probes is accepted until its next check."""

ROUNDING_IN_32_BITS = 1e-3
ROUNDING_IN_16_BITS = 0.02
"""Below this gap no rival is tried, since an honest server may round so small an update away."""

Fault = Literal["temperature", "adapter", "gap"]
Rival = Callable[[], Sequence[float]]
"""Computes the log-probabilities that a server with some fault would have given to a probe."""


@dataclass
class WeightsCheck:
    """One check of one server. Give probes to `add` until `is_decided`, then read `failure`.

    Each probe must hold tokens that no earlier one held, or one rounding error would vote twice.
    """

    max_gap: float
    """The largest mean gap between the server's and the learner's log-probabilities."""
    rounding: float
    """The gap that the learner's precision explains by itself."""
    votes: list[Fault | None] = field(default_factory=list)
    """For each probe so far, the fault that it suggests, or None if it is innocent."""
    gaps: list[float] = field(default_factory=list)
    """Each probe's mean gap."""

    def add(
        self, served: Sequence[float | None], own: Sequence[float], rivals: Mapping[Fault, Rival]
    ) -> None:
        """Count the vote of one probe.

        Args:
            served: The server's log-probability of each token that it sampled.
            own: The learner's log-probabilities of the same tokens.
            rivals: The faults that could explain a gap. Each is computed only if it is needed.

        Raises:
            MismatchError: If the server gave no log-probability at all.
        """
        gap = mean_gap(served, own)
        self.gaps.append(gap)
        self.votes.append(self._suspected_fault(served, gap, rivals))

    @property
    def is_decided(self) -> bool:
        """Whether the check is over. One innocent probe ends it, if that is the first."""
        return self._lead < 0 or self._lead >= LEAD or len(self.votes) >= MAX_PROBES

    @property
    def failure(self) -> str | None:
        """What to tell the user about a server that has failed, and None for any other."""
        if self._lead < LEAD:
            return None
        faults = Counter(vote for vote in self.votes if vote is not None)
        ((commonest, _),) = faults.most_common(1)
        gap = statistics.mean(self.gaps)
        if commonest == "temperature":
            return (
                "The server's log-probabilities ignore the temperature. Start it with "
                "--logprobs-mode processed_logprobs."
            )
        if commonest == "adapter":
            return (
                "The server accepted the adapter but samples from the base model: its "
                f"log-probabilities are {gap:.3g} a token from the learner's, nearer the base's."
            )
        return (
            f"The server's log-probabilities are {gap:.3g} a token from the learner's, over "
            f"learner.max_logprob_gap = {self.max_gap}. Does it serve the same model, unquantised?"
        )

    @property
    def _lead(self) -> int:
        innocent = self.votes.count(None)
        suspicious = len(self.votes) - innocent
        return suspicious - innocent

    def _suspected_fault(
        self, served: Sequence[float | None], gap: float, rivals: Mapping[Fault, Rival]
    ) -> Fault | None:
        if gap > self.rounding:
            for fault, rival in rivals.items():
                if mean_gap(served, rival()) < gap / 2:
                    return fault
        if gap > self.max_gap:
            return "gap"
        return None


def mean_gap(served: Sequence[float | None], own: Sequence[float]) -> float:
    """The mean absolute difference between the server's and the learner's log-probabilities.

    Tokens for which the server gave none are skipped.
    """
    pairs = zip(served, own, strict=True)
    gaps = [abs(theirs - ours) for theirs, ours in pairs if theirs is not None]
    if not gaps:
        raise MismatchError("The server gave no log-probabilities to confirm its weights by.")
    return sum(gaps) / len(gaps)
