"""Turn the scores of a batch's distinct turns into the flat `TokenBatch` that a loss reads."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from forkgym.core.batch import Path, TokenBatch, is_constant
from forkgym.core.errors import UsageError
from forkgym.core.protocols import Scores
from forkgym.core.spans import SPAN_OF_LABEL, Span
from forkgym.core.tree import Turn, stored
from forkgym.engine.arrays import id_array, ranges, upload
from forkgym.engine.packing import numbered
from forkgym.engine.trie import NO_TOKENS

_SENTENCE_END = re.compile(r"\n|[.!?\u3002\uff01\uff1f]\s*$")
_FIELDS = ("logprobs", "old", "reference", "entropy", "teacher", "taught")


class Layout:
    """The mapping from a batch's counted tokens to the columns in which the learner keeps scores.

    A *column* is one action id of one distinct turn, so paths that share a turn share its columns.
    A token is *counted* if its path's loss mask, `Path.counts`, includes it.
    """

    def __init__(
        self,
        paths: Sequence[Path],
        device: torch.device,
        *,
        only_advantaged: bool = False,
        decode: Callable[[list[int]], str] | None = None,
        needs: Collection[str] = (),
    ) -> None:
        """Lay out the counted tokens of `paths`.

        With `only_advantaged`, turns whose advantages are all 0 are left out of `computed`. With
        `decode`, which turns ids into text, the batch also gets `sentence_ids`. It gets `tokens`,
        `spans` and `success_rates` if they are among the `needs`.
        """
        if any(not turn.action_length for path in paths for turn in path.turns):
            raise UsageError(NO_TOKENS)
        self._device = device
        paths = [path for path in paths if any(map(any, path.counts))]
        # A visit is one turn on one path. Only those with a counted token enter the batch.
        visits = [
            (number, turn, advantages, counts)
            for number, path in enumerate(paths)
            for turn, advantages, counts in zip(
                path.turns, path.advantages, path.counts, strict=True
            )
            if any(counts)
        ]
        turns = [turn for _, turn, _, _ in visits]
        lengths = np.array([turn.action_length for turn in turns], dtype=np.int64)
        firsts = lengths.cumsum() - lengths
        is_counted = _joined((counts for *_, counts in visits), lengths, np.bool_)
        advantages = _joined((values for *_, values, _ in visits), lengths, np.float32)

        has_advantage = np.logical_or.reduceat(is_counted & (advantages != 0), firsts)
        advantaged = [turn for turn, has in zip(turns, has_advantage, strict=True) if has]
        self.computed = numbered(advantaged if only_advantaged else turns)
        """The turns that the model must score, each with its first column. Their columns come
        before those of all other turns."""
        self._starts = numbered([*self.computed, *turns])
        self.advantage_share = len(set(advantaged)) / max(1, len(self._starts))
        self._computed_columns = sum(turn.action_length for turn in self.computed)

        widths = [turn.action_length for turn in self._starts]
        recorded = (stored(turn, "logprobs") or [None] for turn in self._starts)
        self.recorded = upload(_joined(recorded, widths, np.float32), device)
        """The sampler's log-probability by column; not finite where it gave none."""
        versions = (stored(turn, "versions") or [0] for turn in self._starts)
        self.versions = upload(_joined(versions, widths, np.int32), device)

        self._index: Tensor | None = None
        """The column of each token of the batch, or None if token `i` is simply column `i`."""
        sizes = lengths
        if turns != [*self._starts] or not is_counted.all():
            sizes = np.add.reduceat(is_counted, firsts, dtype=np.int64)
            columns = ranges([self._starts[turn] for turn in turns], lengths)
            self._index = upload(columns[is_counted], device)
            advantages = advantages[is_counted]
        self.size = len(advantages)
        self._fields = _path_fields(paths, [number for number, *_ in visits], sizes, device)
        self._fields["advantages"] = upload(advantages, device)
        if decode and visits:
            self._fields["sentence_ids"] = self._sentences(decode)
        if "tokens" in needs and visits:
            self._fields["tokens"] = self._by_token(upload(self._ids().astype(np.int64), device))
        if "spans" in needs and visits:
            self._fields["spans"] = self._by_token(upload(self._spans(), device))
        if "success_rates" in needs and visits:
            rates = np.array([path.success_rate for path in paths], dtype=np.float32)
            self._fields["success_rates"] = upload(rates, device)[self._fields["path_ids"]]

    def counted(self, *, sampled: bool = False) -> Tensor:
        """Return a mask of the computed columns that count on some path.

        With `sampled`, paths that are demonstrations are ignored.
        """
        is_demonstrated = self._fields["demonstrated"]
        is_wanted = ~is_demonstrated if sampled else is_demonstrated.new_ones(self.size)
        if self._index is None:
            is_counted = is_wanted
        else:
            is_counted = torch.zeros_like(self.recorded, dtype=torch.bool)
            is_counted.index_fill_(0, self._index[is_wanted], True)
        is_counted[self._computed_columns :].fill_(False)
        return is_counted

    def blank(self) -> Tensor:
        """Return a finite log-probability for each column, to stand in where none is computed."""
        return self.recorded.nan_to_num(0.0, 0.0, 0.0)

    def spread(self, scores: Scores) -> Tensor:
        """Arrange the computed turns' scores by column, with stand-ins in the other columns."""
        known = torch.cat([scores[turn] for turn in self.computed]).to(self._device)
        return torch.cat([known.float(), self.blank()[len(known) :]])

    def mask(self, turns: Iterable[Turn]) -> Tensor:
        """Return a mask of the columns of these turns."""
        mask = np.zeros(len(self.recorded), dtype=np.bool_)
        for turn in turns:
            mask[self._starts[turn] : self._starts[turn] + turn.action_length] = True
        return upload(mask, self._device)

    def batch(self, scores: Mapping[str, Tensor]) -> TokenBatch:
        """Build the `TokenBatch` for a loss.

        `scores` maps names to tensors with one value for each column. A name is either a field of
        the batch, such as `logprobs`, or the name of a reduction.
        """
        reduced = {name: self._by_token(row) for name, row in scores.items()}
        fields = {name: reduced.pop(name) for name in _FIELDS if name in reduced}
        old = fields.setdefault("old", fields["logprobs"].detach())
        if "teacher" in fields and "taught" in fields:
            own = fields["logprobs"].detach()
            fields["teacher"] = fields["teacher"].where(fields["taught"], own)
        recorded = self._by_token(self.recorded)
        sampled = recorded.where(recorded.isfinite(), old)
        return TokenBatch(**fields, **self._fields, reduced=reduced, sampled=sampled)

    def _by_token(self, by_column: Tensor) -> Tensor:
        """Gather each token's value from its column, as a copy, since a loss may edit its batch."""
        if self._index is None:
            return by_column.clone()
        return by_column.index_select(0, self._index)

    def _ids(self) -> NDArray[Any]:
        """The action id of each column."""
        return np.concatenate([id_array(stored(turn, "action_ids")) for turn in self._starts])

    def _spans(self) -> NDArray[Any]:
        """The `Span` of each column, from the labels on its turn."""
        kinds = np.full(len(self.recorded), Span.TEXT, dtype=np.int64)
        for turn, first in self._starts.items():
            own = kinds[first : first + turn.action_length]
            for label, start, end in turn.spans:
                kind = SPAN_OF_LABEL.get(label.partition(":")[0], Span.TEXT)
                own[start:end] = np.maximum(own[start:end], kind)
        return kinds

    def _sentences(self, decode: Callable[[list[int]], str]) -> Tensor:
        """Number the sentence of each token of the batch. Each turn starts a new sentence."""
        distinct, places = np.unique(self._ids(), return_inverse=True)
        ends = np.array([bool(_SENTENCE_END.search(decode([id]))) for id in distinct.tolist()])
        earlier_ends = self._by_token(upload(ends[places].cumsum() - ends[places], self._device))
        is_first = (earlier_ends.diff() != 0) | (self._fields["turn_ids"].diff() != 0)
        return torch.cat([earlier_ends.new_zeros(1), is_first.cumsum(0)])


