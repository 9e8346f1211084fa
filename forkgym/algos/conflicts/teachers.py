"""Conflicts of the notes that a teacher is given."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen
from forkgym.core.contracts import TEACHER_NEEDS, GrowthContract, needs_of


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    parts = chosen.parts
    if (note := parts.get("note")) is None:
        return
    of_growth = GrowthContract.of(parts["growth"])
    needs = {need for part in parts.values() for need in needs_of(part)}
    reasons = {
        "no part learns from a teacher, so {note} would have no effect": (
            not needs & TEACHER_NEEDS
        ),
        "{note} shows other episodes of a task, and {growth} plays none": (
            isinstance(note, builtin.SiblingNote | builtin.ContrastNote)
            and (of_growth.has_lone_episodes or "demonstrations" in of_growth.needs)
        ),
        "{note} is about an episode, and {credit} trains on new actions outside any episode": (
            isinstance(parts["credit"], builtin.ArCHer | builtin.SweetRL)
        ),
    }
    yield from chosen.messages(reasons)
