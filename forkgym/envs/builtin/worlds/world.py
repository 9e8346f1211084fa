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
    """What an engine reports at the start of a game and after each command."""

    text: str
    progress: float
    """How much of the task is done, from 0 to 1."""
    is_over: bool
    is_won: bool
    commands: Sequence[str] = ()
    """The admissible commands, if the engine lists them."""
    facts: Sequence[str] = ()
    """The facts that make up the game's state, if the engine lists them."""


# The base of the text worlds. It sends each reply to an engine as one command, and rewards the
# change in the task's progress.
class World(Env):
    fork_mode = "replay"
    max_turns = 50
    timeout = None  # the engine keeps a deadline, and finds out whose doing a miss is
    system_prompt = "You are in a text game. Reply with one command, and nothing else."
    engine: Engine
    show_commands = False

    async def _open(self, *game: Any) -> str:
        """Start the game that the arguments name, and return its first observation."""
        self.now = Moment(**await self.engine.begin("start", *game))
        self.first_progress = self.now.progress
        self.seen: set[str] = set()
        return self._shown()

    async def respond(self, message: Message) -> str:
        # Only plain words pass: the engines read other signs as several commands, or as escapes.
        if not _PLAIN.fullmatch(command := read_command(message)):
            return "That is not a command. Use a few plain words."
        before, self.now = self.now, Moment(**await self.engine.step(command))
        self.seen.add(digest(command, self.now.text))
        if gained := self.now.progress - before.progress:
            # The reward is a share of what was left at the start, so that a won game adds up to 1.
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
    """Read a reply's command from its `<action>` or `<answer>` tags, or else its last line."""
    tagged = re.findall(r"<action>([^<]*)</action>", message.content)
    text = tagged[-1] if tagged else final_answer(message)
    line = text.strip().split("\n")[-1].lower()
    return " ".join(line.removeprefix("action:").strip(' >`*".').split())


async def find_walkthrough(name: str, *game: Any) -> list[str]:
    """Ask the engine `name` for the commands that win a game. The answer is cached by game."""
    if (key := (name, *game)) not in _walkthroughs:
        found = await ask_once(name, "walkthrough", *game, seconds=_SOLVING_SECONDS)
        _walkthroughs.setdefault(key, found)  # another episode may be following one by now
    return _walkthroughs[key]


def next_command(walkthrough: Sequence[str], messages: Sequence[Message]) -> str:
    """The walkthrough's command for the next turn, or `look` once the walkthrough has run out."""
    if not walkthrough:
        raise NotImplementedError("the game has no walkthrough")
    done = sum(message.role == "assistant" for message in messages)
    return walkthrough[done] if done < len(walkthrough) else "look"
