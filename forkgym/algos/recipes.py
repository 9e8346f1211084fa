"""Algorithms by name."""

from typing import Any

from forkgym.algos.credit.gigpo import GiGPO
from forkgym.algos.credit.outcome import GRPO, RLOO
from forkgym.algos.growth.every_turn import EveryTurn
from forkgym.algos.growth.flat import Flat
from forkgym.algos.growth.tree import RandomForks
from forkgym.algos.losses.clipped import Clipped
from forkgym.algos.schedule import Passes
from forkgym.core.settings import Settings

PARTS: dict[str, dict[str, type[Settings]]] = {
    "growth": {"flat": Flat, "tree": RandomForks, "every_turn": EveryTurn},
    "credit": {"grpo": GRPO, "rloo": RLOO, "gigpo": GiGPO},
    "loss": {"clipped": Clipped},
    "schedule": {"passes": Passes},
}

RECIPES: dict[str, dict[str, Any]] = {
    "grpo": {
        "growth": Flat(),
        "credit": GRPO(),
        "loss": Clipped(aggregation="sequence_mean", kl_coef=0.04),
        "schedule": Passes(),
    },
    "rloo": {"growth": Flat(episodes=4), "credit": RLOO(), "loss": Clipped(), "schedule": Passes()},
    "gigpo": {
        "growth": Flat(),
        "credit": GiGPO(),
        "loss": Clipped(dual_clip=3.0, kl_coef=0.01),
        "schedule": Passes(),
    },
}
