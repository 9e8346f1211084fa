"""`forkgym/ALFWorld-v0`: household tasks of ALFWorld (Shridhar et al., 2021), as text."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from forkgym.core.errors import UsageError, require, suggest
from forkgym.core.messages import Message
from forkgym.core.settings import checked_options
from forkgym.core.task import SOURCE, Task, digest
from forkgym.envs.builtin.worlds.engine import SECONDS, Engine
from forkgym.envs.builtin.worlds.world import Game, find_walkthrough, next_command
from forkgym.envs.registry import register

KINDS = """look_at_obj_in_light pick_and_place_simple pick_clean_then_place_in_recep
pick_cool_then_place_in_recep pick_heat_then_place_in_recep pick_two_obj_and_place""".split()
_SPLITS = {"train": "train", "valid_seen": "validation", "valid_unseen": "test"}


@register("forkgym/ALFWorld-v0")
class ALFWorld(Game):
    """You are in a home, with a task to do. Reply with one command, and nothing else."""

    @checked_options
    def __init__(
        self,
        *,
        folder: str | os.PathLike[str] | None = None,
        kinds: Sequence[str] = tuple(KINDS),
        show_commands: bool = True,
        engine_seconds: PositiveFloat = SECONDS,
    ) -> None:
        """Choose the games to play.

        Args:
            folder: The folder that `alfworld-download` filled. The default is `$ALFWORLD_DATA`.
            kinds: The types of task to keep, from `KINDS`.
            show_commands: Whether each observation ends with the admissible commands.
            engine_seconds: The deadline for one call to the engine. Missing it is an error.

        Raises:
            UsageError: If the `[alfworld]` extra or the folder setting is missing, or an option is
                not valid.

        Example:
            env = ALFWorld(folder="~/.cache/alfworld", kinds=["pick_and_place_simple"])
        """
        require("alfworld", "ALFWorld", "alfworld", "textworld")
        if not (folder := folder or os.environ.get("ALFWORLD_DATA")):
            raise UsageError("ALFWorld needs env_args.folder, with what alfworld-download fetches.")
        if refused := sorted(set(kinds) - set(KINDS)):
            kind = refused[0]
            raise UsageError(f"ALFWorld has no kind of task {kind!r}. {suggest(kind, KINDS)}")
        self.folder = Path(folder).expanduser().absolute()
        self.kinds = kinds
        self.show_commands = show_commands
        self.engine = Engine("ALFWorld", engine_seconds)

    def load_tasks(self) -> Iterator[dict[str, Any]]:
        if not (paths := sorted(self.folder.rglob("game.tw-pddl"))):
            raise UsageError(f"{self.folder} holds no game.tw-pddl.")
        for path in paths:
            # A path ends in SPLIT/NAME/TRIAL/game.tw-pddl. The blanks pad a shorter one.
            home, name, trial, _ = ("", "", "", *path.parts)[-4:]
            kind = name.partition("-")[0]
            if kind not in self.kinds:
                continue
            if "Sliced" in name:  # ALFWorld's own loader leaves out these tasks too
                continue
            game = _read(path)
            if game.get("solvable"):
                yield {
                    "id": f"{name}/{trial}",
                    "split": _SPLITS.get(home, home),
                    "kind": kind,
                    "problem": digest(game["pddl_problem"]),
                    SOURCE: str(path),
                }

    async def start(self, task: Task) -> str:
        return await self._open(_path(task))

    @staticmethod
    async def oracle(task: Mapping[str, Any], messages: Sequence[Message]) -> str:
        """Reply with the next command of the game's walkthrough."""
        return next_command(await find_walkthrough("ALFWorld", _path(task)), messages)


def _path(task: Mapping[str, Any]) -> str:
    return str(Path(task[SOURCE]).absolute())


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise UsageError(f"Cannot read the game {path}: {error}.") from None
