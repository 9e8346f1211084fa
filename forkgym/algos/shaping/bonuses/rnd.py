"""Random network distillation, on the words of observations."""

import base64
import functools
import math
import re
import zlib
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from forkgym.algos.shaping.bonuses.novelty import NoveltyBonus, distinct
from forkgym.core.messages import observation_text, well_formed
from forkgym.core.tree import REPLAYED, Tree, Turn

_SHAPE = (2**14, 16)
"""A network's inputs and outputs. The predictor is in every checkpoint, and so must be small."""
_STORED = "<f4"
_WORD = re.compile(r"\w+|[^\w\s]")
_DIGIT = re.compile(r"\d")


class RND(NoveltyBonus):
    """RND (arXiv 1810.12894) pays for observations on which it cannot yet copy a random network.

    Both networks are one linear layer on the observation's hashed words, and all tasks share them.
    The novelty is the predictor's mean squared error, over the root mean square of all such errors
    so far. The authors divide by a deviation, which would be 0 while all observations are alike.
    """

    label: ClassVar[str] = "rnd"

    rate: float = Field(0.1, gt=0, le=1)
    """The share of its difference from the target that the predictor removes at each visit."""

    _predictor: NDArray[np.float32] = PrivateAttr(
        default_factory=lambda: np.zeros(_SHAPE, np.float32)
    )
    _visits: int = PrivateAttr(0)
    _squared_errors: float = PrivateAttr(0.0)

    def visit(self, tree: Tree, discoveries: Sequence[Sequence[Turn]]) -> dict[Turn, float]:
        inputs = {turn: _hashed_words(turn) for turn in distinct(discoveries)}
        # The whole group is measured first, so that its episodes' order does not matter.
        errors = {turn: float(np.mean(self._gap(words) ** 2)) for turn, words in inputs.items()}
        if REPLAYED not in tree.meta:
            for turn, words in inputs.items():
                if words:
                    self._predictor[words] += self.rate * self._gap(words) / math.sqrt(len(words))
                    self._visits += 1
                    self._squared_errors += errors[turn] ** 2
        if not self._squared_errors:
            return dict.fromkeys(errors, 0.0)
        usual = math.sqrt(self._squared_errors / self._visits)
        return {turn: error / usual for turn, error in errors.items()}

    def _gap(self, words: list[int]) -> NDArray[Any]:
        """The target's outputs minus the predictor's, for an input that is scaled to length 1."""
        differences = _target()[words] - self._predictor[words]
        gap: NDArray[Any] = differences.sum(axis=0) / math.sqrt(len(words) or 1)
        return gap

    def state_dict(self) -> dict[str, Any]:
        return {
            "predictor": base64.b64encode(self._predictor.astype(_STORED).tobytes()).decode(),
            "visits": self._visits,
            "squared_errors": self._squared_errors,
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        weights = np.frombuffer(base64.b64decode(state["predictor"]), _STORED)
        self._predictor = weights.reshape(_SHAPE).astype(np.float32)
        self._visits, self._squared_errors = state["visits"], state["squared_errors"]


@functools.cache
def _target() -> NDArray[np.float32]:
    """The random network. `RandomState` gives the same numbers in every version of NumPy."""
    return np.random.RandomState(0).standard_normal(_SHAPE).astype(np.float32)


def _hashed_words(turn: Turn) -> list[int]:
    """The inputs that a turn's observation sets.

    All words with a digit count as one, since fresh ids and times would look new for ever.
    """
    words = set(_WORD.findall(well_formed(observation_text(turn.observation)).lower()))
    words = {"0" if _DIGIT.search(word) else word for word in words}
    return sorted({zlib.crc32(word.encode()) % _SHAPE[0] for word in words})
