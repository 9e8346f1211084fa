"""Build an algorithm from a recipe and a config, and refuse one that makes no sense."""

import copy
import inspect
import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

from pydantic import BaseModel

from forkgym.algos.conflicts import conflicts
from forkgym.algos.losses.objective import Corrected
from forkgym.algos.parts import (
    CPPO,
    NAMES,
    PARTS,
    SHAPERS,
    Conditioned,
    MixedOutcomes,
    Overlong,
    Resampled,
    Smoothed,
    SweetRL,
    TwoSided,
    part_name,
)
from forkgym.core.errors import UsageError, suggest
from forkgym.core.loading import load_object, located
from forkgym.core.protocols import Stateful
from forkgym.core.settings import checked
from forkgym.core.task import Task
from forkgym.harness import catalogue
from forkgym.harness.algorithm import Algorithm
from forkgym.harness.config import NO_ENV, TrainConfig
from forkgym.harness.critics import privileged
from forkgym.harness.values import is_shaper
from forkgym.harness.workload import Workload

log = logging.getLogger(__name__)

_ARGUMENTS = {
    "growth": ("tasks", "rollouts"),
    "credit": ("trees",),
    "loss": ("batch",),
    "shaping": ("batch",),
    "schedule": ("paths", "loss", "learner"),
    "curriculum": ("tasks", "count", "seed"),
}


def build(config: TrainConfig, objects: dict[str, Any]) -> tuple[Algorithm, TrainConfig]:
    """The algorithm, and the config with every setting of its parts spelt out."""
    recipe, parts, sections = catalogue.recipe(config.algo), {}, dict[str, Any]()
    for kind in (kind for kind in PARTS if kind in recipe or getattr(config, kind)):
        section = getattr(config, kind)
        if kind not in recipe:
            section = {"name": next(iter(PARTS[kind]))} | section
        if kind == "loss" and config.staleness:
            section = _decoupled(section, recipe["loss"])
        parts[kind], sections[kind] = _part(kind, section, recipe.get(kind), objects)
    shapers, shaping = {}, dict[str, Any]()
    for label, own in (dict.fromkeys(recipe["shaping"], True) | config.shaping).items():
        if own is False:
            if label not in recipe["shaping"] and label not in SHAPERS:
                raise UsageError(f"Unknown shaping {label!r}. {suggest(label, SHAPERS)}")
            shaping[label] = False
        else:
            section = {"name": label} | ({} if own is True else own)
            shapers[label], shaping[label] = _part(f"shaping.{label}", section, None, objects)
    algorithm = Algorithm(**parts, shaping=shapers)
    cue = getattr(algorithm.growth, "cue", config.cue)
    if config.cue not in (None, cue):
        raise UsageError("The growth rule has cues of its own, so set growth.cue and not cue.")
    config = config.model_copy(update=sections | {"shaping": shaping, "cue": cue})
    for reason in (*conflicts(algorithm.parts, names(config)), *_missing(algorithm, config)):
        raise UsageError(f"{reason[0].upper()}{reason[1:]}.")
    return algorithm, config


def _decoupled(section: dict[str, Any], usual: Any) -> dict[str, Any]:
    """Stale tokens get decoupled PPO's correction, unless the loss is told otherwise."""
    kind = PARTS["loss"].get(section["name"]) if "name" in section else type(usual)
    own = section.get("correction") or getattr(usual, "correction", "none") != "none"
    if own or not (kind and issubclass(kind, Corrected)):
        return section
    # AReaL masks over the cap, which leaves a mistake that has just become likely unpunished.
    return {"correction": "token", "correction_cap": 5.0, "correction_mode": "clamp"} | section


def names(config: TrainConfig) -> dict[str, str]:
    """Of a built config's parts, by kind."""
    sections = {kind: getattr(config, kind) for kind in PARTS}
    sections |= {f"shaping.{label}": own for label, own in config.shaping.items()}
    return {kind: own["name"] for kind, own in sections.items() if own}


def check_fit(
    algorithm: Algorithm, config: TrainConfig, workload: Workload, tasks: list[Task]
) -> None:
    """What can be told only once the environment is loaded."""
    if workload.agent and isinstance(algorithm.growth, Conditioned | Resampled):
        raise UsageError(
            f"An agent runs its own loop, and the growth rule {config.growth['name']!r} steers "
            "single turns. Use a flat recipe, such as --algo graph."
        )
    if workload.fork_mode == "none" and getattr(algorithm.growth, "forks", True):
        raise UsageError(
            f"{workload.kind.__name__} cannot be forked, which the growth rule "
            f"{config.growth['name']!r} needs. Use a flat recipe, such as --algo graph, or set "
            "growth.name=flat."
        )
    for kind, part in algorithm.parts.items():
        if workload.seeded and isinstance(part, MixedOutcomes | Smoothed):
            raise UsageError(
                f"The {kind} {names(config)[kind]!r} remembers tasks, and an environment without "
                "tasks poses a new problem each time."
            )
    if isinstance(algorithm.credit, SweetRL):
        for task in tasks:
            algorithm.credit.note(task, partial(privileged, workload))
    loss = algorithm.loss
    corrects = getattr(loss, "correction", "none") != "none" or isinstance(loss, CPPO | TwoSided)
    if config.staleness and not corrects:
        log.warning("Warning: the loss %r does not correct for stale tokens.", config.loss["name"])
    most = config.episode_tokens
    for shaper in (each for each in algorithm.shaping.values() if isinstance(each, Overlong)):
        if not 0 <= (free := shaper.span(most)[0]) < most:
            raise UsageError(
                f"The shaper 'overlong' would start at {free:g} tokens, and the budgets allow an "
                f"episode {most}. Change its limit or its buffer."
            )


def _missing(algorithm: Algorithm, config: TrainConfig) -> Iterator[str]:
    """Inputs that a part needs and lacks, or that nothing would use."""
    shown = "demonstrations" in algorithm.needs
    if algorithm.taught and not config.teacher:
        yield "distillation needs a model to learn from. Set teacher"
    if config.teacher and not algorithm.taught:
        yield "no part learns from the teacher. Use --algo distill or gkd, or the shaper 'distill'"
    if (config.demonstrations or config.min_reward is not None) and not shown:
        yield (
            "no part learns from demonstrations, so that setting and min_reward have no effect. "
            "Use forkgym sft or the shaper 'chord'; expert iteration takes credit.min_reward"
        )
    growth = algorithm.growth
    if config.ray.workers and (getattr(growth, "whole_batch", 0) or isinstance(growth, Stateful)):
        yield "this growth rule needs a whole batch or its own state, which Ray's workers lack"
    if config.staleness and not algorithm.samples:
        yield "staleness has no effect where nothing is sampled"
    if config.env == NO_ENV and algorithm.samples:
        yield f"the recipe {config.algo!r} plays episodes, so it needs --env"


def _part(
    key: str, section: dict[str, Any], usual: Any, objects: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """A part, and its section with every setting."""
    arguments, default = dict(section), usual and part_name(usual)
    name = str(arguments.pop("name", default))
    if key in objects:
        if arguments:
            raise UsageError(f"{key} is a Python object, so it takes no further settings.")
        part = objects[key]
        if type(part) in NAMES:  # anew, or an earlier run's state would come along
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
    """Or a part in the wrong place would fail only after a batch was sampled."""
    has_critic = kind == "credit" and getattr(part, "critic", None) is not None
    names = (*_ARGUMENTS[kind], *["critic"] * has_critic)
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
