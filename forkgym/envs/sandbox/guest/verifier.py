"""Compares answers with math-verify. Its alarms cannot stop a long C call, so forkgym does."""

import dataclasses
import logging
from typing import Any

import math_verify

from .plain import Channel

_USUAL = math_verify.LatexExtractionConfig(boxed_match_priority=0)
# math-verify's list of units would turn 2t and 2ab into 2.
_LATEX = dataclasses.replace(
    _USUAL, normalization_config=dataclasses.replace(_USUAL.normalization_config, units=False)
)
_RELATIVE = 1e-3


def _parse(value: str) -> Any:
    boxed = f"\\boxed{{{value}}}"
    return math_verify.parse(boxed, [_LATEX], extraction_mode="first_match", parsing_timeout=None)


def _same(expected: str, given: str) -> bool:
    ours, theirs = _parse(expected), _parse(given)
    if not math_verify.verify(ours, theirs, timeout_seconds=None):
        return False
    # math-verify rounds to six decimals, so it finds all tiny numbers equal.
    if "%" not in expected + given and all(getattr(x[0], "is_number", 0) for x in (ours, theirs)):
        try:
            wanted, found = ours[0].evalf(30), theirs[0].evalf(30)
            return not abs(wanted - found) > _RELATIVE * (abs(wanted) or 1e-15)
        except TypeError:  # infinities
            pass
    return True


def main() -> None:
    logging.disable()
    channel = Channel()
    # math-verify swallows its exceptions, so a broken install would look like wrong answers.
    if not (_same(r"\frac{2}{4}", "0.5") and _same("(x+1)^2", "x^2+2x+1")):
        raise SystemExit("math-verify does not find 2/4 equal to 0.5")
    expected = channel.exchange(ready=True)
    while True:
        given = channel.exchange(readable=bool(_parse(expected)))
        expected = channel.exchange(same=_same(expected, given))
