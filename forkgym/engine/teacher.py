"""A teacher that reads other contexts than its student, or that shares the student's model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from forkgym.core.batch import Path
from forkgym.core.errors import UsageError
from forkgym.core.tree import Turn
from forkgym.engine.arrays import Ints
from forkgym.engine.attention import Plan
from forkgym.engine.head import Taught
from forkgym.engine.network import Network
from forkgym.engine.packing import Pack, Packing, numbered
from forkgym.engine.shares import Share, share_of
from forkgym.engine.traversal import Traversal
from forkgym.engine.trie import Trie

KEEPS_NO_STATES = (
    "This model changes its logits after its output layer in a way that forkgym does not know, so "
    "a teacher's whole distribution would have to be kept for a batch. Use a method that reads "
    "only the teacher's log-probabilities, such as the shaper 'distilled_rl'."
)


@dataclass(frozen=True)
class Teacher:
    """A network, and the weights with which it teaches."""

    network: Network
    weights: Callable[[], AbstractContextManager[object]] = nullcontext
    """Makes a context in which the network has those weights."""

    def states(self, packing: Packing, columns: int) -> Tensor:
        """Compute the output layer's input for each column, as [columns + 1, width].

        The last row is 0, and stands in for tokens that the teacher has not read.

        A row is some forty times smaller than the logits that it stands for. The table is in the
        host's memory, so that the device holds only one pack's rows.
        """
        head = self.network.head
        if not head.is_chunked:
            raise UsageError(KEEPS_NO_STATES)
        table = torch.zeros(columns + 1, head.width, dtype=self.network.dtype)

        def read(pack: Pack, plan: Plan | None) -> Tensor:
            return head.inputs(pack, plan).to(table.dtype).cpu().T

        with self.weights():
            Traversal(packing, [self.network], read).forward(table.T)
        return table

    def logits(self, states: Tensor) -> Tensor:
        """Turn rows of `states` into logits, with the teacher's own output layer."""
        head = self.network.head
        with torch.no_grad(), nullcontext() if head.is_fixed else self.weights():
            return head.logits(states)


class Lesson(NamedTuple):
    """What a teacher reads for one rank's turns."""

    share: Share
    """The turns in the teacher's contexts."""
    rows: Ints
    """For each of the student's columns on that rank, the share's column, or -1 if it has none."""


def lessons(informed: Mapping[Turn, Turn], by_rank: Sequence[Sequence[Turn]]) -> list[Lesson]:
    """Make each rank's lesson, from the student's turns that the rank will compute."""
    trie = Trie(numbered(informed.values()))
    made = []
    for turns in by_rank:
        firsts = numbered(informed[turn] for turn in turns if turn in informed)
        rows = [np.empty(0, dtype=np.int64)]
        for turn in turns:
            if turn in informed:
                rows.append(firsts[informed[turn]] + np.arange(turn.action_length))
            else:
                rows.append(np.full(turn.action_length, -1))
        made.append(Lesson(share_of(firsts, trie), np.concatenate(rows)))
    return made


@dataclass(frozen=True)
class TeacherStates:
    """What teachers computed for a rank's `Lesson`, before the student's passes."""

    tables: Sequence[tuple[Teacher, Tensor]]
    """The teacher with its `states`, and then the teacher's start with its own, if it is needed."""
    rows: Ints
    """The lesson's `rows`."""

    def for_pack(self, pack: Pack, device: torch.device) -> Taught:
        """The states for a pack whose predictions are unmerged."""
        # A pack without columns has one dummy prediction.
        rows = torch.from_numpy(self.rows[pack.columns] if len(pack.columns) else np.array([-1]))
        return Taught(
            [teacher.logits for teacher, _ in self.tables],
            [table[rows].to(device) for _, table in self.tables],
            (rows >= 0).to(device),
        )


def read_by_teacher(paths: Sequence[Path], turns: Mapping[Turn, int]) -> dict[Turn, Turn]:
    """Map each of `turns` that the teacher reads to the turn in the teacher's own context.

    Raises:
        UsageError: If two paths give one turn different contexts. A turn has only one column.
    """
    found: dict[Turn, Turn | None] = {}
    for path in paths:
        for turn, counts in zip(path.turns, path.counts, strict=True):
            if turn not in turns or not any(counts):
                continue
            informed = turn if path.informed is None else path.informed.get(turn)
            if found.setdefault(turn, informed) is not informed:
                raise UsageError("Paths that share a turn must give the teacher the same context.")
    return {turn: informed for turn, informed in found.items() if informed is not None}
