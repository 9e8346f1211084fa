"""Conflicts of the bonuses: a credit rule that would blow one up, or groups that never earn one."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen, is_ours
from forkgym.algos.shaping.bonuses.bonus import Bonus
from forkgym.core.contracts import GrowthContract


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    growth, credit = chosen.parts["growth"], chosen.parts["credit"]
    for title, bonus in chosen.shapers.items():
        if not isinstance(bonus, Bonus):
            continue
        reasons = {
            "{shaper} pays a small bonus, and {credit} may let it count as much as a success where "
            "rewards are equal. Use --algo {label} or graph, or a credit rule that keeps the "
            "rewards' scale, such as 'grpo' with credit.divide_by_std=false": (
                is_ours(credit) and not _keeps_scale(credit)
            ),
            "{shaper} has a gate for groups with one outcome, which {growth} drops": (
                bonus.gate in ("all_fail", "all_succeed")
                and isinstance(growth, builtin.DynamicSampling | builtin.CUREGrowth)
            ),
            "{shaper} compares a task's episodes, so growth.episodes must be 2 or more": (
                isinstance(bonus, builtin.Frugal | builtin.DIVER)
                and GrowthContract.of(growth).has_lone_episodes
            ),
        }
        yield from chosen.messages(reasons, shaper=title, label=bonus.label)


def _keeps_scale(credit: object) -> bool:
    """Whether a built-in credit rule is known to give small advantages for small differences.

    One that standardises does not, nor does one that picks the best episodes.
    """
    if isinstance(credit, builtin.GRPO | builtin.GiGPO):
        return not credit.divide_by_std
    if isinstance(credit, builtin.TokenGAE | builtin.StepPO):
        return not credit.whiten
    if isinstance(credit, builtin.Expectation):
        return credit.objective == "return"
    if isinstance(credit, builtin.AMPOCredit):
        return True
    return isinstance(credit, builtin.Graph | builtin.RLOO | builtin.Progress)
