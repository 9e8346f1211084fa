"""What the text worlds share: a reply is one command, and a fork is a replay."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from forkgym.core.messages import Message
from forkgym.core.replies import final_answer
from forkgym.envs.env import Env, Score

_PLAIN = re.compile(r"[a-z0-9][a-z0-9 ,()'-]{0,149}")


class Moment(NamedTuple):
    text: str
    progress: float
    """Of the task, from 0 to 1."""
    is_over: bool
    commands: Sequence[str] = ()


class World(Env):
    fork_mode = "replay"
    max_turns = 50
    timeout = None  # waiting for another episode's turn at the engine is not the model's doing
    system_prompt = "You are in a text game. Reply with one command, and nothing else."

    def _play(self, command: str) -> Moment:
        raise NotImplementedError

    def _opening(self, moment: Moment) -> str:
        self.progress = moment.progress
        self.first_progress = moment.progress
        return _shown(moment)

    def respond(self, message: Message) -> str:
        # The engines read other signs as several commands, or as escapes of their own.
        if not _PLAIN.fullmatch(command := read_command(message)):
            return "That is not a command. Use a few plain words."
        moment = self._play(command)
        # As a share of what was left at the start, so that a won game adds up to 1.
        if gained := (moment.progress - self.progress) / (1 - self.first_progress):
            self.reward(gained, "progress")
        self.progress = moment.progress
        if moment.is_over:
            self.finish()
        return _shown(moment)

    def score(self, answer: str) -> Score:
        return {"success": self.progress == 1, "progress": 0.0}


def read_command(message: Message) -> str:
    """What is in `<action>` or `<answer>` tags, else the last line."""
    tagged = re.findall(r"<action>([^<]*)</action>", message.content)
    line = (tagged[-1] if tagged else final_answer(message)).strip().rpartition("\n")[2].lower()
    return " ".join(line.removeprefix("action:").strip(' >`*".').split())


def next_command(walkthrough: Sequence[str], messages: Sequence[Message]) -> str:
    done = sum(message.role == "assistant" for message in messages)
    return walkthrough[done] if done < len(walkthrough) else "look"


def _shown(moment: Moment) -> str:
    offered = f"\n\nCommands: {'; '.join(moment.commands)}" if moment.commands else ""
    return moment.text.strip() + ("" if moment.is_over else offered)
