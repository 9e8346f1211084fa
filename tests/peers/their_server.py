"""Servers built with `openenv`: python their_server.py KIND SESSIONS"""

import random
import socket
import sys
from typing import Literal

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Say(Action):
    words: str


class Move(Action):
    """Walk."""

    way: Literal["left", "right"]
    steps: int = 1


class Seen(Observation):
    text: str


class Guess(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, top=9):
        self.number = random.Random(seed).randint(1, top)
        return Seen(text=f"From 1 to {top}.", metadata={"number": self.number})

    def step(self, action):
        if action.words == "crash":
            raise RuntimeError("the database is down")
        if action.words == "garble":
            return Seen(text=None, reward=1, done=True)
        guess = int(action.words) if action.words.isdecimal() else 0
        if guess == self.number:
            return Seen(text="Yes.", reward=1, done=True, metadata={"success": True})
        return Seen(text="More." if guess < self.number else "Less.", reward=-0.1)


class Drifting(Guess):
    def reset(self):
        self.number = 0
        return Seen(text=str(random.random()))


class Walk(Guess):
    def reset(self):
        self.place = 0
        return Seen(text="At 0.")

    def step(self, action):
        self.place += action.steps * (1 if action.way == "right" else -1)
        return Seen(text=f"At {self.place}.", reward=self.place == 3, done=self.place == 3)


class Tools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        tools = FastMCP("tools")

        @tools.tool
        def add(a: int, b: int) -> int:
            """Add."""
            return a + b

        super().__init__(tools)

    def reset(self):
        return Seen(text="Add.")

    def _step_impl(self, action, **options):
        raise NotImplementedError


KINDS = {
    "guess": (Guess, Say, Seen),
    "drifting": (Drifting, Say, Seen),
    "walk": (Walk, Move, Seen),
    "tools": (Tools, CallToolAction, CallToolObservation),
}

if __name__ == "__main__":
    app = create_fastapi_app(*KINDS[sys.argv[1]], max_concurrent_envs=int(sys.argv[2]))
    listener = socket.create_server(("127.0.0.1", 0))
    print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
