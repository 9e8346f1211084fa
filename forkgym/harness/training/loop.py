"""The training loop. `TrainingLoop.step` is one whole step."""

import asyncio
import gc
import time
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from forkgym.core.concurrency import uninterrupted
from forkgym.core.garbage import full_collections_postponed
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.console import Console
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.training import stopping
from forkgym.harness.training.algorithm import Algorithm
from forkgym.harness.training.batch import Batch
from forkgym.harness.training.checkpointer import Checkpointer
from forkgym.harness.training.collector import RolloutCollector
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.step_clock import StepClock
from forkgym.harness.training.step_log import StepLog
from forkgym.harness.training.updater import Updater
from forkgym.harness.training.validation import Validator


@dataclass
class TrainingLoop:
    """Makes a run's steps. It does not know which method it runs."""

    config: TrainConfig
    algorithm: Algorithm
    state: TrainState
    model: TrainedModel
    collector: RolloutCollector
    updater: Updater
    validator: Validator
    log: StepLog
    clock: StepClock
    checkpointer: Checkpointer
    console: Console
    out: Path
    """The `--out` that resumes this run: its folder or, for a warm start, the folder around it."""
    unused_tokens: int = 0
    """The tokens that an asynchronous run had sampled for further steps when it ended."""

    async def step(self) -> None:
        """Sample a batch of trees with the current weights, and learn from it."""
        self.log.begin_step()
        self.algorithm.begin_step(self.state.step + 1, self.config.steps)
        with self.clock.part("weights"):
            # If the servers then fail their check, the run stops before the batch is used.
            await self.model.sync_weights(on_loaded=self.collector.start_batch)
        self.collector.start_batch()
        await self._store_last_step()  # if it was left until the servers had work again
        if self.collector.workers:
            gc.collect()  # frees the last step's trees, at a time when no server waits for that
        batch = await self.collector.next_batch()
        # Ctrl-C waits for the update, so that there is a whole step to save.
        await uninterrupted(self._learn_from(batch))

    async def _learn_from(self, batch: Batch) -> None:
        with self.clock.part("weights"):
            await self.model.make_room_to_learn()
        with self.checkpointer.changing(), full_collections_postponed():
            credited = await self.updater.assign_credit(batch)
            async with self.log.storing(batch):
                metrics = await self.updater.update(batch, credited)
            row = await self.log.record_step(batch, metrics | self.collector.end_step(batch))
        self.log.show_step(batch, row)

    async def train(self, deadline: float) -> None:
        """Make steps until the run is complete, or `time.monotonic()` has passed the deadline.

        After an error or a Ctrl-C, the last whole step is saved where that is still possible.
        """
        try:
            if self.validator.is_due:
                await self._validate()
            bar = self.console.bar("steps", self.config.steps, self.state.step)
            # If workers play the episodes, `step` collects this process's garbage itself.
            gc_control = full_collections_postponed() if self.collector.workers else nullcontext()
            with bar as advance, gc_control:
                while not self.reached_limit() and time.monotonic() < deadline:
                    await self.step()
                    advance()
                    if not self._can_store_while_sampling():
                        await self._store_last_step()
                    if self.validator.is_due:
                        await self._validate()
            self.unused_tokens = self.collector.unused_tokens
            await self.collector.close()
            await self._validate()
            self.state.ends_on = stopping.step_to_end_on(self.config, self.state)
            await self._save()
            self.log.end_run()
        except (Exception, asyncio.CancelledError):
            await self.collector.close()
            if self.checkpointer.can_save and self.state.step:
                await self._save()
                self.console.say(
                    f"Step {self.state.step} is saved. To resume, run the same command with "
                    f"--out {self.out}"
                )
            raise

    def _can_store_while_sampling(self) -> bool:
        """Whether the step's files and checkpoint can wait until the next batch has begun."""
        if self.model.served_weights is None:  # the built-in sampler would have to wait for them
            return False
        # Saving may need the memory that the servers on a shared card take back when they wake.
        return self.model.served_weights.leave_room_to_save or not self.checkpointer.is_due

    async def _store_last_step(self) -> None:
        """Write the last step's files, and its checkpoint if one is due, unless that is done."""
        if not self.log.has_unwritten_step:
            return
        if self.checkpointer.is_due:
            await self._save()
        else:
            await uninterrupted(self._write_files())

    async def _write_files(self) -> None:
        with self.checkpointer.changing():
            await self.log.write_step()

    async def _save(self) -> None:
        """Write a checkpoint, after the files of its step, with which it must agree."""
        await uninterrupted(self._write_files())
        with self.clock.part("checkpoint"):
            await self.checkpointer.save()

    async def _validate(self) -> None:
        await self._store_last_step()
        with self.clock.part("validation"):
            await self.validator.validate()
        self.algorithm.observe_validations(self.state.validations, self.config.validation.every)

    def reached_limit(self) -> str | None:
        """The name of the setting by which the run is complete, or None if it is not."""
        if self.state.step >= self.config.steps:
            return "steps"
        token_limit = self.config.token_limit
        if token_limit and self.state.sampled_tokens >= token_limit:
            return "token_limit"
        if 0 < self.config.patience <= self.state.idle_steps:
            return "patience"
        return None
