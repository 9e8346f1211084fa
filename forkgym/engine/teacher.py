"""A teacher that reads other contexts than its student, or that shares the student's model."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor

from forkgym.core.batch import Path
from forkgym.core.errors import UsageError
from forkgym.core.tree import Turn
from forkgym.engine.attention import Plan
from forkgym.engine.head import Taught
from forkgym.engine.network import Network
from forkgym.engine.packing import Pack, Packing
from forkgym.engine.traversal import Traversal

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
        """Compute the output layer's input for each column, as [columns, width].

        A row is some forty times smaller than the logits that it stands for. The table is in the
        host's memory, so that the device holds only one pack's rows.
        """
        head = self.network.head
        if not head.is_chunked:
            raise UsageError(KEEPS_NO_STATES)
        table = torch.zeros(columns, head.width, dtype=self.network.dtype)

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


@dataclass(frozen=True)
class TeacherStates:
    """What teachers computed for a batch before the student's pass, by the student's columns."""

    tables: Sequence[tuple[Teacher, Tensor]]
    """The teacher with its `states`, and then the teacher's start with its own, if it is needed."""
    is_taught: Tensor
    """For each column, on the host, whether the teacher has read it."""

    def for_pack(self, pack: Pack, device: torch.device) -> Taught:
        """The rows for a pack whose predictions are unmerged."""
        if not len(pack.columns):
            columns = torch.zeros(1, dtype=torch.long)  # for the pack's dummy prediction
        else:
            columns = torch.from_numpy(pack.columns).long()
        return Taught(
            [teacher.logits for teacher, _ in self.tables],
            [table[columns].to(device) for _, table in self.tables],
            self.is_taught[columns].to(device),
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
