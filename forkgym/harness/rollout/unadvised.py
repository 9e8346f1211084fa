"""Copy an episode as if the model had been given no advice for it, to train on the copy."""

import dataclasses

from forkgym.agents.memory import Memory
from forkgym.core.errors import UsageError
from forkgym.core.tree import ADVISED, ORIGINAL, UNFINISHED, Episode, Tree, Turn


def copy_without_advice(
    tree: Tree, episode: Episode, sibling: Turn, rank: int, memory: Memory, *, replace: bool
) -> Episode:
    """Add a copy of an advised episode to its tree, in which the advice is left out.

    The episode's first advised turn has the same parent as `sibling`. The copy forks there too,
    with the given `rank`. With `replace` the original is dropped from training, and else the copy.
    """
    parent = sibling.parent
    advised = episode.last.lineage()[len(sibling.lineage()) - 1 :]
    if not advised or advised[0].parent is not parent:
        raise UsageError("The episode must leave the sibling's at that very turn.")
    for turn in advised:
        copy = dataclasses.replace(
            turn,
            parent=parent,
            children=[],
            marks={"copy": True} | {k: v for k, v in turn.marks.items() if k == UNFINISHED},
            dropped=None,
            # The tokens were sampled in another context, and only the original counts their cost.
            logprobs=[None] * len(turn.action_ids),
            top_logprobs=[],
            sampled_tokens=0,
            prompt_tokens=0,
            cost=0.0,
        )
        if turn is advised[0]:
            copy.rank, copy.origin = rank, "unadvised"
            copy.prompt = () if sibling.kind == "summary" else sibling.prompt
            copy.marks[ORIGINAL] = turn.rank
            if "cue" in sibling.marks:  # which is in that prompt
                copy.marks["cue"] = sibling.marks["cue"]
        elif turn.kind == "action":  # a later action has no prompt but advice
            copy.prompt = ()
        if turn.history is not None:  # which may hold the advice
            memory.recall(copy, anew=True)
        if memory.renderer and turn.action_ids:
            memory.renderer.rendered(copy)
        parent = tree.add(copy)
    left_out = episode.last if replace else copy
    left_out.dropped = ADVISED
    return Episode.ending_at(copy)
