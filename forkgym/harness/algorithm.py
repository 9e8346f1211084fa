"""Build the parts of an algorithm from a recipe and a config."""

from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from forkgym.algos.recipes import PARTS, RECIPES
from forkgym.core.errors import UsageError, suggest
from forkgym.core.loading import load_object, located
from forkgym.core.protocols import Credit, Growth, Loss, Schedule, Stateful
from forkgym.core.settings import checked
from forkgym.harness.config import TrainConfig


@dataclass(frozen=True)
class Algorithm:
    growth: Growth
    credit: Credit
    loss: Loss
    schedule: Schedule

    def state_dict(self) -> dict[str, Any]:
        return {
            k: part.state_dict() for k, part in vars(self).items() if isinstance(part, Stateful)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for kind, own in state.items():
            getattr(self, kind).load_state_dict(own)


def build(config: TrainConfig, objects: dict[str, Any]) -> tuple[Algorithm, TrainConfig]:
    """The algorithm, and the config with every setting of its parts spelt out."""
    if config.algo not in RECIPES:
        raise UsageError(f"Unknown algorithm {config.algo!r}. {suggest(config.algo, RECIPES)}")
    parts, sections = {}, {}
    for kind, usual in RECIPES[config.algo].items():
        names = {cls: name for name, cls in PARTS[kind].items()}
        arguments = dict(getattr(config, kind))
        name = str(arguments.pop("name", names[type(usual)]))
        if kind in objects:
            if arguments:
                raise UsageError(f"{kind} is a Python object, so it takes no further settings.")
            part = objects[kind]
        elif name == names[type(usual)]:
            part = checked(type(usual), usual.model_dump() | arguments, kind)
        else:
            part = _make(kind, name, arguments)
        parts[kind] = part
        if isinstance(part, BaseModel):
            arguments = part.model_dump()
        sections[kind] = {"name": names.get(type(part), name), **arguments}
    return Algorithm(**parts), config.model_copy(update=sections)


def _make(kind: str, name: str, arguments: dict[str, Any]) -> Any:
    if name not in PARTS[kind] and ":" not in name:
        raise UsageError(
            f"Unknown {kind} {name!r}. {suggest(name, PARTS[kind])} Give your own as FILE.py:Name."
        )
    maker: Any = PARTS[kind].get(name) or load_object(name)
    if isinstance(maker, type) and issubclass(maker, BaseModel):
        part = checked(maker, arguments, kind)
    elif isinstance(maker, type):
        try:
            part = maker(**arguments)
        except Exception as error:
            raise UsageError(f"Cannot make the {kind} {name}: {located(error)}") from error
    elif arguments:
        raise UsageError(f"{name} is not a class, so it takes no settings.")
    else:
        part = maker
    if not callable(part):
        raise UsageError(f"{name} cannot be called, so it is no {kind}.")
    return part
