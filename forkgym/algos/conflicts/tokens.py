"""Conflicts of the shapers that weigh single tokens, and of the losses that go with them."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen, is_ours
from forkgym.core.contracts import GrowthContract, LossContract, needs_of


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    parts = chosen.parts
    credit, loss = parts["credit"], parts["loss"]
    growth = GrowthContract.of(parts["growth"])
    samples_nothing = "demonstrations" in growth.needs
    is_copg = isinstance(loss, builtin.CoPG)
    gives_rewards = isinstance(credit, builtin.RLOO) or (
        isinstance(credit, builtin.GRPO) and credit.train_inherited
    )
    reasons = {
        "{loss} needs one advantage for all of an episode. Use the credit rule 'rloo', or 'grpo' "
        "with train_inherited": is_copg and is_ours(credit) and not gives_rewards,
        "{loss} compares a task's episodes, so growth.episodes must be 2 or more": (
            is_copg and growth.has_lone_episodes
        ),
        "{loss} only imitates, so it needs the credit rule 'imitate' or 'best'": (
            isinstance(loss, builtin.EKSFT)
            and is_ours(credit)
            and not isinstance(credit, builtin.Imitate | builtin.Best)
        ),
        "{loss} reads the spans of sampled replies, and {growth} samples none": (
            "spans" in needs_of(loss) and samples_nothing
        ),
    }
    yield from chosen.messages(reasons)

    for title, shaper in chosen.shapers.items():
        if not callable(shaper):
            continue
        of_shaper = LossContract.of(shaper)
        reasons = {
            "{shaper} reads whole episodes, which {schedule} cuts into turns": (
                of_shaper.couples_turns and isinstance(parts["schedule"], builtin.LastTurnFirst)
            ),
            "{shaper} reads sampled replies or their outcomes, and {growth} samples none": (
                samples_nothing and not of_shaper.needs.isdisjoint({"spans", "success_rates"})
            ),
            "{shaper} reads an episode's group, and {credit} trains outside any episode": (
                "success_rates" in of_shaper.needs and isinstance(credit, builtin.ArCHer)
            ),
            "{shaper} compares a task's episodes, so it needs two or more that were sampled": (
                isinstance(shaper, builtin.LESS | builtin.Perplexity)
                and (growth.has_lone_episodes or samples_nothing)
            ),
            "{shaper} changes single tokens, and {loss} weighs only whole episodes": (
                is_copg
                and is_ours(shaper)
                and not isinstance(shaper, builtin.AEnt | builtin.RAPO | builtin.CriticalKL)
            ),
        }
        yield from chosen.messages(reasons, shaper=title)
