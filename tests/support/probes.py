"""A prober whose findings are given, for worked examples."""

import math

from forkgym.core import Chances, Turn
from forkgym.core.probes import SpareToken


class GivenChances:
    """A turn's `details` hold (probability, entropy) for each kind of probe, and `spare`.

    Its mark `logprob` is that of its reply.
    """

    def __init__(self):
        self.metrics, self.scored = {}, []

    def answer(self, task, field=None):
        return "42"

    def chances(self, probes):
        given = {probe: probe.turn.details.get(probe.where, (0.5, 1.0)) for probe in probes}
        return {
            probe: Chances([math.log(each[0])], [each[1]]) for probe, each in given.items() if each
        }

    def spare_tokens(self, turns, token=None):
        return {t: SpareToken(Turn(action_ids=[0]), t.details.get("spare", -20.0)) for t in turns}

    def reply_logprobs(self, turns):
        self.scored += turns
        return {turn: turn.marks.get("logprob", -1.0) for turn in turns}

    def report(self, **metrics):
        self.metrics |= metrics
