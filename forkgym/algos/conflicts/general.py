"""Conflicts between growth rules, credit rules, losses, schedules and shapers in general."""

from collections.abc import Iterator

from forkgym.algos import parts as builtin
from forkgym.algos.conflicts.chosen import Chosen, is_ours
from forkgym.algos.losses.clipped import Bounded
from forkgym.algos.losses.divergence import FromTeacher
from forkgym.core.contracts import GrowthContract, LossContract, ShaperContract, needs_of


def conflicts(chosen: Chosen) -> Iterator[str]:
    """Yield a message for each conflict."""
    parts, shapers = chosen.parts, chosen.shapers
    growth, credit, loss = (parts[kind] for kind in ("growth", "credit", "loss"))
    of_growth, of_loss = GrowthContract.of(growth), LossContract.of(loss)
    samples_nothing = "demonstrations" in of_growth.needs
    alone = of_growth.has_lone_episodes
    reads_episodes = (
        isinstance(loss, builtin.Preference)
        or of_loss.couples_turns
        or of_loss.correction == "episode"
    )
    reasons = {
        "{credit} trains on forks, and {growth} makes none": (
            "forks" in needs_of(credit) and not of_growth.forks
        ),
        "{credit} reads the chances that a search marks, and {growth} marks none": (
            "chances" in needs_of(credit)
            and is_ours(growth)
            and not isinstance(growth, builtin.SearchGrowth)
        ),
        "{growth} plays no fair sample, so it needs the credit rule 'expectation' or 'best'": (
            isinstance(growth, builtin.SearchGrowth)
            and is_ours(credit)
            and not isinstance(credit, builtin.Expectation | builtin.Best)
        ),
        "the growth rule 'auto' and the credit rule 'auto' work only together. To change one part, "
        "start from --algo graph or search": (
            is_ours(growth)
            and isinstance(growth, builtin.AutoGrowth) != isinstance(credit, builtin.AutoCredit)
        ),
        "{growth} samples nothing, so {credit} has no rewards to compare. Use 'imitate'": (
            samples_nothing and is_ours(credit) and not isinstance(credit, builtin.Imitate)
        ),
        "{credit} would imitate the model's failures too. To keep its successes, use 'best'": (
            isinstance(credit, builtin.Imitate) and is_ours(growth) and not samples_nothing
        ),
        "{growth} plays no tasks, so {curriculum} has none to choose": (
            samples_nothing and "curriculum" in parts
        ),
        "{credit} gives no advantage, and no part learns from a teacher": (
            isinstance(credit, builtin.NoCredit)
            and is_ours(loss)
            and not isinstance(loss, FromTeacher)
            and all(
                is_ours(each) and not isinstance(each, builtin.Distillation | builtin.CriPO)
                for each in shapers.values()
            )
        ),
        "{loss} reads no advantages, so {credit} would have no effect. Use credit 'none' or, to "
        "add a teacher to rewards, the shaper 'distill'": (
            isinstance(loss, FromTeacher)
            and is_ours(credit)
            and not isinstance(credit, builtin.NoCredit | builtin.Imitate | builtin.Best)
        ),
        "{loss} reads no advantages, so they cannot balance its aggregation": (
            isinstance(loss, FromTeacher) and loss.aggregation == "balanced"
        ),
        "{loss} needs pairs, which {credit} does not make": (
            isinstance(loss, builtin.Preference)
            and is_ours(credit)
            and not isinstance(credit, builtin.SweetRL)
        ),
        "{loss} reads whole episodes, which {schedule} cuts into turns": (
            reads_episodes and isinstance(parts["schedule"], builtin.LastTurnFirst)
        ),
        "{credit} trains on single turns outside any episode, which {schedule} cannot order": (
            isinstance(credit, builtin.ArCHer)
            and isinstance(parts["schedule"], builtin.LastTurnFirst)
        ),
        "{credit} compares a task's episodes, so growth.episodes must be 2 or more": (
            isinstance(credit, builtin.SweetRL) and alone
        ),
    }
    yield from chosen.messages(reasons)

    rescuers = [
        title for title, each in shapers.items() if isinstance(each, builtin.Miner | builtin.RLZVP)
    ]
    if len(rescuers) > 1:
        yield f"{' and '.join(rescuers)} both rewrite the groups whose rewards are equal"
    if sum(ShaperContract.of(each).mix is not None for each in shapers.values()) > 1:
        yield "only one shaper can mix demonstrations in"
    for title, shaper in shapers.items():
        of_shaper = ShaperContract.of(shaper)
        rescues, clips = title in rescuers, isinstance(shaper, builtin.ArcherClip | builtin.LpReg)
        reasons = {
            "{shaper} trains on groups with equal rewards, which {growth} drops": (
                rescues and isinstance(growth, builtin.DynamicSampling | builtin.CUREGrowth)
            ),
            "{shaper} needs groups of two or more sampled episodes": rescues
            and (alone or samples_nothing),
            "{shaper} works on a task's episodes, which {credit} does not train on": (
                rescues and isinstance(credit, builtin.ArCHer | builtin.SweetRL | builtin.Best)
            ),
            "{shaper} sets the clip of single tokens, so it needs a clipped loss of token scope": (
                clips and not (isinstance(loss, Bounded) and loss.scope == "token")
            ),
            "{shaper} changes advantages or tokens, which {loss} does not weigh": (
                callable(shaper)
                and is_ours(shaper)
                and isinstance(loss, builtin.Preference | FromTeacher)
                and not isinstance(shaper, builtin.AEnt)
            ),
            "{shaper} changes rewards, which {credit} does not read as amounts": (
                of_shaper.pay is not None
                and isinstance(
                    credit,
                    builtin.Imitate | builtin.NoCredit | builtin.PassAtK | builtin.DeepSearch,
                )
            ),
            "{shaper} mixes demonstrations into sampled episodes, and {growth} samples none": (
                of_shaper.mix is not None and samples_nothing
            ),
        }
        yield from chosen.messages(reasons, shaper=title)
