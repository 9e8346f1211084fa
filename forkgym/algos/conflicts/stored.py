"""Conflicts of the methods that search for, or learn from, episodes of earlier steps and runs."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen, is_ours
from forkgym.core.contracts import needs_of


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    growth, credit = chosen.parts["growth"], chosen.parts["credit"]
    reasons = {
        "{growth} stops at its first success, so it needs the credit rule 'bfs_prover' or 'best'": (
            isinstance(growth, builtin.BestFirst)
            and is_ours(credit)
            and not isinstance(credit, builtin.Best)
        ),
        "{credit} trains on a stored run's better episodes, so it needs growth 'demonstrated'": (
            "offline_advantages" in needs_of(credit)
            and ("demonstrations" not in needs_of(growth) or "failures" in needs_of(growth))
        ),
        "{growth} repeats an earlier policy's turns, which {credit} would take for this one's": (
            "stale_tokens" in needs_of(growth)
            and isinstance(credit, builtin.TokenGAE | builtin.StepPO)
        ),
    }
    yield from chosen.messages(reasons)
