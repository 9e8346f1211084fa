"""Save a branch's episode to a file of trees that `forkgym sft` imitates.

A tree keeps its task, so a run that holds that task out knows to skip it. A chat would not.
"""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from forkgym.core import tree_format
from forkgym.core.errors import UsageError
from forkgym.core.redaction import masked
from forkgym.core.task import digest
from forkgym.core.tree import (
    APPROVED,
    CONTEXT_ONLY,
    UNFINISHED,
    Episode,
    Tree,
    Turn,
    learnable_turns,
)
from forkgym.envs.data.splits import is_held_out
from forkgym.harness.runs import atomic
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.tasksets.seeded import is_held_out_seed
from forkgym.harness.viewer.forking.point import has_advised_opening

_SAVED = "kind prompt tools message observation reward rewards terminated success".split()
_BRANCH = "branch"
"""The key in a saved tree's `meta` of the branch that it came from."""


def refusal(run: StoredRun, set_name: str, tree: Tree, branch: list[Turn]) -> str | None:
    """Why the episode that ends with a branch's turns cannot be a demonstration, if it cannot."""
    is_of_a_split = is_held_out(tree.task) or is_held_out_seed(tree.task)
    if set_name == "validation" or is_of_a_split or run.plays_only_held_out_tasks:
        return (
            "This task is held out, and training on it would spoil its score. Fork a training "
            "step, or an evaluation with --split train."
        )
    turns = learnable_turns(Episode.ending_at(branch[-1])) if branch else []
    if not any(turn in branch for turn in turns):
        return "The branch has no whole reply to learn."
    has_later_advice = any(turn.prompt for turn in turns[1:] if turn.kind == "action")
    if has_later_advice or has_advised_opening(tree, turns[0]):
        return (
            "This episode's prompt holds advice from an earlier attempt, which the trained model "
            "would lack. Fork a first attempt."
        )
    return None


def demonstration(tree: Tree, turns: list[Turn], first_learnt: int, branch_id: int) -> Tree:
    """An episode as a tree without tokens. Turns before the number `first_learnt` carry no loss."""
    said = [message.to_dict() for message in turns[-1].conversation()]
    meta = {APPROVED: digest(tree.task.key, said, first_learnt), _BRANCH: branch_id}
    saved, last = Tree(tree.task, meta=meta), None
    for number, turn in enumerate(turns, 1):
        marks = {"cue": turn.marks["cue"]} if "cue" in turn.marks else {}
        if number < first_learnt or UNFINISHED in turn.marks:
            marks[CONTEXT_ONLY] = True
        fields = {name: getattr(turn, name) for name in _SAVED}
        last = saved.add(Turn(parent=last, marks=marks, **fields))
    return saved


def save(saved: Tree, given: str) -> tuple[Path, str]:
    """Add a demonstration to a file, in place of any earlier one of its branch.

    Returns:
        The file, and `added`, `replaced` or `known`, which means that it held the same already.

    Raises:
        UsageError: If the file is in a run, or holds anything but such demonstrations.
    """
    path = _destination(given)
    lines = _lines_of(path)
    if any(meta[APPROVED] == saved.meta[APPROVED] for meta, _ in lines):
        return path, "known"
    others = [line for meta, line in lines if meta.get(_BRANCH) != saved.meta[_BRANCH]]
    data = json.loads(tree_format.dumps(saved))
    data["turns"] = masked(data["turns"])  # an earlier version stored keys
    with atomic.replacing(path) as file:
        file.writelines(f"{line}\n" for line in [*others, json.dumps(data)])
        if path.exists():
            shutil.copymode(path, file.name)
    return path, "added" if len(others) == len(lines) else "replaced"


def _destination(given: str) -> Path:
    name = given.strip().strip("\"'")  # a file manager copies a path with quotes
    if not name.lower().endswith(".jsonl") or "\0" in name:
        raise UsageError("Give a file whose name ends in .jsonl.")
    path = atomic.destination(os.path.realpath(os.path.expanduser(name)))
    for folder in path.parents:
        if _is_run(folder):
            raise UsageError(f"{path} is in the run {folder}, which is never changed.")
    return path


def _is_run(folder: Path) -> bool:
    if not os.path.isfile(folder / "config.toml"):
        return False
    try:
        StoredRun.open(folder)
    except UsageError:  # the file may be the user's own settings
        return (folder / "trees.jsonl").exists()
    return True


def _lines_of(path: Path) -> list[tuple[dict[str, Any], str]]:
    """The demonstrations that a file holds already, each as its `meta` and its line."""
    if not path.exists():
        return []
    lines = []
    with path.open("rb") as file:
        for number, written in enumerate(file, 1):
            try:
                if line := written.decode("utf-8-sig").strip():
                    lines.append((_approved_meta(line), line))
            except ValueError as error:
                raise UsageError(
                    f"{path} holds something other than the viewer's demonstrations, in line "
                    f"{number} ({error}). Mend that, or give another name."
                ) from None
    return lines


def _approved_meta(line: str) -> dict[str, Any]:
    meta = tree_format.loads(line).meta
    if APPROVED not in meta:
        raise ValueError("it is a run's tree")
    return meta