def _joined(rows: Iterable[Sequence[Any]], lengths: Any, dtype: type[Any]) -> NDArray[Any]:
    """Concatenate lists into an array. Most repeat one value, which is then converted only once."""
    values = np.empty(int(np.sum(lengths)), dtype=dtype)
    start = 0
    for row, length in zip(rows, map(int, lengths), strict=True):
        values[start : start + length] = row[0] if is_constant(row) else row
        start += length
    return values


def _path_fields(
    paths: Sequence[Path], owners: Sequence[int], sizes: NDArray[Any], device: torch.device
) -> dict[str, Tensor]:
    """Build the fields of a `TokenBatch` that are equal for all tokens of a turn on a path.

    For each such turn, `owners` gives the index of its path and `sizes` its counted tokens.
    """

    total = int(sizes.sum())
    # It is spread on the device, which saves the host making and sending three long arrays.
    turn_ids = torch.repeat_interleave(upload(sizes, device), output_size=total)

    def for_each_token(by_path: Any, dtype: type[Any]) -> Tensor:
        values = np.asarray(by_path, dtype=dtype)
        if len(np.unique(values)) == 1:  # the usual case, in which a view saves the memory
            return upload(values[:1], device).expand(total)
        return upload(values[owners], device).index_select(0, turn_ids)

    groups = np.unique([path.group for path in paths], return_inverse=True)[1]
    return {
        "turn_ids": turn_ids,
        "path_ids": for_each_token(range(len(paths)), np.int64),
        "group_ids": for_each_token(groups, np.int64),
        "weights": for_each_token([path.weight for path in paths], np.float32),
        "calls": for_each_token([_calls(path) for path in paths], np.float32),
        "verdicts": for_each_token([path.verdict for path in paths], np.int64),
        "demonstrated": for_each_token([path.demonstration for path in paths], np.bool_),
    }


def _calls(path: Path) -> int:
    return sum(len(turn.message.tool_calls) for turn in path.turns if turn.message)
