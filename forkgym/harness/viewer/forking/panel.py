"""What the page's panel for forking shows. Nothing here runs an environment or a model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from forkgym.core.errors import UsageError
from forkgym.core.redaction import masked
from forkgym.core.tree import ADDED, Episode, learnable_turns, offered
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer.forking.folder import BranchFolder
from forkgym.harness.viewer.forking.graft import ShownBranch, branches_below
from forkgym.harness.viewer.workbench import ShownTree, Workbench


def fork_point(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """What the form needs in order to fork at a turn, or the `refusal` to do so."""
    if workbench.forker is None:
        return {"is_on": False}
    # Only now, since they take a while to import.
    from forkgym.harness.viewer.forking import settings, typed
    from forkgym.harness.viewer.forking.point import ForkPoint

    run, shown = workbench.run(query["run"]), workbench.tree(query["run"], query["tree"])
    turn = shown.turn(query["turn"])
    try:
        ForkPoint.at(shown.tree, turn, after=False)
        settings.environment_settings(run, shown.set, workbench.forker.options)
    except UsageError as error:
        return {"is_on": True, "refusal": str(error)}
    tools = [] if turn.kind == "summary" else offered(turn)
    next_tools = offered(turn.children[0] if turn.children else turn)
    answer = {
        "is_on": True,
        "number": len(turn.lineage()),
        "is_summary": turn.kind == "summary",
        "has_ended": turn.done,
        "is_leaf": not turn.children,
        "reply": typed.TypedReply.like(turn.message, tools).model_dump(),
        "tools": [call.model_dump() for call in typed.blank_calls(tools)],
        "next_tools": [call.model_dump() for call in typed.blank_calls(next_tools)],
        "temperature": settings.sampling_of(run, shown.tree).get("temperature", 1),
    }
    return dict(masked(answer))


def branches(workbench: Workbench, query: Mapping[str, str]) -> dict[str, Any]:
    """A tree's branches, newest first, and the run's models, which change while it trains."""
    # Before the tree is read, or a branch could seem to have stopped short of its last turns.
    doing = workbench.forker.doing() if workbench.forker else {}
    run, shown = workbench.run(query["run"]), workbench.tree(query["run"], query["tree"])
    here = str(run.folder.resolve())
    rows = []
    for branch in reversed(shown.branches):
        elsewhere = branch.stored.run if branch.stored.run != here else None
        if branch.is_orphan and elsewhere:  # it belongs to a repeat of this run
            continue
        row = _row(shown, branch) | {"doing": doing.get(branch.stored.id), "elsewhere": elsewhere}
        if workbench.forker:
            row["saving"] = _saving(run, shown, branch)
        rows.append(row)
    answer: dict[str, Any] = {"branches": rows, "folder": str(BranchFolder.of(run, shown.key).path)}
    if workbench.forker:
        from forkgym.harness.viewer.forking.settings import own_models

        answer |= {"models": [*own_models(run).items()], "file": _usual_file(workbench)}
    return dict(masked(answer))


def _row(shown: ShownTree, branch: ShownBranch) -> dict[str, Any]:
    stored, turns = branch.stored, branch.turns
    earlier = branch.parent.lineage() if branch.parent else []
    below = branches_below(shown.branches, branch)
    error = stored.error
    if branch.is_orphan and not error:
        error = "The run no longer has the episode that this branch left."
    return {
        "id": stored.id,
        "first": len(earlier) + 1,
        "turns": [shown.ids[turn] for turn in turns],
        "stored_turns": len(stored.turns),
        "parent": stored.parent,
        "by": [*dict.fromkeys(turn.marks.get(ADDED) for turn in turns)],
        "notes": stored.notes,
        "error": error,
        "divergence": stored.divergence and stored.divergence.model_dump(),
        "way": [shown.ids[turn] for turn in [*earlier, *turns]] if stored.divergence else [],
        "below": len(below),
        "turns_below": [shown.ids[turn] for each in below for turn in each.turns],
        **(_ending(Episode.ending_at(turns[-1])) if turns else {}),
    }


def _ending(episode: Episode) -> dict[str, Any]:
    last = episode.last
    if last.error:
        outcome = "error"
    elif not last.done:
        outcome = "unfinished"
    elif episode.is_good():
        outcome = "solved"
    elif last.truncated:
        outcome = "truncated"
    else:
        outcome = "ended" if last.success is None else "failed"
    return {"outcome": outcome, "reward": episode.reward, "reason": last.error or last.reason}


def _saving(run: StoredRun, shown: ShownTree, branch: ShownBranch) -> dict[str, Any]:
    """Why a branch cannot be saved, or else how many of its episode's turns would be."""
    from forkgym.harness.viewer.forking import demonstrations

    if refusal := demonstrations.refusal(run, shown.set, shown.tree, branch.turns):
        return {"refusal": refusal}
    turns = learnable_turns(Episode.ending_at(branch.turns[-1]))
    return {"turns": len(turns), "is_scored_here": run.kind == "eval"}


def _usual_file(workbench: Workbench) -> str:
    """A file in the working folder or, if that is inside the viewed run, beside the run."""
    folder, viewed = Path.cwd(), workbench.folder.resolve()
    if (viewed / "config.toml").is_file() and folder.is_relative_to(viewed):
        folder = viewed.parent
    return str(folder / "demonstrations.jsonl")
