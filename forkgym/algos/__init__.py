"""Growth rules, credit rules, losses and schedules, and the recipes that name one of each."""

from forkgym.algos.credit.gigpo import GiGPO
from forkgym.algos.credit.outcome import GRPO, RLOO
from forkgym.algos.growth.every_turn import EveryTurn
from forkgym.algos.growth.flat import Flat
from forkgym.algos.growth.tree import RandomForks
from forkgym.algos.losses.clipped import Clipped
from forkgym.algos.schedule import Passes

__all__ = ["GRPO", "RLOO", "Clipped", "EveryTurn", "Flat", "GiGPO", "Passes", "RandomForks"]
