"""`forkgym/TextWorld-v0`: generated games of TextWorld (Cote et al., 2018)."""

import importlib.metadata
import json
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat, PositiveInt

from forkgym.core.cache import cache_folder
from forkgym.core.errors import require
from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import Task, derive_seed, digest
from forkgym.envs.builtin.worlds.engine import SECONDS, Engine
from forkgym.envs.builtin.worlds.world import Game, next_command
from forkgym.envs.registry import register

_RECIPE = ("seed", "rooms", "objects", "quest_length")


@register("forkgym/TextWorld-v0")
class TextWorld(Game):
    """You are in a text adventure. Reply with one command, and nothing else."""

    @checked_options
    def __init__(
        self,
        *,
        rooms: PositiveInt = 3,
        objects: PositiveInt = 8,
        quest_length: PositiveInt = 3,
        show_commands: bool = True,
        train_tasks: PositiveInt = 100,
        test_tasks: PositiveInt = 20,
        engine_seconds: PositiveFloat = SECONDS,
    ) -> None:
        """Choose the size of the generated games.

        Args:
            rooms: The number of rooms in a game.
            objects: The number of objects in a game.
            quest_length: The length of a game's quest, in commands.
            show_commands: Whether each observation ends with the admissible commands.
            train_tasks: The number of training games.
            test_tasks: The number of test games.
            engine_seconds: The deadline for one call to the engine. Missing it is an error.

        Raises:
            UsageError: If the `[textworld]` extra is missing, or an option is not valid.

        Example:
            env = TextWorld(rooms=5, quest_length=4)
        """
        require("textworld", "TextWorld", "textworld")
        self.shape = {"rooms": rooms, "objects": objects, "quest_length": quest_length}
        self.show_commands = show_commands
        self.sizes = {"train": train_tasks, "test": test_tasks}
        self.engine = Engine("TextWorld", engine_seconds)

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        shape = self.shape | {"version": importlib.metadata.version("textworld")}
        for split, size in self.sizes.items():
            for index in range(size):
                seed = derive_seed(split, index) % 2**31
                yield {"id": f"{split}-{index}", "split": split, "seed": seed, **shape}

    async def start(self, task: Task) -> str:
        # A game takes seconds to compile, so it is made once, when it is first played.
        if not (path := _path(task)).exists():
            await self.engine.begin("make", str(path), *(task[key] for key in _RECIPE))
        return await self._open(str(path))

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """Reply with the next command of the game's walkthrough."""
        game = json.loads(_path(task).with_suffix(".json").read_text("utf-8"))
        return next_command(game["metadata"]["walkthrough"], messages)


def _path(task: Mapping[str, Any]) -> Path:
    """The place in the cache for the task's compiled game."""
    recipe = [task[key] for key in ("version", *_RECIPE)]
    return (cache_folder("textworld") / digest(recipe) / "game.z8").absolute()
