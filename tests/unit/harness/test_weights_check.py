"""The decision whether a server has the learner's weights, on made-up log-probabilities."""

import copy
import itertools
import random
import re
import statistics
from collections import Counter

import pytest

from forkgym.core.errors import MismatchError
from forkgym.harness.backends.weights_check import (
    LEAD,
    MAX_PROBES,
    PROBE_TOKENS,
    ROUNDING_IN_16_BITS,
    ROUNDING_IN_32_BITS,
    WeightsCheck,
)


def decide(draw_probe, rounding=ROUNDING_IN_16_BITS):
    """A finished check. `draw_probe` gives the arguments of `add`."""
    check = WeightsCheck(max_gap=0.1, rounding=rounding)
    while not check.is_decided:
        check.add(*draw_probe())
    return check


def noisy_probe(rng, update, uses_adapter):
    """The server, the learner and the base each round in their own way, with heavy tails."""

    def rounded(values):
        return [value + rng.gauss(0, 0.014) * rng.lognormvariate(0, 1.2) for value in values]

    base = [-rng.expovariate(1) for _ in range(PROBE_TOKENS)]
    adapted = [value + rng.gauss(0, update) for value in base]
    served = rounded(adapted if uses_adapter else base)
    return served, rounded(adapted), {"adapter": lambda: rounded(base)}


def chance_of_failing(chance_of_suspicion):
    """Exactly, by following the check through every count of suspicious and innocent probes."""
    checks = {0: WeightsCheck(max_gap=0.1, rounding=0)}
    chances, failing = Counter({0: 1.0}), 0.0
    while checks:
        next_checks, next_chances = {}, Counter()
        for suspicious, earlier in checks.items():
            for vote, chance in ((1, chance_of_suspicion), (0, 1 - chance_of_suspicion)):
                check = copy.deepcopy(earlier)
                check.add([-1.0 - vote], [-1.0], {})
                if check.failure:
                    failing += chances[suspicious] * chance
                elif not check.is_decided:
                    next_checks[suspicious + vote] = check
                    next_chances[suspicious + vote] += chances[suspicious] * chance
        checks, chances = next_checks, next_chances
    return failing


def test_the_chance_of_failing_is_as_the_docs_state_it():
    assert 0 < chance_of_failing(1 / 3) < 8e-6
    assert chance_of_failing(0.9) == pytest.approx(0.89, abs=0.01)


def test_an_honest_server_passes_although_many_of_its_probes_are_suspicious():
    rng = random.Random(0)
    checks = [decide(lambda: noisy_probe(rng, 0.001, uses_adapter=True)) for _ in range(2000)]
    first_votes = Counter(check.votes[0] for check in checks)
    assert first_votes["adapter"] > 50 and first_votes["gap"] > 10
    assert not any(check.failure for check in checks)
    assert statistics.mean(len(check.votes) for check in checks) < 1.5


def test_a_server_that_ignores_a_larger_update_fails_most_checks():
    rng = random.Random(0)
    checks = [decide(lambda: noisy_probe(rng, 0.15, uses_adapter=False)) for _ in range(100)]
    assert sum("base model" in (check.failure or "") for check in checks) > 70


def test_an_update_that_is_rounded_away_counts_only_in_32_bits():
    def same_as_the_base():
        return [-1.0], [-1.01], {"adapter": lambda: [-1.0]}

    assert decide(same_as_the_base, ROUNDING_IN_16_BITS).failure is None
    assert "base model" in decide(same_as_the_base, ROUNDING_IN_32_BITS).failure


@pytest.mark.parametrize(
    ("served", "message"),
    [(-2.0, "processed_logprobs"), (-3.0, "base model"), (-0.5, "0.5 a token.*max_logprob_gap")],
)
def test_a_failure_names_the_fault_that_explains_it(served, message):
    rivals = {"temperature": lambda: [-2.0], "adapter": lambda: [-3.0]}
    check = decide(lambda: ([served], [-1.0], rivals))
    assert len(check.votes) == LEAD
    assert re.search(message, check.failure)


def test_a_server_that_stays_in_doubt_passes_after_a_bounded_number_of_probes():
    served = itertools.cycle([-2.0, -1.0])
    check = decide(lambda: ([next(served)], [-1.0], {}))
    assert (len(check.votes), check.failure) == (MAX_PROBES, None)


def test_a_server_that_agrees_costs_one_probe_and_no_rival():
    check = decide(lambda: ([-1.0, None], [-1.0, -7.0], {"adapter": pytest.fail}))
    assert check.votes == [None]


def test_a_server_without_log_probabilities_cannot_be_checked():
    with pytest.raises(MismatchError, match="no log-probabilities"):
        decide(lambda: ([None], [-1.0], {}))
