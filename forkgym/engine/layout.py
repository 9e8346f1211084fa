"""Where each counted token of a batch of paths lies among the action ids of its distinct turns."""

from collections.abc import Sequence

import torch
from torch import Tensor

from forkgym.core.batch import Path, TokenBatch
from forkgym.core.protocols import Scores
from forkgym.core.tree import Turn


class Layout:
    """A *column* is one action id of one distinct turn. Paths that share a turn share columns."""

    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        self.device = device
        self.starts: dict[Turn, int] = {}
        """Each turn with a counted token, and its first column."""
        self.advantaged: set[Turn] = set()
        recorded: list[float] = []
        index: list[int] = []
        advantages: list[float] = []
        sizes: list[int] = []
        owners: list[int] = []
        kept: list[Path] = []
        for path in paths:
            if not any(map(any, path.counts)):
                continue
            kept.append(path)
            for turn, values, counts in zip(path.turns, path.advantages, path.counts, strict=True):
                if not (counted := [i for i, count in enumerate(counts) if count]):
                    continue
                if turn not in self.starts:
                    self.starts[turn] = len(recorded)
                    logprobs = turn.logprobs or [None] * len(turn.action_ids)
                    recorded += [torch.nan if value is None else value for value in logprobs]
                if any(values[i] for i in counted):
                    self.advantaged.add(turn)
                index += [self.starts[turn] + i for i in counted]
                advantages += [values[i] for i in counted]
                sizes.append(len(counted))
                owners.append(len(kept) - 1)

        self.recorded = self._floats(recorded)
        """The sampler's log-probability by column; not finite where it gave none."""
        self.index = self._ints(index)
        self._advantages = self._floats(advantages)
        self._turn_ids = torch.repeat_interleave(self._ints(sizes))
        self._path_ids = self._ints(owners)[self._turn_ids]
        self._weights = self._floats([path.weight for path in kept])[self._path_ids]
        groups = self._ints([path.group for path in kept]).unique(return_inverse=True)[1]
        self._group_ids = groups[self._path_ids]

    def columns(self, turns: Sequence[Turn]) -> Tensor:
        return self._ints([self.starts[t] + i for t in turns for i in range(len(t.action_ids))])

    def blank(self) -> Tensor:
        """Finite stand-ins for the columns that are not computed."""
        return self.recorded.nan_to_num(0.0, 0.0, 0.0)

    def spread(self, scores: Scores, turns: Sequence[Turn]) -> Tensor:
        """The turns' scores by column."""
        values = self.blank()
        values[self.columns(turns)] = torch.cat([scores[turn] for turn in turns])
        return values

    def batch(self, scores: Tensor, old: Tensor | None, reference: Tensor | None) -> TokenBatch:
        """`scores` has a row of log-probabilities, and may have one of entropies."""
        logprobs = scores[0, self.index]
        before = logprobs.detach() if old is None else old[self.index]
        recorded = self.recorded[self.index]
        return TokenBatch(
            logprobs=logprobs,
            old=before,
            sampled=recorded.where(recorded.isfinite(), before),
            advantages=self._advantages,
            weights=self._weights,
            turn_ids=self._turn_ids,
            path_ids=self._path_ids,
            group_ids=self._group_ids,
            reference=None if reference is None else reference[self.index],
            entropy=scores[1, self.index] if len(scores) > 1 else None,
        )

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def _floats(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)
