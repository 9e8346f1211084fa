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
        require("scienceworld", "ScienceWorld", "scienceworld")
        if shutil.which("java") is None:
            raise UsageError("ScienceWorld needs Java: apt-get install default-jre-headless.")
        self.kinds = kinds
        self.simplifications = simplifications
        self.engine = Engine(_NAME, engine_seconds)

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        known = run_sync(ask_once(_NAME, "kinds"))
        for kind in known if self.kinds is None else dict.fromkeys(self.kinds):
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
        """The simulator's gold path."""
        return next_command(_shortened(await find_walkthrough(_NAME, *_game(task))), messages)


def _shortened(path: Sequence[str]) -> list[str]:
    """Gold paths watch a block slide for hundreds of turns. One `wait` lasts for ten."""
    short = []
    for command, repeats in itertools.groupby(path):
        count = len(list(repeats))
        waits = (count - 1) // 10 if command.startswith("look at inclined plane") else 0
        short += ["wait"] * waits + [command] * (count - 10 * waits)
    return short


def _game(task: Mapping[str, Any]) -> tuple[str, int, str]:
    return task["kind"], task["variation"], task["simplifications"]
