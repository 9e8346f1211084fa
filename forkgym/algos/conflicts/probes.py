"""Conflicts of the methods that probe: MRT, PPPO and LaSeR."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen, is_ours
from forkgym.core.contracts import ShaperContract


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    parts, the = chosen.parts, chosen.titles
    growth, credit, loss = (parts[kind] for kind in ("growth", "credit", "loss"))
    scores_itself = isinstance(credit, builtin.LaSeR)
    reasons = {
        "{credit} reads the rewards for stopping, which only the growth rule 'mrt' measures": (
            isinstance(credit, builtin.MRT)
            and is_ours(growth)
            and not isinstance(growth, builtin.MRTGrowth)
        ),
        "{credit} trains the prefixes that only the growth rule 'pppo' marks": (
            isinstance(credit, builtin.PPPO)
            and is_ours(growth)
            and not isinstance(growth, builtin.PPPOGrowth)
        ),
        "the credit rule 'laser' and the loss 'laser' work only together": (
            scores_itself != isinstance(loss, builtin.LaSeRLoss)
        ),
        "{credit} fits a token outside any episode, which {schedule} cannot order": (
            scores_itself and isinstance(parts["schedule"], builtin.LastTurnFirst)
        ),
    }
    yield from chosen.messages(reasons)
    for title, shaper in chosen.shapers.items():
        contract = ShaperContract.of(shaper)
        if scores_itself and (contract.shape or contract.mix):
            yield f"{title} would take the token that {the['credit']} fits for one of an episode"
