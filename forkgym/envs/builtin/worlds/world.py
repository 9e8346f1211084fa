"""What the text worlds share: a reply is one command, and a fork is a replay."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from forkgym.core.messages import Message
from forkgym.core.rewards import Score
from forkgym.core.syntax.replies import final_answer
from forkgym.core.task import digest
from forkgym.envs.builtin.worlds.engine import Engine, ask_once
from forkgym.envs.env import Env

_PLAIN = re.compile(r"[a-z0-9][a-z0-9 ,()'-]{0,149}")
_SOLVING_SECONDS = 600  # to find a walkthrough, an engine may play the whole task
_walkthroughs: dict[tuple[Any, ...], list[str]] = {}


class Moment(NamedTuple):
    text: str
    progress: float
    """Of the task, from 0 to 1."""
    is_over: bool
    is_won: bool
    commands: Sequence[str] = ()
    facts: Sequence[str] = ()


class World(Env):
    fork_mode = "replay"
    max_turns = 50
    timeout = None  # the engine keeps a deadline, and missing it is not the model's doing
    system_prompt = "You are in a text game. Reply with one command, and nothing else."
    engine: Engine
    show_commands = False

    async def _open(self, *game: Any) -> str:
        self.now = Moment(**await self.engine.begin("start", *game))
        self.first_progress = self.now.progress
        self.seen: set[str] = set()
        return self._shown()

    async def respond(self, message: Message) -> str:
        # The engines read other signs as several commands, or as escapes of their own.
        if not _PLAIN.fullmatch(command := read_command(message)):
            return "That is not a command. Use a few plain words."
        before, self.now = self.now, Moment(**await self.engine.step(command))
        self.seen.add(digest(command, self.now.text))
        if gained := self.now.progress - before.progress:
            # As a share of what was left at the start, so that a won game adds up to 1.
            self.reward(gained / (1 - self.first_progress), "progress")
        if self.now.is_over:
            self.finish()
        return self._shown()

    def score(self, answer: str) -> Score:
        return {"success": self.now.is_won, "progress": 0.0}

    async def close(self) -> None:  # type: ignore[override]
        self.engine.release()

    def _shown(self) -> str:
        text = self.now.text.strip()
        if self.show_commands and not self.now.is_over:
            return f"{text}\n\nCommands: {'; '.join(self.now.commands)}"
        return text


class Game(World):
    """A world whose engine lists the facts of its state."""

    def state_key(self) -> str:
        return digest(self.task.fingerprint, self.now.facts, sorted(self.seen))


def read_command(message: Message) -> str:
    """What is in `<action>` or `<answer>` tags, else the last line."""
    tagged = re.findall(r"<action>([^<]*)</action>", message.content)
    line = (tagged[-1] if tagged else final_answer(message)).strip().rpartition("\n")[2].lower()
    return " ".join(line.removeprefix("action:").strip(' >`*".').split())


async def find_walkthrough(name: str, *game: Any) -> list[str]:
    """Asks the engine `name`, once for each game."""
    if (key := (name, *game)) not in _walkthroughs:
        found = await ask_once(name, "walkthrough", *game, seconds=_SOLVING_SECONDS)
        _walkthroughs.setdefault(key, found)  # another episode may be following one by now
    return _walkthroughs[key]


def next_command(walkthrough: Sequence[str], messages: Sequence[Message]) -> str:
    if not walkthrough:
        raise NotImplementedError("the game has no walkthrough")
    done = sum(message.role == "assistant" for message in messages)
    return walkthrough[done] if done < len(walkthrough) else "look"
