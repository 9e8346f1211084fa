"""`forkgym/TextWorld-v0`: generated games of TextWorld (Cote et al., 2018)."""

import importlib.metadata
import json
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import filelock
from pydantic import PositiveInt

from forkgym.core.errors import require
from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import Task, derive_seed, digest
from forkgym.envs.cache import cache_folder
from forkgym.envs.registry import register
from forkgym.envs.worlds.engine import Game, engine_lock
from forkgym.envs.worlds.world import Moment, next_command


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
    ) -> None:
        require("textworld", "TextWorld", "textworld")
        self.shape = {"rooms": rooms, "objects": objects, "quest_length": quest_length}
        self.show_commands = show_commands
        self.sizes = {"train": train_tasks, "test": test_tasks}

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        shape = self.shape | {"version": importlib.metadata.version("textworld")}
        for split, size in self.sizes.items():
            for index in range(size):
                seed = derive_seed(split, index) % 2**31
                yield {"id": f"{split}-{index}", "split": split, "seed": seed, **shape}

    def start(self, task: Task) -> str:
        opening = self._load(str(_made(task)), verbs=True, objective=True, description=True)
        # Without the title, which is drawn in dollar signs.
        text = f"{self.state['objective']}\n\n{self.state['description'].strip()}"
        return self._opening(opening._replace(text=text))

    def _play(self, command: str) -> Moment:
        # The interpreter's own commands, such as `save` and `script`, would write files.
        words = re.split("[ ,]", command)
        if words[0] not in self.state["verbs"] or "then" in words or "," in command:
            refusal = f"Give one command, with one of: {', '.join(sorted(self.state['verbs']))}."
            return self._moment(False)._replace(text=refusal)
        return super()._play(command)

    def _text(self) -> str:
        # The status line counts moves, which would make equal states look different.
        return re.sub(r"(?s)\n>.*", "", str(self.state.feedback))

    @staticmethod
    def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """The game's walkthrough."""
        game = json.loads(_made(task).with_suffix(".json").read_text("utf-8"))
        return next_command(game["metadata"]["walkthrough"], messages)


def _made(task: Mapping[str, Any]) -> Path:
    """A game takes seconds to compile, so it is made once, when it is first played."""
    import textworld

    recipe = [task[key] for key in ("version", "seed", "rooms", "objects", "quest_length")]
    folder = cache_folder("textworld") / digest(recipe)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            options = textworld.GameOptions()
            options.seeds, options.nb_rooms, options.nb_objects, options.quest_length = recipe[1:]
            with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, engine_lock:
                options.path = str(Path(scratch, "made", "game.z8"))
                textworld.make(options)
                Path(scratch, "made").rename(folder)
    return folder / "game.z8"
