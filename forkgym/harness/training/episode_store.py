"""The latest trees of a run, kept so that a rare success is used more than once."""

import logging
import random
from collections import deque
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from forkgym.core import tree_format
from forkgym.core.errors import UsageError, describe
from forkgym.core.task import ENV, Task
from forkgym.core.tree import REPLAYED, Tree
from forkgym.harness.config.schema import Replay
from forkgym.harness.training.stopping import has_advantage

log = logging.getLogger(__name__)

FILE = "stored_trees.jsonl"
_NOTABLE_MISSES = 8


class _Entry(NamedTuple):
    task: str
    is_worth_replaying: bool
    line: bytes


class EpisodeStore:
    """A bounded store of trees, which is a file of each checkpoint.

    Trees are kept as they are written, so that a resumed run reads the very same ones.
    """

    def __init__(self, settings: Replay) -> None:
        self._settings = settings
        self._entries: deque[_Entry] = deque(maxlen=settings.size)
        self._seen: set[str] = set()
        self._misses = 0

    def add(self, trees: Sequence[Tree]) -> None:
        """Store a step's trees once they have their advantages, and drop the oldest."""
        self._seen.update(tree.task.fingerprint for tree in trees)
        most_bytes = self._settings.megabytes * 1e6
        latest: deque[_Entry] = deque()
        size = 0
        for tree in reversed(trees):  # a large step is not encoded only to be dropped
            if size > most_bytes or len(latest) == self._settings.size:
                break
            latest.appendleft(_entry(tree, tree_format.encode(tree)))
            size += len(latest[0].line)
        self._entries.extend(latest)
        excess = sum(len(entry.line) for entry in self._entries) - most_bytes
        while excess > 0:
            excess -= len(self._entries.popleft().line)

    def draw(self, seed: int) -> list[Tree]:
        """The trees that a step replays: a uniform draw from those that had something to teach."""
        useful = [entry for entry in self._entries if entry.is_worth_replaying]
        drawn = random.Random(seed).sample(useful, min(self._settings.trees, len(useful)))
        trees = [tree_format.loads(entry.line) for entry in drawn]
        for tree in trees:
            tree.meta[REPLAYED] = True
        return trees

    def of_task(self, task: Task) -> list[Tree]:
        """A task's stored trees, oldest first."""
        fingerprint = task.fingerprint
        trees = [tree_format.loads(e.line) for e in self._entries if e.task == fingerprint]
        if trees:
            self._misses = 0
        elif fingerprint in self._seen:
            self._misses += 1
            if self._misses == _NOTABLE_MISSES:
                log.warning(
                    "Warning: %d tasks in a row have come again after the store had dropped their "
                    "trees. Raise replay.megabytes and replay.size.",
                    self._misses,
                )
        # Members of a mix may have equal rows.
        return [tree for tree in trees if tree.task.get(ENV) == task.get(ENV)]

    def save(self, checkpoint: Path) -> None:
        with (checkpoint / FILE).open("wb") as file:
            file.writelines(entry.line + b"\n" for entry in self._entries)

    def restore(self, checkpoint: Path) -> None:
        try:
            lines = (checkpoint / FILE).read_bytes().splitlines()
            self._entries.extend(_entry(tree_format.loads(line), line) for line in lines)
        except (OSError, ValueError, LookupError) as error:
            raise UsageError(
                f"{checkpoint / FILE} is damaged ({describe(error)}). Move its folder away to "
                "resume from the checkpoint before it."
            ) from None


def _entry(tree: Tree, line: bytes) -> _Entry:
    """A tree is worth replaying if it was trained on, and some of its episodes did worse.

    A success that came at once is common, and the next step will have new ones.
    """
    is_mixed = len({round(episode.reward, 9) for episode in tree.scored()}) > 1
    return _Entry(tree.task.fingerprint, has_advantage(tree) and is_mixed, line)
