"""What a run records and shows about its steps and validations."""

import contextlib
import copy
import logging
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from forkgym.core.concurrency import taking_turns
from forkgym.core.tree import Tree
from forkgym.harness.console import Console, headline
from forkgym.harness.metrics import stats
from forkgym.harness.runs.checkpoints import TrainState
from forkgym.harness.training import stopping
from forkgym.harness.training.batch import Batch
from forkgym.harness.training.diagnostics import Diagnostics
from forkgym.harness.training.loggers import Track
from forkgym.harness.training.model import TrainedModel
from forkgym.harness.training.plan import Plan
from forkgym.harness.training.step_clock import StepClock
from forkgym.harness.training.step_files import Unwritten, append_row
from forkgym.harness.training.time_report import TimeReport

log = logging.getLogger(__name__)

Row = dict[str, Any]
"""A line of `metrics.jsonl` or of `validation.jsonl`. docs/formats.md describes its keys."""
_SCORES = ("mean_reward", "success_rate", "mean_reward_with_errors", "success_rate_with_errors")


class StepLog:
    """Writes to the run's files, its state, the console, and the loggers that `track` names."""

    def __init__(
        self,
        plan: Plan,
        model: TrainedModel,
        state: TrainState,
        folder: Path,
        console: Console,
        track: Track,
        clock: StepClock,
    ) -> None:
        self._config, self._algorithm = plan.config, plan.algorithm
        self._model, self._state, self._folder = model, state, folder
        self._console, self._track = console, track
        self._diagnostics = Diagnostics(str(model.network.dtype).removeprefix("torch."))
        self._step_began = self._cpu_began = 0.0
        self._remark: str | None = None
        self._unwritten_trees = Unwritten(folder / "trees.jsonl", [])
        self._unwritten_row: Row | None = None
        self._clock = clock
        self.time_report = TimeReport(plan.config, is_on_gpu=model.network.device.type != "cpu")

    def begin_step(self) -> None:
        self._step_began, self._cpu_began = time.monotonic(), time.process_time()

    def storing(self, batch: Batch) -> contextlib.AbstractAsyncContextManager[None]:
        """Hold this around the update on a batch, whose trees must have their advantages.

        An asynchronous learner may never wait for a batch, and so has no better time for writing
        the trees than its update. If that fails, resuming cuts them off again.
        """
        if batch.demonstrations and batch.trees:
            imitated = [tree.task.fingerprint for tree in batch.demonstrations]
            batch.trees[0].meta["imitated"] = imitated
        self._unwritten_trees = Unwritten(self._folder / "trees.jsonl", batch.trees)
        keep = self._config.sampling.top_logprobs
        has_candidates = self._algorithm.budgets(self._config).sampling.top_logprobs > keep
        if has_candidates or not self._config.staleness:
            return contextlib.nullcontext()
        return self._unwritten_trees.written_meanwhile()

    async def record_step(self, batch: Batch, metrics: Row) -> Row:
        """Count a step as done, and return its row. `write_step` must come before a checkpoint."""
        row = await self._row(batch, metrics)
        _drop_candidates(batch.trees, keep=self._config.sampling.top_logprobs)
        self._unwritten_row = row
        state = self._state
        state.step, state.version = batch.step, self._model.network.version
        state.sampled_tokens += row["sampled_tokens"]
        needs_advantages = self._algorithm.learns_from_rewards and not row.get("warming_up")
        is_idle = needs_advantages and not any(map(stopping.has_advantage, batch.trees))
        state.idle_steps = state.idle_steps + 1 if is_idle else 0
        state.ends_on = None
        observe = self._algorithm.growth_contract.observe
        self._remark = observe(batch.trees) if observe else None
        # A copy, since the next batch may begin to change the parts before the state is saved.
        state.parts = copy.deepcopy(self._algorithm.state_dict())
        times = self._clock.lap(batch.wait)
        self.time_report.add_step(times)
        row |= times.figures()
        return row

    @property
    def has_unwritten_step(self) -> bool:
        return self._unwritten_row is not None

    async def write_step(self) -> None:
        """Append the last recorded step's trees and row to the run's files, unless that is done."""
        row, self._unwritten_row = self._unwritten_row, None
        if row is not None:
            await self._unwritten_trees.write()
            await append_row(self._folder / "metrics.jsonl", row)

    def end_run(self) -> None:
        """Count the time since the last step, such as that of the last validation."""
        self.time_report.add_rest(self._clock.lap())

    def show_step(self, batch: Batch, row: Row) -> None:
        """Print a step's line and any warnings, and pass its row to the loggers."""
        by_rewards = self._algorithm.learns_from_rewards
        figures = [f"step {batch.step}/{self._config.steps}", headline(row)]
        for key in ("critic_loss", "loss", "teacher_kl"):
            # A policy gradient's loss says nothing about how well a run is going.
            if key in row and not (key == "loss" and by_rewards):
                figures.append(f"{key} {row[key]:.3f}")
        if skipped := sum(row.get("skipped_demonstrations", {}).values()):
            figures.append(f"skipped {skipped}")
        figures.append(f"{time.monotonic() - self._step_began:.1f} s")
        self._console.say("  ".join(figures))
        self._console.members(row)
        for line in self.time_report.lines_if_due():
            self._console.say(f"  {line}")
        if self._remark:
            self._console.say(self._remark)
        if row["errors"]:
            self._console.say(f"  first error: {row['first_error']}")
        if row["crashes"]:
            self._console.say(f"  first crash: {next(iter(row['crashes_by']))}")
        for warning in self._diagnostics.warnings(row, batch.trees, by_rewards=by_rewards):
            log.warning("Warning: %s", warning)
        self._track("train", row)

    async def record_validation(self, trees: Sequence[Tree], row: Row) -> None:
        await Unwritten(self._folder / "validation_trees.jsonl", trees).write()
        await append_row(self._folder / "validation.jsonl", row)
        self._state.validations.append(row)

    def show_validation(self, row: Row) -> None:
        self._console.say(f"validation at step {row['step']}  {headline(row)}")
        self._console.members(row)
        self._track("validation", row)

    async def _row(self, batch: Batch, metrics: Row) -> Row:
        summary = stats.Summary()
        async for tree in taking_turns(batch.trees):
            summary.add(tree)
        row = {"step": batch.step, **summary.figures(), **summary.whole.growth_figures(), **metrics}
        # These were sampled too, although they are in no tree.
        row["sampled_tokens"] += row.get("proposed_tokens", 0) + row.get("surveyed_tokens", 0)
        if not self._algorithm.samples:
            # The scores would be the demonstrations', and look like the model's.
            for figures in (row, *row.get("by_env", {}).values()):
                figures |= dict.fromkeys(_SCORES) | {"mean_rewards": {}}
        row["rollout_seconds"] = batch.ready_at - self._step_began
        row["update_seconds"] = time.monotonic() - batch.ready_at
        row["cpu_seconds"] = time.process_time() - self._cpu_began
        return row


def _drop_candidates(trees: Sequence[Tree], keep: int) -> None:
    """Drop the top log-probabilities that only the growth rule needed, since they would fill most
    of `trees.jsonl`. The user asked for `keep` of them at each token."""
    for tree in trees:
        tree.meta["sampling"] = tree.meta["sampling"] | {"top_logprobs": keep}
        for turn in tree.turns():
            turn.top_logprobs = [top[:keep] for top in turn.top_logprobs] if keep else []
