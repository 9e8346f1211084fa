"""A guide that repeats the episodes of an earlier run."""

from forkgym.core.errors import UsageError
from forkgym.core.messages import Message
from forkgym.core.peers import PeerEpisode
from forkgym.core.sampling import Request
from forkgym.core.task import Task
from forkgym.core.tree import CUT_OFF, Episode, Tree, acts
from forkgym.core.tree_format import read_trees
from forkgym.harness.metrics.attempts import drop_later_attempts


class StoredGuide:
    """As a guide, it repeats the shortest stored success of each task. It also holds whole groups.

    Only training tasks are ever asked for, so stored episodes of held-out tasks stay unused.
    """

    def __init__(self, source: str) -> None:
        """`source` is a run's folder, or a file of trees."""
        self._shortest: dict[str, list[Message | None]] = {}
        self._groups: dict[str, list[PeerEpisode]] = {}
        for tree in read_trees(source):
            drop_later_attempts(tree)
            self._note_successes(tree)
            self._note_group(tree)
        if not self._shortest:
            raise UsageError(f"guide.source: {source} has no episode that succeeded.")

    async def __call__(self, request: Request) -> Message | None:
        replies = self._shortest.get(request.task.fingerprint, [])
        number = len(acts(request.parent.lineage())) if request.parent else 0
        return replies[number] if number < len(replies) else None

    def group(self, task: Task) -> list[PeerEpisode]:
        """See `protocols.Rollouts.peer_group`."""
        return self._groups.get(task.fingerprint, [])

    def _note_successes(self, tree: Tree) -> None:
        for episode in filter(Episode.is_good, tree.kept()):
            replies = [turn.message for turn in acts(episode.turns)]
            earlier = self._shortest.get(tree.task.fingerprint, replies)
            self._shortest[tree.task.fingerprint] = min(earlier, replies, key=len)

    def _note_group(self, tree: Tree) -> None:
        """Keep the latest group with a success, but never give up a mixed one for a pure one."""
        # A reply that was cut off would be played again as if it were whole.
        whole = (e for e in tree.own() if e.turns and e.last.reason not in CUT_OFF)
        group = [PeerEpisode.of(episode) for episode in whole if not episode.forked]
        if not any(episode.solved for episode in group):
            return
        if _has_failure(group) or not _has_failure(self.group(tree.task)):
            self._groups[tree.task.fingerprint] = group


def _has_failure(group: list[PeerEpisode]) -> bool:
    return not all(episode.solved for episode in group)
