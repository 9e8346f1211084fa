"""A game run by the `textworld` package, as TextWorld's and ALFWorld's both are."""

import threading
import warnings
from typing import Any

from forkgym.core.task import digest
from forkgym.envs.worlds.world import Moment, World

engine_lock = threading.Lock()
"""Its parsers and its planner keep their state in globals."""


class Game(World):
    show_commands: bool
    game: Any = None

    def _load(self, path: str, wrappers: Any = (), **infos: bool) -> Moment:
        import textworld

        # About features of the interpreter that textworld provides itself.
        warnings.filterwarnings("ignore", "Game .* is not fully supported")
        wanted = textworld.EnvInfos(won=True, facts=True, admissible_commands=True, **infos)
        self.seen: set[str] = set()
        with engine_lock:
            self._unload()
            self.game = textworld.start(path, wanted, wrappers=list(wrappers))
            self.state = self.game.reset()
        return self._moment(False)

    def _play(self, command: str) -> Moment:
        with engine_lock:
            self.state, _, is_over = self.game.step(command)
        moment = self._moment(bool(is_over))
        self.seen.add(digest(command, moment.text))
        return moment

    def _moment(self, is_over: bool) -> Moment:
        commands = sorted(self.state["admissible_commands"]) if self.show_commands else ()
        return Moment(self._text(), float(self.state["won"]), is_over, commands)

    def _text(self) -> str:
        return str(self.state.feedback)

    def state_key(self) -> str:
        facts = sorted(map(str, self.state["facts"]))
        return digest(self.task.fingerprint, facts, sorted(self.seen))

    def _unload(self) -> None:
        if self.game is not None:
            self.game.close()
            self.game = None

    def close(self) -> None:
        with engine_lock:
            self._unload()
