"""Conflicts of the methods that train on episodes which were played with help."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen, is_ours
from forkgym.core.contracts import ShaperContract


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    growth, credit, loss = (chosen.parts[kind] for kind in ("growth", "credit", "loss"))
    credits_episodes = type(credit) in (builtin.GRPO, builtin.RLOO, builtin.Best, builtin.LTE)
    pairs = [
        (builtin.AMPOGrowth, builtin.AMPOCredit, "ampo"),
        (builtin.GraftGrowth, builtin.Graft, "graft"),
    ]
    for its_growth, its_credit, name in pairs:
        are_ours = is_ours(growth) and is_ours(credit)
        if are_ours and isinstance(growth, its_growth) != isinstance(credit, its_credit):
            yield f"the growth and credit rules {name!r} work only together. Use --algo {name}"
    reasons = {
        "{growth} plays a guide's turns, which {credit} would take for samples of the policy. Use "
        "'grpo', 'rloo' or 'best'": (
            isinstance(growth, builtin.MInTRLGrowth) and is_ours(credit) and not credits_episodes
        ),
        "{credit} compares hints, and {growth} gives none. Use --algo nudge": (
            isinstance(credit, builtin.Nudge)
            and is_ours(growth)
            and not isinstance(growth, builtin.NudgeGrowth)
        ),
        "the credit rule 'nudge' makes copies without a hint, which only the loss 'nudge' weighs "
        "as such, so the two work only together": (
            is_ours(credit)
            and is_ours(loss)
            and isinstance(credit, builtin.Nudge) != isinstance(loss, builtin.NudgeLoss)
        ),
        "{loss} fits one advantage an episode, and would average away those of {credit}. Use "
        "'grpo' or 'rloo'": (
            isinstance(loss, builtin.Regression) and is_ours(credit) and not credits_episodes
        ),
    }
    yield from chosen.messages(reasons)

    marks_demonstrations = isinstance(credit, builtin.Nudge | builtin.AMPOCredit | builtin.LTE)
    for title, shaper in chosen.shapers.items():
        reasons = {
            "{shaper} would take the helped episodes of {credit} for its own demonstrations": (
                marks_demonstrations and ShaperContract.of(shaper).mix is not None
            ),
            "{shaper} changes single tokens, and {loss} has one term an episode": (
                isinstance(loss, builtin.Regression)
                and callable(shaper)
                and is_ours(shaper)
                and not isinstance(shaper, builtin.AEnt)
            ),
        }
        yield from chosen.messages(reasons, shaper=title)
