"""Compares answers with math-verify. Its alarms cannot stop a long C call, so forkgym does."""

import logging
from typing import Any

import math_verify

from .plain import Channel


def _parse(value: str) -> Any:
    return math_verify.parse(
        f"\\boxed{{{value}}}",
        [math_verify.LatexExtractionConfig(boxed_match_priority=0)],
        extraction_mode="first_match",
        parsing_timeout=None,
    )


def _same(expected: Any, given: Any) -> bool:
    return bool(math_verify.verify(expected, given, timeout_seconds=None))


def main() -> None:
    logging.disable()
    channel = Channel()
    # It swallows its own exceptions, so a broken install would look like wrong answers.
    if not _same(_parse(r"\frac{2}{4}"), _parse("0.5")):
        raise SystemExit("math-verify does not find 2/4 equal to 0.5")
    channel.send(ready=True)
    while True:
        job = channel.receive()
        expected = [part for value in job["expected"] for part in _parse(value)]
        channel.send(readable=bool(expected))
        channel.send(same=_same(expected, _parse(job["given"])))
