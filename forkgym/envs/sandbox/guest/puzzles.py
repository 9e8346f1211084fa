"""Grades with reasoning-gym. An answer may be run as code, so each gets a process of its own."""

import ast
import base64
import functools
import json
import os
import pickle
import re
import sys
from typing import Any

import reasoning_gym

from .plain import Channel

_FUNCTIONS = "abs sqrt exp log ln sin cos tan cot sec csc asin acos atan sinh cosh tanh Abs".split()
_ARITHMETIC = re.compile(
    rf"(?:(?:{'|'.join(_FUNCTIONS)})\b|[A-Za-z](?![A-Za-z_])|pi\b|[-+*/^=(),\s]|\.?\d)*+",
    re.ASCII,
)
"""Numbers, variables of one letter, operators and the usual functions."""


@functools.cache
def _grader(name: str, options: str) -> Any:
    return reasoning_gym.create_dataset(name, seed=0, size=1, **json.loads(options)).score_answer


def _is_data(answer: str) -> bool:
    """Whether an answer is only arithmetic or a literal, which can do nothing when it is run."""
    try:
        ast.literal_eval(answer.strip())
    except Exception:
        return bool(_ARITHMETIC.fullmatch(answer))
    return True


def _refuse_to_run(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that ends the process when a grader is about to run text as code."""
    if event == "exec" and arguments[0].co_filename == "<string>":
        caller = str(sys._getframe(1).f_globals.get("__name__"))
        if caller.startswith(("reasoning_gym", "sympy.parsing")):
            os._exit(0)


def _apart(grade: Any, answer: str, entry: Any) -> float | None:
    """Grade an answer in a child process, and return None if the grader failed."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.closerange(3, writing)
            os.closerange(writing + 1, 256)
            if answer != str(entry["answer"]) and not _is_data(answer):
                sys.addaudithook(_refuse_to_run)  # such an answer could write its own score
            os.write(writing, repr(float(grade(answer, entry))).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with os.fdopen(reading, "rb") as pipe:
        said = pipe.read(100)
    os.waitpid(child, 0)
    try:
        score = float(said)
    except ValueError:
        return None
    return score if abs(score) <= 1 else None


def main() -> None:
    channel = Channel()
    job = channel.exchange(ready=True)
    while True:
        name, options, entry = pickle.loads(base64.b64decode(job["puzzle"]))
        grade = _grader(name, json.dumps(options))
        score = _apart(grade, job["answer"], entry)
        # If the grader fails on this answer but not on the right one, this answer is wrong.
        if score is None and _apart(grade, str(entry["answer"]), entry) is None:
            job = channel.exchange(failure="it cannot grade the right answer either.")
        elif score == 1 and _apart(grade, "qzx jvk", entry) == 1:
            job = channel.exchange(failure="it gives full marks to nonsense too.")
        else:
            job = channel.exchange(score=score or 0.0)
