"""Grow one branch, in the child process, with the rollout loop that runs use."""

import asyncio
import dataclasses
from contextlib import AsyncExitStack

from forkgym.agents.token_policy import TokenPolicy
from forkgym.core.errors import ForkgymError
from forkgym.core.protocols import Policy
from forkgym.core.tree import ADDED, Turn
from forkgym.harness.rescore.playback import close
from forkgym.harness.rollout.branch import Node
from forkgym.harness.rollout.rollouts import Rollouts
from forkgym.harness.viewer.forking.branches import packed, unpacked_chain
from forkgym.harness.viewer.forking.changes import changed_environment, changed_models
from forkgym.harness.viewer.forking.job import Job
from forkgym.harness.viewer.forking.models import Models
from forkgym.harness.viewer.forking.replay import Tell, loaded_environment, replayed
from forkgym.harness.viewer.forking.tokens import fit_tokens, without_tokens
from forkgym.harness.viewer.forking.typed import TypedPolicy

_ANY_LENGTH = 2**31


async def grow(job: Job, models: Models, alone: asyncio.Lock, tell: Tell) -> None:
    """Do a job, and `tell` of each new turn. `alone` is held where episodes share state."""
    async with AsyncExitStack() as stack:
        tell(doing="Loading the environment")
        taskset, task = await loaded_environment(job, tell)
        if changed := changed_environment(job, taskset):
            tell(
                note=f"The environment has changed since the run ({', '.join(changed)}), so this "
                "branch may be graded otherwise than the stored episodes."
            )
        if taskset.exclusive:
            tell(doing="Waiting for another branch's environment")
            await stack.enter_async_context(alone)
        turns = unpacked_chain(job.turns)
        # Before the model loads, so that a divergence shows at once.
        tell(doing="Resetting the environment")
        node = await replayed(job, turns, taskset, task, tell)
        stack.push_async_callback(_close_unless_taken, node)

        budgets = job.config
        policy: Policy
        if job.reply:
            policy = TypedPolicy()
            # Without a model, the context's length is known only if the run has set it.
            budgets = budgets.model_copy(update={"max_context": budgets.max_context or _ANY_LENGTH})
        else:
            for name in await asyncio.to_thread(changed_models, job):
                tell(note=f"{name} is not the model that the run had: its files have changed.")
            policy = await stack.enter_async_context(models.lent(job.config, taskset.kind, tell))
        earlier = node.turn.lineage() if node.turn else []
        like = turns[-1] if job.replaces_last else None
        # Before `fit_tokens`, which may change the turns that this context continues.
        stored_context = like.full_context() if like and like.action_ids else None
        rewritten = set()
        if isinstance(policy, TokenPolicy):
            rewritten = fit_tokens(earlier, policy.renderer)

        rollouts = Rollouts(taskset.begin, policy, budgets, job.seed)
        origin = "typed" if job.reply else "resampled"
        branch = await stack.enter_async_context(rollouts.branch(node, origin, rank=job.rank))
        number = len(earlier) + 1
        while not branch.done:
            if not job.reply:
                tell(doing=f"Sampling turn {number}")
            turn = await branch.sample(like=like, reply=job.reply)
            if turn.error:  # nothing was played, so the branch can go on from where it is
                raise ForkgymError(turn.error)
            if like and job.is_runs_model and stored_context and turn.action_ids:
                _tell_of_context(stored_context, turn, tell)
            tell(doing=f"Playing turn {number}")
            await branch.commit(turn)
            turn.marks[ADDED] = job.label
            tell(turn=packed(_as_kept(turn, job, rewritten)))
            if job.reply:
                return
            like, number = None, number + 1
        if branch.last and ADDED not in branch.last.marks:  # the environment did not reset
            raise ForkgymError(branch.last.error)


def _tell_of_context(stored: list[int], turn: Turn, tell: Tell) -> None:
    """A replay compares only messages, which a changed template may turn into other tokens."""
    if turn.full_context() != stored:
        tell(
            note="The model saw the same messages as in the replaced turn, but in other tokens. "
            "Its chat template may have changed, or may hold today's date."
        )


def _as_kept(turn: Turn, job: Job, rewritten: set[Turn]) -> Turn:
    """A new turn with only such tokens as the page can spell, and can trace back to the root."""
    if not job.is_runs_model:
        return without_tokens(turn)
    if turn.extends and rewritten and turn.rank:  # the shown parent's tokens are not those seen
        return dataclasses.replace(turn, extends=None, context_ids=turn.full_context())
    return turn


async def _close_unless_taken(node: Node) -> None:
    if node.live:
        await close(node.live)
