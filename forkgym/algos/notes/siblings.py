"""Notes that show a teacher other episodes of the same task."""

from collections import Counter
from typing import Literal

from forkgym.core.settings import Settings
from forkgym.core.transcript import transcript
from forkgym.core.tree import Episode, Tree


class SiblingNote(Settings):
    """Shows the teacher the shortest other episode of the task that succeeded."""

    episodes_with_note: Literal["all", "successes", "failures"] = "all"
    """Which episodes the teacher reads."""

    def __call__(self, tree: Tree, episode: Episode) -> str | None:
        outcome = "successes" if episode.solved else "failures"
        if self.episodes_with_note not in ("all", outcome):
            return None
        success = _shortest_success(tree, besides=episode)
        return _shown("succeeded", success) if success else None


class ContrastNote(Settings):
    """Shows the teacher a success beside a failure with the commonest last reply.

    This is the context of Semantic Soft Bootstrapping (arXiv 2512.05105). An episode is never shown
    its own transcript, which the teacher would only copy.
    """

    def __call__(self, tree: Tree, episode: Episode) -> str | None:
        success = _shortest_success(tree, besides=episode)
        failures = [each for each in tree.kept() if each.turns and not each.solved]
        others = [each for each in failures if each.last is not episode.last]
        if not (success and others):
            return None
        counts = Counter(map(_answer, failures))
        failure = max(others, key=lambda each: counts[_answer(each)])
        return f"{_shown('succeeded', success)}\n\n{_shown('failed', failure)}"


def _shortest_success(tree: Tree, besides: Episode) -> Episode | None:
    """One choice for nearly all of a group, so that their teacher's contexts share a prefix."""
    successes = [each for each in tree.kept() if each.solved and each.last is not besides.last]
    return min(successes, key=_action_tokens, default=None)


def _action_tokens(episode: Episode) -> int:
    return sum(turn.action_length for turn in episode.turns)


def _answer(episode: Episode) -> str:
    message = episode.turns[-1].message
    return message.content.strip() if message else ""


def _shown(outcome: str, episode: Episode) -> str:
    return f"For reference, an attempt at this task that {outcome}:\n{transcript(episode)}"
