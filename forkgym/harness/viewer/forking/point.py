"""A point of a tree at which a branch may start, and the turns that lead there."""

import dataclasses
from dataclasses import dataclass

from forkgym.core.errors import UsageError
from forkgym.core.tree import ADVISED, INEXACT_FORK, ORIGINAL, Tree, Turn


@dataclass(frozen=True)
class ForkPoint:
    """The point after the turn `parent`, or an episode's start."""

    tree: Tree
    parent: Turn | None
    replaced: Turn | None
    """The turn in place of which the branch's first is taken, if there is one."""

    @classmethod
    def at(cls, tree: Tree, turn: Turn, *, after: bool) -> "ForkPoint":
        """The point before or after a turn. Raises `UsageError` if no branch can start there."""
        if turn.kind == "captured":
            raise UsageError(
                "Your own agent played this episode, and ran its tools itself, so there is no "
                "environment to replay it in. To try another model, run forkgym eval --agent."
            )
        if turn.kind == "reflection":
            raise UsageError("A reflection belongs to no episode. Fork the attempt after it.")
        if not isinstance(tree.meta.get("seed"), int):
            raise UsageError(
                "This demonstration was not played by the run, and has no seed to replay it from. "
                "Fork it in the run that it came from, or fork a validation's episode."
            )
        if after and turn.done:
            raise UsageError("The episode ends with this turn. Reply in its place instead.")
        point = cls(tree, turn, None) if after else cls(tree, turn.parent, turn)
        if any(INEXACT_FORK in earlier.details for earlier in point.earlier):
            raise UsageError(
                "This episode is an inexact fork, which lacked state that a replay would have. "
                "Fork the episode that it left."
            )
        return point

    @property
    def earlier(self) -> list[Turn]:
        """The turns that a replay plays, from the root down."""
        return self.parent.lineage() if self.parent else []

    @property
    def like(self) -> Turn | None:
        """The replaced turn, unless its episode failed before the model was asked anything."""
        turn = self.replaced
        return turn if turn and (turn.message or turn.prompt) else None

    def for_replay(self) -> list[Turn]:
        """Copies of `earlier` and `like` that need no sibling, with the ranks that seeded them."""
        return [
            dataclasses.replace(
                turn,
                rank=_played_rank(self.tree, turn),
                reuses=None,
                reused=0,
                sampled_tokens=turn.sampled_tokens + turn.reused,
            )
            for turn in filter(None, [*self.earlier, self.like])
        ]


def has_advised_opening(tree: Tree, root: Turn) -> bool:
    """Whether advice follows the task in an episode's prompt, as in a later attempt."""
    if root.rank % tree.meta.get("attempts", 1):
        return True
    plain = {_opening(each) for each in tree.roots if each.origin == "start" and each.prompt}
    own = _opening(root)
    return own not in plain and any(own.startswith(f"{each}\n\n") for each in plain)


def _opening(root: Turn) -> str:
    text = "\n\n".join(message.content for message in root.prompt)
    cue = root.marks.get("cue")
    return text.removesuffix(f"\n\n{cue}") if cue else text


def _played_rank(tree: Tree, turn: Turn) -> int:
    """A turn's rank or, if it begins the copy of an advised episode, that of its original."""
    if turn.origin != "unadvised":
        return turn.rank
    if ORIGINAL in turn.marks:  # which the copies of older runs lack
        return int(turn.marks[ORIGINAL])
    for sibling in turn.parent.children if turn.parent else tree.roots:
        original = _first_way_down(sibling)
        if original[-1].dropped == ADVISED and _said(original) == _said(_first_way_down(turn)):
            return sibling.rank
    return turn.rank


def _first_way_down(turn: Turn) -> list[Turn]:
    way = [turn]
    while way[-1].children:
        way.append(way[-1].children[0])
    return way


def _said(turns: list[Turn]) -> list[object]:
    return [(turn.message, turn.observation) for turn in turns]
