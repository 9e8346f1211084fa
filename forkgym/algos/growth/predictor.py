"""TRACE's predictor: a small model of how likely a task, or an episode so far, is to succeed."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence

from forkgym.core.messages import observation_text
from forkgym.core.task import Task
from forkgym.core.tree import Turn

Features = dict[int, float]
"""A sparse vector: each feature's value, by its hashed index."""

_SIZE = 2**14
_MOST_WORDS = 256


class Predictor:
    """A logistic model of hashed words, fitted by squared error. It starts at 0.5 everywhere."""

    def __init__(self) -> None:
        self.weights: dict[int, float] = {}

    def __call__(self, features: Features) -> float:
        logit = sum(self.weights.get(place, 0.0) * value for place, value in features.items())
        return (1 + math.tanh(logit / 2)) / 2

    def fit(self, examples: Sequence[tuple[Features, float]], rate: float) -> None:
        """Make one pass of stochastic gradient descent over (features, success rate) pairs."""
        for features, target in examples:
            guess = self(features)
            slope = 2 * (guess - target) * guess * (1 - guess)
            for place, value in features.items():
                self.weights[place] = self.weights.get(place, 0.0) - rate * slope * value


def features(task: Task, turn: Turn | None = None) -> Features:
    """The hashed features of the point after `turn`, or of the task's start if it is None.

    Each kind of feature, such as the task's words or the action's, is scaled to a norm of 1.
    """
    turns = turn.lineage() if turn else []
    plain = [f"{k}={v}" for k, v in task.items() if isinstance(v, str | int | float)]
    kinds = {
        "always": [""],
        "task": _words(" ".join(plain)),
        "progress": [f"{len(turns)} {sum(each.reward for each in turns):.2f}"],
    }
    if turn and turn.message:
        calls = [f"{call.name} {call.arguments}" for call in turn.message.tool_calls]
        kinds["action"] = _words(" ".join([turn.message.content, *calls]))
        kinds["result"] = _words(observation_text(turn.observation))
        kinds["error"] = [str(any(m.is_error for each in turns for m in each.observation))]
    found: Features = {}
    for kind, words in kinds.items():
        places = Counter(zlib.crc32(ascii((kind, word)).encode()) % _SIZE for word in words)
        for place, count in places.items():
            found[place] = found.get(place, 0.0) + count / math.sqrt(len(words))
    return found


def _words(text: str) -> list[str]:
    return [*dict.fromkeys(re.findall(r"[\w=]+", text.lower()))][:_MOST_WORDS]
