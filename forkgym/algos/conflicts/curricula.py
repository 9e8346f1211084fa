"""Conflicts of the curricula that weigh or join tasks."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen
from forkgym.core.contracts import CurriculumContract


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    contract = CurriculumContract.of(chosen.parts.get("curriculum"))
    reasons = {
        "{curriculum} weighs a task's episodes, which {credit} does not train on": (
            contract.loss_weights is not None
            and isinstance(chosen.parts["credit"], builtin.ArCHer | builtin.SweetRL)
        ),
        "{curriculum} weighs tasks, and the aggregation 'balanced' gives each the same weight": (
            contract.loss_weights is not None
            and getattr(chosen.parts["loss"], "aggregation", None) == "balanced"
        ),
    }
    yield from chosen.messages(reasons)
