"""What an environment's `score` or an outside agent may return."""

import contextlib
import numbers
from collections.abc import Mapping
from typing import Any

import numpy as np

from forkgym.core.errors import CrashError

MAX_REWARD = 1e12
"""The largest size of a reward. Far beyond it, a variance or a gradient's norm overflows."""
Score = float | Mapping[str, float | bool]


def read_score(score: Any) -> tuple[dict[str, float], bool]:
    """Check a score, and return its rewards by name and whether it is a success."""
    if not isinstance(score, Mapping):
        return {"score": read_reward(score, "score")}, bool(score >= 1)
    if score.get("success") not in (True, False):
        raise CrashError("A score with named parts needs a 'success' entry, true or false.")
    parts = {name: amount for name, amount in score.items() if name != "success"}
    parts = parts or {"score": score["success"]}  # without parts, success is the reward
    rewards = {name: read_reward(amount, name) for name, amount in parts.items()}
    return rewards, bool(score["success"])


def read_reward(amount: object, name: str) -> float:
    """Convert a reward to a float, or raise `CrashError` if it is no number within `MAX_REWARD`."""
    with contextlib.suppress(OverflowError):
        if isinstance(amount, numbers.Real | np.bool_) and abs(float(amount)) <= MAX_REWARD:
            return float(amount)
    raise CrashError(
        f"The reward {name!r} must be a finite number, within {MAX_REWARD:g} of 0, not "
        f"{amount!r:.80}."
    )
