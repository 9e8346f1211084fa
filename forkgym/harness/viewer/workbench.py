"""The runs below a folder, with their indexes and trees. Every question starts here."""

import functools
import os
import threading
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from forkgym.core import tree_format
from forkgym.core.errors import UsageError
from forkgym.core.redaction import remember_secrets
from forkgym.core.tree import Tree, Turn, values_below
from forkgym.harness.runs.folder import StoredRun
from forkgym.harness.viewer import links
from forkgym.harness.viewer.forking.folder import BranchFolder
from forkgym.harness.viewer.forking.graft import ShownBranch, grafted
from forkgym.harness.viewer.index.background import Indexer
from forkgym.harness.viewer.index.run_index import Location, RunIndex
from forkgym.harness.viewer.index.writer import signature
from forkgym.harness.viewer.runs.discovery import find_runs

if TYPE_CHECKING:
    from forkgym.harness.viewer.forking.forker import Forker

_TREES_KEPT = 4
_SECONDS_FOR_THE_INDEX = 0.5


@dataclass(frozen=True)
class ShownTree:
    """A tree as the page shows it. It is shared between threads, so nobody may change it."""

    key: str
    set: str
    """`trees` or `validation`."""
    tree: Tree
    ids: dict[Turn, str]
    """Each turn's name in links, depth first."""
    values: dict[Turn, float]
    """The mean reward of the stored episodes that pass through each turn."""
    version: str
    """Text that changes whenever the tree does."""
    added: frozenset[Turn] = frozenset()
    """The turns that were made in the viewer, and are not in the run's files."""
    branches: tuple[ShownBranch, ...] = ()
    """The branches that those turns make up, oldest first."""

    def turn(self, turn_id: str) -> Turn:
        """The turn with this id. Raises `UsageError` if the tree has none."""
        for turn, own_id in self.ids.items():
            if own_id == turn_id:
                return turn
        raise UsageError("This tree has no such turn.")


class Workbench:
    """Reads the runs below a folder, even while they are going. Any thread may use it."""

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        in_background: bool = False,
        with_branches: bool = True,
    ) -> None:
        """Raises `UsageError` if there is no run.

        With `in_background`, indexes fill on a thread, and answers come from what they hold so far.
        With `with_branches`, trees have the branches that the user has made in the viewer.
        """
        self.folder = Path(folder).expanduser()
        self._names = find_runs(self.folder)
        if not self._names:
            raise UsageError(f"There is no run in or below {self.folder}: none has a config.toml.")
        if self._names == ["."]:
            self.run(".")  # so that the command refuses what its only page could not show
        self._indexer = Indexer() if in_background else None
        self._indexes: dict[str, tuple[str, RunIndex]] = {}
        """Each run's index, after the signature of the config for which it was opened."""
        self._opening_index, self._reading_tree = threading.Lock(), threading.Lock()
        self._stored_tree = functools.lru_cache(_TREES_KEPT)(_read_tree)
        self._grafted_tree = functools.lru_cache(_TREES_KEPT)(self._graft)
        self._with_branches = with_branches
        self.forker: Forker | None = None
        """Grows new branches. Without it, forking is off."""

    def names(self) -> list[str]:
        """The runs' paths relative to the folder, looked for afresh."""
        self._names = find_runs(self.folder)
        return self._names

    def has(self, name: str) -> bool:
        """Whether there is a run of this name."""
        is_still_there = name in self._names and (self.folder / name).is_dir()
        return is_still_there or name in self.names()

    def run(self, name: str) -> StoredRun:
        """A run's config, read afresh. `name` comes from the page, so it must be one of `names`."""
        if not self.has(name):
            raise UsageError(f"There is no run {name!r} below {self.folder}.")
        run = StoredRun.open(self.folder / name)
        remember_secrets(run.config)  # an earlier version stored them
        return run

    def index(self, name: str, *, text: bool = False) -> RunIndex:
        """A run's index, which is brought up to date. With `text`, its text becomes searchable."""
        index = self._opened_index(name)
        if self._indexer:
            self._indexer.request(index, text=text)
            return index
        while index.advance() or (text and index.advance_text()):
            pass
        return index

    def _opened_index(self, name: str) -> RunIndex:
        """A run's index, which is opened again if it or the run was deleted or replaced."""
        with self._opening_index:
            config = signature(self.folder / name / "config.toml")
            known_config, index = self._indexes.get(name, (None, None))
            if index is None or known_config != config or index.was_deleted():
                index = RunIndex(self.run(name))
                self._indexes[name] = (config, index)
            return index

    def tree(self, name: str, key: str) -> ShownTree:
        """The tree of a run that has this key. Raises `UsageError` if there is none."""
        index = self.index(name)
        try:
            return self._indexed_tree(index, key)
        except UsageError:
            index.wait(_SECONDS_FOR_THE_INDEX)  # it may be new, or have just moved
            return self._indexed_tree(index, key)

    def _indexed_tree(self, index: RunIndex, key: str) -> ShownTree:
        share = index.progress()["rows"]
        if location := index.locate(key):
            with self._reading_tree:  # the page asks for many turns of one tree at once
                if self._with_branches:
                    folder = BranchFolder.of(StoredRun.open(index.folder), key)
                    if version := folder.version():
                        return self._grafted_tree(index, key, location, folder, version)
                return self._stored_tree(index, key, location)
        if share < 1:
            raise UsageError(f"Looking for this tree: {share:.0%} of the run has been read.")
        raise UsageError("The run has no such tree. Resuming drops the steps after a checkpoint.")

    def _graft(
        self, index: RunIndex, key: str, location: Location, folder: BranchFolder, version: str
    ) -> ShownTree:
        """A stored tree with the viewer's branches, which its `values` leave out."""
        stored = self._stored_tree(index, key, location)
        tree, copies, branches = grafted(stored.tree, folder.read())
        return replace(
            stored,
            tree=tree,
            ids=links.turn_ids(tree),
            values={copies[turn]: value for turn, value in stored.values.items()},
            version=f"{stored.version}-{version}",
            added=frozenset(turn for branch in branches for turn in branch.turns),
            branches=branches,
        )


def _read_tree(index: RunIndex, key: str, location: Location) -> ShownTree:
    tree = tree_format.loads(index.line_at(location))
    values = values_below(tree.scored())
    return ShownTree(key, location.set_name, tree, links.turn_ids(tree), values, location.line_hash)
