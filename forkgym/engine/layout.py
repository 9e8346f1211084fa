"""Where each counted token of a batch of paths lies among the action ids of its distinct turns."""

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from functools import cache

import torch
from torch import Tensor

from forkgym.core.batch import Path, TokenBatch
from forkgym.core.protocols import Scores
from forkgym.core.tree import Turn

_SENTENCE_END = re.compile(r"\n|[.!?\u3002\uff01\uff1f]\s*$")
_FIELDS = ("logprobs", "old", "reference", "entropy", "teacher")


class Layout:
    """A *column* is one action id of one distinct turn. Paths that share a turn share columns."""

    def __init__(
        self,
        paths: Sequence[Path],
        device: torch.device,
        decode: Callable[[list[int]], str] | None = None,
    ) -> None:
        """With `decode`, it also finds the sentences."""
        self.device = device
        self.starts: dict[Turn, int] = {}
        """Each turn with a counted token, and its first column."""
        self.advantaged: set[Turn] = set()
        recorded: list[float] = []
        versions: list[int] = []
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
                    versions += turn.versions or [0] * len(turn.action_ids)
                    recorded += [torch.nan if value is None else value for value in logprobs]
                if any(values[i] for i in counted):
                    self.advantaged.add(turn)
                index += [self.starts[turn] + i for i in counted]
                advantages += [values[i] for i in counted]
                sizes.append(len(counted))
                owners.append(len(kept) - 1)

        self.recorded = self._floats(recorded)
        """The sampler's log-probability by column; not finite where it gave none."""
        self.versions = self._ints(versions)
        self.index = self._ints(index)
        self._advantages = self._floats(advantages)
        self._turn_ids = torch.repeat_interleave(self._ints(sizes))
        self._path_ids = self._ints(owners)[self._turn_ids]
        self._weights = self._floats([path.weight for path in kept])[self._path_ids]
        groups = self._ints([path.group for path in kept]).unique(return_inverse=True)[1]
        self._group_ids = groups[self._path_ids]
        self._calls = self._floats([_calls(path) for path in kept])[self._path_ids]
        self._verdicts = self._ints([path.verdict for path in kept])[self._path_ids]
        self._demonstrated = self._ints([path.demonstration for path in kept])[self._path_ids] > 0
        self._sentence_ids = self._sentences(decode) if decode and kept else None

    def counted(self, turns: Sequence[Turn], *, sampled: bool = False) -> Tensor:
        """The turns' columns that count on some path; with `sampled`, on no demonstration."""
        wanted = torch.zeros_like(self.recorded, dtype=torch.bool)
        wanted[self.columns(turns)] = True
        index = self.index[~self._demonstrated] if sampled else self.index
        columns: Tensor = index[wanted[index]].unique()
        return columns

    def columns(self, turns: Sequence[Turn]) -> Tensor:
        return self._ints([self.starts[t] + i for t in turns for i in range(len(t.action_ids))])

    def blank(self) -> Tensor:
        """Finite stand-ins for the columns that are not computed."""
        return self.recorded.nan_to_num(0.0, 0.0, 0.0)

    def spread(self, scores: Scores, turns: Sequence[Turn]) -> Tensor:
        """The turns' scores by column."""
        values = self.blank()
        values[self.columns(turns)] = torch.cat([scores[turn] for turn in turns]).to(self.device)
        return values

    def batch(self, scores: Mapping[str, Tensor]) -> TokenBatch:
        """`scores` holds, by column, fields of the batch and the results of reductions."""
        reduced = {name: row[self.index] for name, row in scores.items()}
        fields = {name: reduced.pop(name) for name in _FIELDS if name in reduced}
        old = fields.setdefault("old", fields["logprobs"].detach())
        recorded = self.recorded[self.index]
        return TokenBatch(
            **fields,
            reduced=reduced,
            sampled=recorded.where(recorded.isfinite(), old),
            advantages=self._advantages,
            weights=self._weights,
            turn_ids=self._turn_ids,
            path_ids=self._path_ids,
            group_ids=self._group_ids,
            sentence_ids=self._sentence_ids,
            calls=self._calls,
            verdicts=self._verdicts,
            demonstrated=self._demonstrated,
        )

    def _sentences(self, decode: Callable[[list[int]], str]) -> Tensor:
        ends = cache(lambda token: int(bool(_SENTENCE_END.search(decode([token])))))
        tokens = (token for turn in self.starts for token in turn.action_ids)
        earlier = self._ints([0, *itertools.accumulate(map(ends, tokens))])
        pairs = torch.stack([self._turn_ids, earlier[self.index]], dim=1)
        ids: Tensor = pairs.unique_consecutive(dim=0, return_inverse=True)[1]
        return ids

    def _ints(self, values: Sequence[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.device)

    def _floats(self, values: Sequence[float]) -> Tensor:
        return torch.tensor(values, dtype=torch.float32, device=self.device)


def _calls(path: Path) -> int:
    return sum(len(turn.message.tool_calls) for turn in path.turns if turn.message)
