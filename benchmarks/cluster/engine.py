"""The timing of a GPU that batches continuously, with no model behind it."""

import asyncio
import heapq
import itertools
import time
import zlib
from collections import deque
from dataclasses import dataclass, field

_BLOCK_BYTES = 1024
_CACHED_BLOCKS = 2**20


@dataclass(frozen=True)
class Delays:
    """How long the engine takes. The defaults are a guess at an 8B model on one H100."""

    step_ms: float = 10.0
    """One decoding step, whatever its batch."""
    sequence_ms: float = 0.1
    """What each running sequence adds to a step."""
    prefill_ms: float = 0.03
    """One prompt token that is not in the prefix cache."""
    max_running: int = 256
    """Further requests wait in a queue."""


@dataclass(eq=False)
class Sequence:
    """One request in the engine. `ended` gets how many tokens it was given, and by what weights."""

    new_prompt_tokens: int
    length: int
    ended: asyncio.Future[tuple[int, int]] = field(default_factory=asyncio.Future)
    first_step: int = 0


class Engine:
    """Admits sequences up to a cap, and gives each running one a token in every step."""

    def __init__(self, delays: Delays) -> None:
        self.delays = delays
        self.weights = 0
        """The number of the full weights that it holds."""
        self.is_paused = False
        self.is_hung = False
        self.generated_tokens = 0
        self.prefilled_tokens = 0
        self.busy_seconds = 0.0
        self.waiting: deque[Sequence] = deque()
        self.running: set[Sequence] = set()
        self._ends: list[tuple[int, int, Sequence]] = []
        self._numbers = itertools.count()
        self._step = 0
        self._cache: set[int] = set()
        self._has_work = asyncio.Event()

    def uncached_share(self, model: str, prompt: bytes) -> float:
        """The share of a prompt's JSON text that the prefix cache lacks. It is then cached."""
        if len(self._cache) > _CACHED_BLOCKS:
            self.clear_cache()
        key, cached, view = zlib.crc32(model.encode()), 0, memoryview(prompt)
        for end in range(_BLOCK_BYTES, len(prompt) + 1, _BLOCK_BYTES):
            key = zlib.crc32(view[end - _BLOCK_BYTES : end], key)
            if key in self._cache and cached == end - _BLOCK_BYTES:
                cached = end
            self._cache.add(key)
        return 1 - cached / len(prompt)

    def clear_cache(self) -> None:
        self._cache.clear()

    async def generate(self, sequence: Sequence) -> tuple[int, int]:
        """Wait for a sequence's end. Cancelling this drops it, as a closed connection does."""
        self.waiting.append(sequence)
        self._has_work.set()
        try:
            return await sequence.ended
        finally:
            self.running.discard(sequence)

    def pause(self) -> None:
        """End every sequence with its tokens so far. New ones wait until `resume`."""
        self.is_paused = True
        for sequence in self.running:
            self._end(sequence, self._step - sequence.first_step)
        for sequence in self.waiting:
            self._end(sequence, 0)
        self.running.clear()
        self.waiting.clear()
        self._ends.clear()
        self.clear_cache()

    def resume(self) -> None:
        self.is_paused = False
        self._has_work.set()

    def hang(self, is_hung: bool) -> None:
        """Stop making steps, as a broken engine does, or go on."""
        self.is_hung = is_hung
        self._has_work.set()

    async def run(self) -> None:
        """Make steps for ever."""
        due = time.monotonic()
        while True:
            while self.is_paused or self.is_hung or not (self.running or self.waiting):
                self._has_work.clear()
                await self._has_work.wait()
                due = time.monotonic()
            prefilled = self._admit()
            delays = self.delays
            decoding = delays.step_ms + delays.sequence_ms * len(self.running)
            seconds = (decoding + delays.prefill_ms * prefilled) / 1000
            self.busy_seconds += seconds
            # Against a deadline, so that the lateness of many short sleeps does not add up.
            due += seconds
            await asyncio.sleep(due - time.monotonic())
            self._advance(is_instant=not decoding)

    def _admit(self) -> int:
        prefilled = 0
        while self.waiting and len(self.running) < self.delays.max_running:
            sequence = self.waiting.popleft()
            if sequence.ended.done():
                continue
            sequence.first_step = self._step
            self.running.add(sequence)
            end = self._step + sequence.length
            heapq.heappush(self._ends, (end, next(self._numbers), sequence))
            prefilled += sequence.new_prompt_tokens
        self.prefilled_tokens += prefilled
        return prefilled

    def _advance(self, is_instant: bool) -> None:
        steps = self._ends[0][0] - self._step if is_instant and self._ends else 1
        self._step += steps
        self.generated_tokens += steps * len(self.running)
        while self._ends and self._ends[0][0] <= self._step:
            *_, sequence = heapq.heappop(self._ends)
            self.running.discard(sequence)
            self._end(sequence, sequence.length)

    def _end(self, sequence: Sequence, tokens: int) -> None:
        if not sequence.ended.done():
            sequence.ended.set_result((tokens, self.weights))
