"""Give each path of a step the contexts in which the teacher reads it."""

import copy
import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from forkgym.core.batch import Path
from forkgym.core.contracts import needs_of
from forkgym.core.errors import UsageError
from forkgym.core.tree import Episode, Tree, Turn
from forkgym.harness.tasksets.privileged import privileged
from forkgym.harness.training.informed import Informer
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.plan import Plan

log = logging.getLogger(__name__)

_IDLE_STEPS = 3
"""After so many steps in a row in which the teacher read nothing, the run says so."""


class Notes:
    """Asks the run's note rule about each episode, and puts its answers into the paths."""

    def __init__(self, plan: Plan, model: TrainedModel) -> None:
        self._rule, self._model = plan.algorithm.note, model
        self._arguments = []
        if "privileged" in needs_of(self._rule):
            self._arguments.append(partial(privileged, plan.taskset, setting="note.fields"))
        self._idle_steps = 0
        self._has_warned_of_length = False

    def add(
        self, trees: Sequence[Tree], paths: Sequence[Path]
    ) -> tuple[list[Path], dict[str, float]]:
        """Return the paths with their `informed` turns, and the step's metrics about notes."""
        informer = Informer(self._model.policy.renderer, self._model.learner.teacher_context)
        episodes = _episodes_by_turn(trees)
        versions: dict[Turn, dict[Turn | None, Turn]] = {}
        noted: list[Path] = []
        taught = too_long = 0
        for path in paths:
            source = episodes.get(path.turns[-1]) if path.turns else None
            note = self._note(*source) if source else None
            contexts = [informer.informed(turn, note) if note else None for turn in path.turns]
            if note and not all(contexts):
                # Teaching only the start of long episodes would favour whatever comes early.
                contexts = [None] * len(contexts)
                too_long += 1
            elif note:
                taught += 1
            pairs = zip(path.turns, contexts, strict=True)
            own = {_version(turn, context, versions): context for turn, context in pairs}
            informed = {turn: context for turn, context in own.items() if context}
            noted.append(replace(path, turns=[*own], informed=informed))
        self._warn(taught, too_long)
        return noted, {"taught_share": taught / max(1, len(paths)), "overlong_notes": too_long}

    def _note(self, tree: Tree, episode: Episode) -> str | None:
        note = self._rule(tree, episode, *self._arguments)
        if not isinstance(note, str | None):
            raise UsageError(f"A note must be text or None, not {note!r:.80}.")
        return note

    def _warn(self, taught: int, too_long: int) -> None:
        if too_long and not self._has_warned_of_length:
            self._has_warned_of_length = True
            log.warning(
                "Warning: with their notes, %d episodes are too long for the teacher's context, "
                "so it does not teach them. The metric overlong_notes counts such episodes.",
                too_long,
            )
        self._idle_steps = 0 if taught else self._idle_steps + 1
        if self._idle_steps == _IDLE_STEPS:
            log.warning(
                "Warning: for %d steps no episode has had a note that fits, so the teacher has "
                "taught nothing. A sibling's note needs a success, and one of criteria a rubric.",
                _IDLE_STEPS,
            )


def _episodes_by_turn(trees: Sequence[Tree]) -> dict[Turn, tuple[Tree, Episode]]:
    """For each turn, the episode that ends with it, or else the first one that goes through it."""
    found: dict[Turn, tuple[Tree, Episode]] = {}
    for tree in trees:
        episodes = [episode for episode in (*tree.kept(), *tree.episodes()) if episode.turns]
        for episode in episodes:
            for turn in episode.turns:
                found.setdefault(turn, (tree, episode))
    return found


def _version(
    turn: Turn, context: Turn | None, versions: dict[Turn, dict[Turn | None, Turn]]
) -> Turn:
    """The turn itself for the first context that it is read in, and a copy for each further one.

    Forks share turns but may have different notes, and the learner scores a turn only once. The
    copies have the same tokens, so the student still computes them once.
    """
    known = versions.setdefault(turn, {})
    if context not in known:
        known[context] = copy.copy(turn) if known else turn
    return known[context]
