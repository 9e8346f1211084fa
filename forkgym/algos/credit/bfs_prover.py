"""BFS-Prover's credit: imitate a search's successes, but for the surest and the wildest turns."""

from collections.abc import Sequence

from pydantic import Field

from forkgym.algos.credit.imitation import Best
from forkgym.algos.growth.best_first import mean_logprob
from forkgym.core.batch import Path
from forkgym.core.tree import Tree


class BFSProver(Best):
    """BFS-Prover-V2 (arXiv 2509.06493) leaves out both tails of the imitated turns' perplexity.

    The model knows the surest turns already, and the least likely ones are often noise.
    """

    tails: float = Field(0.1, ge=0, lt=0.5)
    """The share of a step's imitated turns that is left out at each end, rounded down."""

    def __call__(self, trees: Sequence[Tree]) -> list[Path]:
        paths = super().__call__(trees)
        turns = dict.fromkeys(turn for path in paths for turn in path.turns)
        # Rounded, since the last digits of equal turns depend on how they were batched.
        ranked = sorted(turns, key=lambda turn: round(mean_logprob(turn), 4))
        cut = int(self.tails * len(ranked))
        middle = set(ranked[cut : len(ranked) - cut])
        for path in paths:
            for number, turn in enumerate(path.turns):
                if turn not in middle:
                    path.counts[number] = [False] * turn.action_length
        return [path for path in paths if any(map(any, path.counts))]
