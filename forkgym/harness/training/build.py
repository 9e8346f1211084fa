"""Build an algorithm from a recipe and a config, and refuse one that makes no sense."""

import copy
import inspect
import logging
from typing import Any

from pydantic import BaseModel

from forkgym.algos.conflicts import conflicts
from forkgym.algos.losses.objective import Corrected
from forkgym.algos.parts import (
    NAMES,
    PARTS,
    SHAPERS,
    part_name,
)
from forkgym.algos.recipes import AUTO
from forkgym.core.contracts import CreditContract, LossContract, is_shaper, needs_of
from forkgym.core.errors import UsageError, suggest
from forkgym.core.loading import load_object, located
from forkgym.core.settings import checked
from forkgym.harness.config.objects import LiveObjects
from forkgym.harness.config.schema import TrainConfig
from forkgym.harness.training import catalogue
from forkgym.harness.training.algorithm import Algorithm, part_names
from forkgym.harness.training.compatibility import missing_inputs

log = logging.getLogger(__name__)

_ARGUMENTS = {
    "growth": ("tasks", "rollouts"),
    "credit": ("trees",),
    "loss": ("batch",),
    "shaping": ("batch",),
    "schedule": ("paths", "loss", "learner"),
    "curriculum": ("tasks", "count", "seed"),
    "note": ("tree", "episode"),
}


def build(config: TrainConfig, objects: LiveObjects) -> tuple[Algorithm, TrainConfig]:
    """The algorithm, and the config with every setting of its parts spelt out."""
    recipe = catalogue.recipe(config.algo)
    parts: dict[str, Any] = {}
    sections: dict[str, Any] = {}
    for kind in PARTS:
        section = getattr(config, kind)
        if kind not in recipe:
            if not section:
                continue
            section = {"name": next(iter(PARTS[kind]))} | section
        # A search's finds are imitated, and so need no correction when they are replayed.
        replays_advantages = config.replay.trees and config.algo not in (AUTO, "search")
        replays_turns = "stale_tokens" in needs_of(parts.get("growth"))
        if kind == "loss" and (config.staleness or replays_advantages or replays_turns):
            section = _decoupled(section, recipe["loss"])
        parts[kind], sections[kind] = _part(kind, section, recipe.get(kind), objects)
    shapers: dict[str, Any] = {}
    shaping: dict[str, Any] = {}
    for label, own in (dict.fromkeys(recipe["shaping"], True) | config.shaping).items():
        if own is False:
            if label not in recipe["shaping"] and label not in SHAPERS:
                raise UsageError(f"Unknown shaping {label!r}. {suggest(label, SHAPERS)}")
            shaping[label] = False
        else:
            section = {"name": label} | ({} if own is True else own)
            shapers[label], shaping[label] = _part(f"shaping.{label}", section, None, objects)
    algorithm = Algorithm(**parts, shaping=shapers)
    cue = algorithm.growth_contract.cue or config.cue
    if config.cue not in (None, cue):
        raise UsageError("The growth rule has cues of its own, so set growth.cue and not cue.")
    config = config.model_copy(update=sections | {"shaping": shaping, "cue": cue})
    reasons = [*conflicts(algorithm.parts, part_names(config)), *missing_inputs(algorithm, config)]
    if reasons:
        reason = reasons[0]
        raise UsageError(f"{reason[0].upper()}{reason[1:]}.")
    return algorithm, config


def _decoupled(section: dict[str, Any], usual: Any) -> dict[str, Any]:
    """Add decoupled PPO's correction for stale tokens to a loss's section, unless it has one."""
    kind = PARTS["loss"].get(section["name"]) if "name" in section else type(usual)
    own = section.get("correction") or LossContract.of(usual).correction != "none"
    if own or not (kind and issubclass(kind, Corrected)):
        return section
    # AReaL masks over the cap, which leaves a mistake that has just become likely unpunished.
    return {"correction": "token", "correction_cap": 5.0, "correction_mode": "clamp"} | section


def _part(
    key: str, section: dict[str, Any], usual: Any, objects: LiveObjects
) -> tuple[Any, dict[str, Any]]:
    """Make one part, and return it with its section in full. `usual` is the recipe's part."""
    arguments = dict(section)
    default = part_name(usual) if usual else None
    name = str(arguments.pop("name", default))
    if key in objects.parts:
        if arguments:
            raise UsageError(f"{key} is a Python object, so it takes no further settings.")
        part = objects.parts[key]
        if type(part) in NAMES:  # a fresh copy, without the state of an earlier run
            part = type(part).model_validate(part.model_dump())
    elif isinstance(usual, BaseModel) and name == default:
        part = checked(type(usual), usual.model_dump() | arguments, key)
    elif usual and name == default and not arguments:
        part = copy.deepcopy(usual)
    else:
        part = _make(key, name, arguments)
    _check_call(key.partition(".")[0], part)
    if isinstance(part, BaseModel):
        arguments = part.model_dump()
    return part, {"name": NAMES.get(type(part), name), **arguments}


def _check_call(kind: str, part: Any) -> None:
    """Refuse a part that takes the wrong arguments now, and not once a batch has been sampled."""
    further = CreditContract.of(part).arguments if kind == "credit" else ()
    names = (*_ARGUMENTS[kind], *further)
    if kind == "note" and "privileged" in needs_of(part):
        names = (*names, "privileged")
    try:
        if callable(part):
            inspect.signature(part).bind(*names)
    except TypeError as error:
        raise UsageError(
            f"The {kind} {part_name(part)!r} must take ({', '.join(names)}): {error}."
        ) from None


def _make(key: str, name: str, arguments: dict[str, Any]) -> Any:
    kind = key.partition(".")[0]
    known = SHAPERS if kind == "shaping" else PARTS[kind]
    if name not in known and ":" not in name:
        raise UsageError(
            f"Unknown {kind} {name!r}. {suggest(name, known)} Give your own as FILE.py:Name."
        )
    maker: Any = known.get(name) or load_object(name)
    if isinstance(maker, type) and issubclass(maker, BaseModel):
        part = checked(maker, arguments, key)
    elif isinstance(maker, type):
        try:
            part = maker(**arguments)
        except Exception as error:
            raise UsageError(f"Cannot make the {kind} {name}: {located(error)}") from error
    elif arguments:
        raise UsageError(f"{name} is not a class, so it takes no settings.")
    else:
        part = maker
    if not (callable(part) or (kind == "shaping" and is_shaper(part))):
        raise UsageError(f"{name} cannot be called, so it is no {kind}.")
    return part
