"""What the page may have done, if the viewer was started with --fork. Each is a POST."""

import shlex
from collections.abc import Callable, Mapping
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.settings import Settings, checked
from forkgym.core.tree import Episode, learnable_turns
from forkgym.harness.viewer.forking import demonstrations
from forkgym.harness.viewer.forking.branches import StoredBranch, packed, past_of
from forkgym.harness.viewer.forking.folder import BranchFolder
from forkgym.harness.viewer.forking.forker import Forker
from forkgym.harness.viewer.forking.graft import ShownBranch, branches_below
from forkgym.harness.viewer.forking.job import Job
from forkgym.harness.viewer.forking.point import ForkPoint, has_advised_opening
from forkgym.harness.viewer.forking.settings import ModelChoice, branch_config, model_label
from forkgym.harness.viewer.forking.typed import TypedReply
from forkgym.harness.viewer.workbench import ShownTree, Workbench

Body = Mapping[str, Any]


class _Fork(Settings):
    run: str
    tree: str
    turn: str
    after: bool = False
    """Whether the branch follows the turn. Otherwise it takes the turn's place."""
    reply: TypedReply | None = None
    model: ModelChoice | None = None


class _OfBranch(Settings):
    run: str
    tree: str
    branch: int


class _Save(_OfBranch):
    file: str
    first_learnt: int
    """The number of the first turn that is trained on, from 1."""
    even_if_unsolved: bool = False


def fork(workbench: Workbench, forker: Forker, body: Body) -> dict[str, Any]:
    """Start a branch, or go on with one that has not ended. Returns its id."""
    asked = checked(_Fork, body)
    if (asked.reply is None) == (asked.model is None):
        raise UsageError("Give a reply or a model.")
    run = workbench.run(asked.run)
    with forker.lock:
        shown = workbench.tree(asked.run, asked.tree)
        tree, options = shown.tree, forker.options
        point = ForkPoint.at(tree, shown.turn(asked.turn), after=asked.after)
        turns = [*point.earlier, *filter(None, [point.like])]
        job_id = forker.new_id()
        config = branch_config(run, shown.set, tree, asked.model, options)
        job = Job(
            id=job_id,
            run=run,
            config=config,
            task=tree.task,
            seed=tree.meta["seed"],
            turns=[packed(turn) for turn in point.for_replay()],
            replaces_last=point.like is not None,
            is_advised=bool(turns) and has_advised_opening(tree, turns[0]),
            rank=_rank(point, job_id),
            reply=asked.reply.message() if asked.reply else None,
            label=model_label(run, asked.model, config) if asked.model else "typed",
            is_runs_model=asked.model is not None and asked.model.source == "run",
            ignore=options.ignore,
            repeat_effects=options.repeat_effects,
        )
        branch = _branch_to_extend(shown, point, forker) or StoredBranch(
            id=job_id,
            run=str(run.folder.resolve()),
            parent=shown.ids[point.parent] if point.parent else None,
            past=past_of(tree, point.parent),
        )
        forker.start(asked.run, job, branch, BranchFolder.of(run, asked.tree))
    return {"branch": branch.id}


def _rank(point: ForkPoint, job_id: int) -> int:
    """A rank after all others. A root's also says which attempt of its sample it is."""
    attempts: int = point.tree.meta.get("attempts", 1)
    attempt = point.like.rank % attempts if point.like and not point.parent else 0
    return job_id * attempts + attempt


def _branch_to_extend(shown: ShownTree, point: ForkPoint, forker: Forker) -> StoredBranch | None:
    """A copy of the branch at whose idle end the point is, if there is one."""
    if point.replaced:
        return None
    for branch in shown.branches:
        if branch.turns[-1:] == [point.parent] and branch.stored.id not in forker.doing():
            return branch.stored.model_copy(update={"error": None, "divergence": None}, deep=True)
    return None


def stop(workbench: Workbench, forker: Forker, body: Body) -> dict[str, Any]:
    """Stop a growing branch."""
    forker.stop(checked(_OfBranch, body).branch)
    return {}


def delete(workbench: Workbench, forker: Forker, body: Body) -> dict[str, Any]:
    """Delete a branch, with those that leave it."""
    asked = checked(_OfBranch, body)
    folder = BranchFolder.of(workbench.run(asked.run), asked.tree)
    with forker.lock:
        shown = workbench.tree(asked.run, asked.tree)
        branch = _branch(shown, asked.branch)
        doomed = [each.stored.id for each in [branch, *branches_below(shown.branches, branch)]]
        if not forker.doing().keys().isdisjoint(doomed):
            raise UsageError("The branch, or one that leaves it, is growing. Stop it first.")
        for branch_id in reversed(doomed):
            folder.delete(branch_id)
    return {}


def save(workbench: Workbench, forker: Forker, body: Body) -> dict[str, Any]:
    """Save a branch as a demonstration. Returns what happened, and the flag that trains on it."""
    asked = checked(_Save, body)
    with forker.lock:
        shown = workbench.tree(asked.run, asked.tree)
        branch = _branch(shown, asked.branch)
        if asked.branch in forker.doing():
            raise UsageError("The branch is growing. Wait for its end, or stop it.")
        run = workbench.run(asked.run)
        if refusal := demonstrations.refusal(run, shown.set, shown.tree, branch.turns):
            raise UsageError(refusal)
        if not (Episode.ending_at(branch.turns[-1]).is_good() or asked.even_if_unsolved):
            raise UsageError("The episode has not succeeded. Confirm that it is to be imitated.")
        turns = learnable_turns(Episode.ending_at(branch.turns[-1]))
        if not 1 <= asked.first_learnt <= len(turns):
            raise UsageError(f"The first turn to learn must be from 1 to {len(turns)}.")
        saved = demonstrations.demonstration(shown.tree, turns, asked.first_learnt, asked.branch)
        path, result = demonstrations.save(saved, asked.file)
    return {"result": result, "flag": shlex.join(["--demonstrations", str(path)])}


def _branch(shown: ShownTree, branch_id: int) -> ShownBranch:
    for branch in shown.branches:
        if branch.stored.id == branch_id:
            return branch
    raise UsageError("This tree has no such branch.")


ACTIONS: dict[str, Callable[[Workbench, Forker, Body], dict[str, Any]]] = {
    "fork": fork,
    "stop": stop,
    "delete": delete,
    "save": save,
}
