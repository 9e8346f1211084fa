"""`forkgym/ScienceWorld-v0`: the experiments of ScienceWorld (Wang et al., 2022)."""

import itertools
import shutil
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic import PositiveFloat

from forkgym.core.concurrency import run_sync
from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import Task
from forkgym.envs.builtin.worlds.engine import SECONDS, Engine, ask_once
from forkgym.envs.builtin.worlds.world import World, find_walkthrough, next_command
from forkgym.envs.registry import register

_NAME = "ScienceWorld"
_TURNS_PER_WAIT = 10


@register("forkgym/ScienceWorld-v0")
class ScienceWorld(World):
    """You are in a house with a science task to do. Reply with one command, and nothing else."""

    max_turns = 200

    @checked_options
    def __init__(
        self,
        *,
        kinds: Sequence[str] | None = None,
        simplifications: str = "",
        engine_seconds: PositiveFloat = SECONDS,
    ) -> None:
        """Choose the experiments to play.

        Args:
            kinds: The names of the tasks to keep, such as `boil`. By default all are kept.
            simplifications: The simulator's setting of that name, such as `"easy"`.
            engine_seconds: The deadline for one call to the engine. Missing it is an error.

        Raises:
            UsageError: If the `[scienceworld]` extra or Java is missing, or an option is not valid.

        Example:
            env = ScienceWorld(kinds=["boil"], simplifications="easy")
        """
        require("scienceworld", "ScienceWorld", "scienceworld")
        if shutil.which("java") is None:
            raise UsageError("ScienceWorld needs Java: apt-get install default-jre-headless.")
        self.kinds = kinds
        self.simplifications = simplifications
        self.engine = Engine(_NAME, engine_seconds)

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        known = run_sync(ask_once(_NAME, "kinds"))
        kinds = known if self.kinds is None else dict.fromkeys(self.kinds)
        for kind in kinds:
            if kind not in known:
                raise UsageError(f"ScienceWorld has no task {kind!r}. {suggest(kind, known)}")
            splits = run_sync(ask_once(_NAME, "variations", kind, self.simplifications))
            for split, variations in splits.items():
                for variation in variations:
                    yield {
                        "id": f"{kind}-{variation}",
                        "split": split,
                        "kind": kind,
                        "variation": variation,
                        "simplifications": self.simplifications,
                    }

    async def start(self, task: Task) -> str:
        return await self._open(*_game(task))

    @staticmethod
    async def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """Reply with the next command of the simulator's gold path."""
        return next_command(_shortened(await find_walkthrough(_NAME, *_game(task))), messages)


def _shortened(path: Sequence[str]) -> list[str]:
    """Replace repeated looks at an inclined plane with `wait`, which lasts for ten turns.

    Without this, gold paths watch a block slide for hundreds of turns.
    """
    short = []
    for command, repeats in itertools.groupby(path):
        count = len(list(repeats))
        waits = 0
        if command.startswith("look at inclined plane"):
            waits = (count - 1) // _TURNS_PER_WAIT  # at least one look remains
        short += ["wait"] * waits
        short += [command] * (count - _TURNS_PER_WAIT * waits)
    return short


def _game(task: Mapping[str, Any]) -> tuple[str, int, str]:
    return task["kind"], task["variation"], task["simplifications"]
