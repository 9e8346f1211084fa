"""LESS's shaper, which judges a confident run of tokens by the episodes that it occurs in."""

from collections import defaultdict
from typing import TYPE_CHECKING, ClassVar

from pydantic import Field

from forkgym.algos.losses import parts
from forkgym.algos.shaping.entropy import entropies
from forkgym.algos.shaping.scaling import Scaling
from forkgym.core.batch import TokenBatch

if TYPE_CHECKING:
    from torch import Tensor

_TIE = 5e-5
"""Entropies this close to the threshold count as equal to it, whatever a pass's rounding."""


class LESS(Scaling):
    """LESS amplifies runs of low entropy that only successes or only failures have.

    A run that both have says nothing about the outcome, and is made neutral. That much is from the
    abstract. The constants are ours, and so is this: a run lies within one turn, two runs are the
    same if all their tokens are, and the sign of a run's advantage tells success from failure.
    """

    label: ClassVar[str] = "less"
    needs: ClassVar[tuple[str, ...]] = ("entropy", "tokens")
    couples_turns: ClassVar[bool] = True

    quantile: float = Field(0.8, gt=0, le=1)
    """A token has low entropy if it is below this quantile of its episode's entropies."""
    min_tokens: int = Field(5, ge=1)
    """The length of the shortest run."""
    one_sided: float = Field(1.5, ge=0)
    """The factor on a run that has one sign of advantage throughout its group."""
    shared: float = Field(0.0, ge=0)
    """The factor on a run that occurs with both signs in its group."""

    def factors(self, batch: TokenBatch) -> "Tensor":
        assert batch.tokens is not None
        # Runs are compared on the host. This shaper is not separable, so that happens once or
        # twice an update, and not after each pass.
        tokens, groups = batch.tokens.cpu().numpy(), batch.group_ids.cpu().numpy()
        advantages = batch.advantages.cpu().numpy()
        occurrences = defaultdict(list)
        for run in self._runs(batch):
            if advantages[run].any():
                occurrences[groups[run.start], tokens[run].tobytes()].append(run)

        factors = batch.advantages.new_ones(len(tokens), device="cpu")
        filled = factors.numpy()
        for runs in occurrences.values():
            signs = {advantages[run].sum() > 0 for run in runs}
            for run in runs:
                filled[run] = self.one_sided if len(signs) == 1 else self.shared
        return factors.to(batch.advantages.device)

    def _runs(self, batch: TokenBatch) -> list[slice]:
        """The longest stretches of low entropy within a turn that have `min_tokens` or more."""
        entropy = entropies(batch)
        is_low = entropy < parts.quantile_within(entropy, batch.path_ids, self.quantile) - _TIE
        # A stretch ends wherever this number changes.
        kinds = (batch.turn_ids + 1) * is_low
        stretches, lengths = kinds.cpu().unique_consecutive(return_counts=True)
        is_run = (stretches > 0) & (lengths >= self.min_tokens)
        ends = lengths.cumsum(0)[is_run]
        return [*map(slice, (ends - lengths[is_run]).tolist(), ends.tolist())]
