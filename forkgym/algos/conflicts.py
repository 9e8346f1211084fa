"""Parts that would run together and train something other than what was meant."""

from collections.abc import Iterator, Mapping
from typing import Any

from forkgym.algos import parts as a
from forkgym.algos.losses.clipped import Bounded


def conflicts(parts: Mapping[str, Any], names: Mapping[str, str]) -> Iterator[str]:
    """Why they do not fit. `parts` and `names` are by kind, and shapers' kinds are `shaping.*`."""
    growth, credit, loss = (parts[kind] for kind in ("growth", "credit", "loss"))
    the = {kind: f"the {_TITLES.get(kind, 'shaper')} {name!r}" for kind, name in names.items()}
    shapers = {the[kind]: part for kind, part in parts.items() if kind.startswith("shaping.")}
    given = "demonstrations" in getattr(growth, "needs", ())
    alone = getattr(growth, "episodes", 0) == 1 and not getattr(growth, "forks", True)
    reads_episodes = (
        isinstance(loss, a.Preference)
        or getattr(loss, "couples_turns", False)
        or getattr(loss, "correction", None) == "episode"
    )
    reasons = {
        "{credit} trains on forks, and {growth} makes none": (
            "forks" in getattr(credit, "needs", ()) and not getattr(growth, "forks", True)
        ),
        "{growth} samples nothing, so {credit} has no rewards to compare. Use 'imitate'": (
            given and _is_ours(credit) and not isinstance(credit, a.Imitate)
        ),
        "{credit} would imitate the model's failures too. To keep its successes, use 'best'": (
            isinstance(credit, a.Imitate) and _is_ours(growth) and not given
        ),
        "{growth} plays no tasks, so {curriculum} has none to choose": (
            given and "curriculum" in parts
        ),
        "{credit} gives no advantage, and no part learns from a teacher": (
            isinstance(credit, a.NoCredit)
            and _is_ours(loss)
            and not isinstance(loss, a.Divergence)
            and all(_is_ours(each) and not isinstance(each, a.Taught) for each in shapers.values())
        ),
        "{loss} reads no advantages, so {credit} would have no effect. Use credit 'none' or, to "
        "add a teacher to rewards, the shaper 'distill'": (
            isinstance(loss, a.Divergence)
            and _is_ours(credit)
            and not isinstance(credit, a.NoCredit | a.Imitate | a.Best)
        ),
        "{loss} reads no advantages, so they cannot balance its aggregation": (
            isinstance(loss, a.Divergence) and loss.aggregation == "balanced"
        ),
        "{loss} needs pairs, which {credit} does not make": (
            isinstance(loss, a.Preference)
            and _is_ours(credit)
            and not isinstance(credit, a.SweetRL)
        ),
        "{loss} reads whole episodes, which {schedule} cuts into turns": (
            reads_episodes and isinstance(parts["schedule"], a.LastTurnFirst)
        ),
        "{credit} trains on single turns outside any episode, which {schedule} cannot order": (
            isinstance(credit, a.ArCHer) and isinstance(parts["schedule"], a.LastTurnFirst)
        ),
        "{credit} compares a task's episodes, so growth.episodes must be 2 or more": (
            isinstance(credit, a.SweetRL) and alone
        ),
    }
    yield from (text.format_map(the) for text, holds in reasons.items() if holds)

    rescuers = [title for title, each in shapers.items() if isinstance(each, a.Miner | a.ZVP)]
    if len(rescuers) > 1:
        yield f"{' and '.join(rescuers)} both rewrite the groups whose rewards are equal"
    if sum(hasattr(each, "mix") for each in shapers.values()) > 1:
        yield "only one shaper can mix demonstrations in"
    for title, shaper in shapers.items():
        rescues, clips = title in rescuers, isinstance(shaper, a.ArcherClip | a.LpReg)
        reasons = {
            "{shaper} trains on groups with equal rewards, which {growth} drops": (
                rescues and isinstance(growth, a.Dynamic | a.Regenerated)
            ),
            "{shaper} needs groups of two or more sampled episodes": rescues and (alone or given),
            "{shaper} works on a task's episodes, which {credit} does not train on": (
                rescues and isinstance(credit, a.ArCHer | a.SweetRL | a.Best)
            ),
            "{shaper} sets the clip of single tokens, so it needs a clipped loss of token scope": (
                clips and not (isinstance(loss, Bounded) and loss.scope == "token")
            ),
            "{shaper} changes advantages or tokens, which {loss} does not weigh": (
                callable(shaper)
                and _is_ours(shaper)
                and isinstance(loss, a.Preference | a.Divergence)
                and not isinstance(shaper, a.AEnt)
            ),
            "{shaper} changes rewards, which {credit} does not read as amounts": (
                hasattr(shaper, "pay")
                and isinstance(credit, a.Imitate | a.NoCredit | a.PassAtK | a.DeepSearch)
            ),
            "{shaper} mixes demonstrations into sampled episodes, and {growth} samples none": (
                hasattr(shaper, "mix") and given
            ),
        }
        yield from (text.format(**the, shaper=title) for text, holds in reasons.items() if holds)


_TITLES = {
    "growth": "growth rule",
    "credit": "credit rule",
    "loss": "loss",
    "schedule": "schedule",
    "curriculum": "curriculum",
}


def _is_ours(part: object) -> bool:
    """What a user's own part does is not known, so it gets the benefit of the doubt."""
    return type(part).__module__.startswith("forkgym.")
