"""Continuous batching over a cache that holds each prefix once."""

from array import array
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from forkgym.engine import drafts, memory
from forkgym.engine.arrays import Ints, id_array, ranges
from forkgym.engine.cached_attention import CachedPlan, PromptPiece
from forkgym.engine.decoding import DecodeBatch
from forkgym.engine.jobs import Job, prompt_tokens_per_pass
from forkgym.engine.kv_cache import KVCache
from forkgym.engine.network import Network

TOKENS_PER_PIECE = 512
"""The most tokens in a piece of a prompt.

The limit bounds a piece's mask, which has a row for each token and a column for each token of its
context.
"""


@dataclass(eq=False)
class _Sequence:
    """Jobs whose tokens are equal so far, and which therefore share a row of the batch."""

    jobs: list[Job]
    ids: "array[int]"
    slots: "array[int]"
    guess: "_Sequence | None" = None
    """This sequence with a guessed next token. It has a row in this pass, and no jobs yet."""

    @property
    def path(self) -> Ints:
        """The cache slots of the sequence's tokens, as an array."""
        return id_array(self.slots)


class TrieDecoder:
    """A `Decoder` for a model that can run over a trie."""

    def __init__(self, network: Network, capacity: Callable[[], int]) -> None:
        """`capacity` returns how many tokens a new cache may hold."""
        self.computed_tokens = 0
        self._network, self._capacity = network, capacity
        self._tokens_per_pass = prompt_tokens_per_pass(network.device)
        token_bytes = memory.key_value_bytes(network)
        self._key_bytes = token_bytes // network.config.num_hidden_layers
        weight_bytes = sum(weight.nbytes for weight in network.model.parameters())
        self._tokens_as_large_as_weights: int = weight_bytes // token_bytes
        self.clear()

    def clear(self) -> None:
        """Forget the running jobs, and start again with an empty cache."""
        self._sequences: list[_Sequence] = []
        self._batch: DecodeBatch | None = None
        """The batch with a row for each sequence, in order, or None if they have since changed."""
        self._logits: Tensor | None = None
        """The latest pass's logits, kept only if some of its rows are guesses."""
        self._is_full = False
        """Whether the first waiting job did not fit. It will not fit before a running job ends."""
        self.cache = KVCache(0)
        # Only now, when the old cache is gone, can the free memory be read.
        self.cache.capacity = self._capacity()

    def step(self, waiting: deque[Job]) -> tuple[Tensor, list[list[Job]]] | None:
        """Take in each job's latest token, start the waiting jobs that fit, and run the model.

        Returns each sequence's next logits and its jobs, or None if there are no jobs left.
        """
        self._append_sampled_tokens()
        pieces = deque(self._admit(waiting))
        if not self._sequences:
            return None
        has_guesses = self._add_guesses()
        if self._batch is None:
            self._batch = self._new_batch()
        with self._network.trie_attention():
            # The last of the prompts' pieces share a pass with the newest tokens.
            while len(some := self._one_pass_of(pieces)) and pieces:
                self._forward(some, None)
            logits = self._forward(some, self._batch)
        self._logits = logits if has_guesses else None
        return logits, [sequence.jobs for sequence in self._sequences]

    def step_ahead(self) -> tuple[Tensor, list[list[Job]]] | None:
        """Move each job that drew a guessed token to the guess's row, whose logits are known.

        Returns the last pass's logits and the jobs that arrived at each row, or None if no job did.
        """
        if self._logits is None:
            return None
        arrived: dict[_Sequence, list[Job]] = {}
        for sequence in self._sequences:
            if sequence.guess is None or not sequence.jobs:
                continue
            guess, sequence.guess = sequence.guess, None
            going_on = [job for job in sequence.jobs if not job.is_over]
            if right := [job for job in going_on if job.completion.ids[-1] == guess.ids[-1]]:
                sequence.jobs = [job for job in sequence.jobs if job not in right]
                arrived[guess] = right
        # The jobs are assigned after the loop, which would otherwise move a job again before it has
        # drawn its next token.
        for guess, jobs in arrived.items():
            guess.jobs = jobs
        if not arrived:
            self._logits = None
            return None
        return self._logits, [arrived.get(sequence, []) for sequence in self._sequences]

    def _add_guesses(self) -> bool:
        """Fill a small batch with rows for guessed tokens, and return whether any were added.

        A guess that no job reaches is dropped in the next step, like any sequence without jobs.
        """
        count = len(self._sequences)
        spare_rows = self._most_rows() // count - 1
        if spare_rows <= 0:
            return False
        for sequence in self._sequences[:count]:
            # The cache has room for a job's remaining tokens, and no logits follow the last one.
            most = min(spare_rows, max(job.tokens_left for job in sequence.jobs) - 1)
            tokens = drafts.draft(id_array(sequence.ids), most)
            last = sequence
            for token, slot in zip(tokens, self.cache.allocate(len(tokens)).tolist(), strict=True):
                guess = self._fork(last)
                guess.ids.append(token)
                guess.slots.append(slot)
                self._sequences.append(guess)
                last.guess = guess
                last = guess
                self._batch = None
        return len(self._sequences) > count

    def _most_rows(self) -> int:
        """How many rows a pass may have with its guesses.

        A guess is cheap only while reading the weights is most of a pass. At worst each row reads
        its whole context, so the rows' keys and values together may not outweigh the weights.
        """
        longest = max(len(sequence.ids) for sequence in self._sequences)
        most = drafts.MOST_ROWS.get(self._network.device.type, 0)
        return min(most, self._tokens_as_large_as_weights // longest)

    def _append_sampled_tokens(self) -> None:
        """Extend each sequence by the token that its jobs drew.

        A sequence ends with its last job, and forks where its jobs drew different tokens.
        """
        going_on: list[tuple[_Sequence, int]] = []
        for sequence in self._sequences:
            sequence.guess = None
            by_token = defaultdict(list)
            for job in sequence.jobs:
                if not job.is_over:
                    by_token[job.completion.ids[-1]].append(job)
            if sum(map(len, by_token.values())) < len(sequence.jobs):
                self.cache.index(id_array(sequence.ids), sequence.path)
                self._is_full = False
            if len(by_token) != 1:
                self._batch = None
            if not by_token:
                self.cache.release(sequence.path)
            for number, (token, jobs) in enumerate(by_token.items()):
                branch = self._fork(sequence) if number else sequence
                branch.jobs = jobs
                going_on.append((branch, token))
        self._sequences = [sequence for sequence, _ in going_on]
        slots = self.cache.allocate(len(going_on))
        for (sequence, token), slot in zip(going_on, slots.tolist(), strict=True):
            sequence.ids.append(token)
            sequence.slots.append(slot)
        if self._batch:
            self._batch.append(slots)

    def _fork(self, sequence: _Sequence) -> _Sequence:
        """Copy a sequence without its jobs. The copy shares the original's cache slots."""
        self.cache.hold(sequence.path)
        return _Sequence([], sequence.ids[:], sequence.slots[:])

    def _admit(self, waiting: deque[Job]) -> list[PromptPiece]:
        """Start waiting jobs, and return what must be computed of their prompts, in order."""
        pieces: list[PromptPiece] = []
        started: dict[bytes, _Sequence] = {}
        promised = sum(job.tokens_left for each in self._sequences for job in each.jobs)
        new_tokens = 0
        while waiting and not self._is_full:
            job = waiting[0]
            if job.is_over:
                waiting.popleft()
                continue
            ids = job.ids()
            twin = started.get(ids.tobytes())
            if not twin and new_tokens >= self._tokens_per_pass:
                break  # so that running jobs, and a Ctrl-C, do not wait for every prompt
            # Logits are not cached, so a sequence seen before runs its last token again.
            known = twin.path if twin else self.cache.longest_prefix(ids[:-1])
            needed = self.cache.not_in_use(known) + len(ids) - len(known) + job.tokens_left
            if self._sequences and self.cache.in_use + promised + needed > self.cache.capacity:
                self._is_full = True
                break
            if not twin:
                twin = started[ids.tobytes()] = self._start(ids, known)
                pieces += _pieces(ids[:-1], twin.path, len(known))
                new_tokens += len(ids) - len(known)
            twin.jobs.append(waiting.popleft())
            promised += job.tokens_left
        return pieces

    def _start(self, ids: Ints, known: Ints) -> _Sequence:
        self.cache.hold(known)
        slots = np.concatenate([known, self.cache.allocate(len(ids) - len(known))])
        # The last token is not indexed, since it is computed only after the pieces of the prompts
        # that follow.
        self.cache.index(ids[:-1], slots[:-1])
        self._sequences.append(
            _Sequence([], array("I", ids.tobytes()), array("I", slots.tobytes()))
        )
        self._batch = None
        return self._sequences[-1]

    def _new_batch(self) -> DecodeBatch:
        sequences = self._sequences
        room = max(len(each.ids) + job.tokens_left for each in sequences for job in each.jobs)
        paths = [each.path for each in sequences]
        batch = DecodeBatch(paths, room, self._network.device, self._key_bytes)
        self._sequences = [sequences[number] for number in batch.order]
        return batch

    def _one_pass_of(self, pieces: deque[PromptPiece]) -> list[PromptPiece]:
        taken, tokens = [], 0
        while pieces and tokens < self._tokens_per_pass:
            taken.append(pieces.popleft())
            tokens += len(taken[-1].ids)
        return taken

    def _forward(self, pieces: Sequence[PromptPiece], batch: DecodeBatch | None) -> Tensor:
        """Run one pass over the prompts' pieces and the batch's newest tokens.

        Returns the logits of the batch's rows. Without a batch, the pass only fills the cache.
        """
        newest = self._sequences if batch else []
        last = [len(sequence.ids) - 1 for sequence in newest]
        ids = [*(piece.ids for piece in pieces), id_array([each.ids[-1] for each in newest])]
        slots = [piece.path[piece.start :] for piece in pieces]
        slots.append(id_array([each.slots[-1] for each in newest]))
        starts = [*(piece.start for piece in pieces), *last]
        positions = ranges(starts, [len(piece.ids) for piece in pieces] + [1] * len(newest))
        self.computed_tokens += len(positions)

        network = self._network
        written = network.tensor(np.concatenate(slots))
        layers = network.config.num_hidden_layers
        plan = CachedPlan(self.cache, written, pieces, batch, network.dtype, layers)
        rows = np.arange(len(positions) - max(1, len(newest)), len(positions))
        return network.logits(np.concatenate(ids)[None], rows, plan, positions)


def _pieces(ids: Ints, slots: Ints, start: int) -> list[PromptPiece]:
    """Cut a prompt's ids from `start` on into pieces of at most `TOKENS_PER_PIECE` tokens."""
    stops = range(start + TOKENS_PER_PIECE, len(ids), TOKENS_PER_PIECE)
    bounds = zip([start, *stops], [*stops, len(ids)], strict=True)
    return [PromptPiece(ids[first:stop], slots[:stop]) for first, stop in bounds if first < stop]
