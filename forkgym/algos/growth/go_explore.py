"""Go-Explore: return to a state that earlier episodes seldom reached, and explore from there."""

import math
import random
from collections import Counter
from collections.abc import Sequence
from typing import ClassVar

from pydantic import Field

from forkgym.algos.growth.flat import play_out
from forkgym.core.concurrency import gather
from forkgym.core.protocols import Node, Rollouts
from forkgym.core.settings import Settings
from forkgym.core.task import Task
from forkgym.core.tree import Tree, Turn, acts


class GoExplore(Settings):
    """Go-Explore (arXiv 1901.10995) starts half of a task's episodes from an archived state.

    A cell is a state key, and the archive is the task's trees in the run's store. The episodes from
    a cell are a group in a tree of their own, and the way there carries no loss.
    """

    needs: ClassVar[tuple[str, ...]] = ("store",)

    episodes: int = Field(4, ge=2)
    """The size of the group from the start, and of the group from a cell."""

    async def __call__(self, tasks: Sequence[Task], rollouts: Rollouts) -> list[Tree]:
        starts = [rollouts.plant(task) for task in tasks]
        returns = [rollouts.plant(task) for task in tasks]
        cells = await gather(_return_to_a_cell(root, rollouts) for root in returns)
        nodes = [*starts, *filter(None, cells)]
        await gather(play_out(rollouts, node) for node in nodes for _ in range(self.episodes))
        return [node.tree for node in nodes]


def cell_to_return_to(trees: Sequence[Tree], rng: random.Random) -> Turn | None:
    """Draw a state by the weight 1 / √(1 + visits), and give the last turn of the best way there.

    The best way has earned the most, and then is the shortest.
    """
    turns = [t for tree in trees for t in tree.turns() if t.kind == "action" and not t.done]
    if not turns:
        return None
    visits = Counter(turn.next_state_key for turn in turns)
    (key,) = rng.choices([*visits], [1 / math.sqrt(1 + count) for count in visits.values()])
    ways = [turn.lineage() for turn in turns if turn.next_state_key == key]
    return max(ways, key=lambda way: (sum(turn.reward for turn in way), -len(way)))[-1]


async def _return_to_a_cell(root: Node, rollouts: Rollouts) -> Node | None:
    """Play a stored way again. Returns None if there is none, or the environment answers anew."""
    cell = cell_to_return_to(rollouts.stored(root.tree.task), random.Random(root.seed))
    if cell is None:
        return None
    async with rollouts.branch(root, "return") as branch:
        for earlier in acts(cell.lineage()):
            if branch.done or earlier.message is None:
                return None
            turn = await branch.take(earlier.message, "stored")
            if turn is None or turn.observation != earlier.observation:
                return None
        return None if branch.done else await branch.save()
